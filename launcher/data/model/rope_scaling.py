"""Work out what `model.rope_scaling`, and an adapter that was trained with it, change in a model's config."""

from collections.abc import Mapping
from math import ceil
from pathlib import Path
from typing import Any

from launcher.data.model.adapter import trained_rope_settings
from launcher.data.model.config import context_window, full_attention_rope, position_limit, rope_type_of
from launcher.recipe.schema import Config
from launcher.recipe.schema.rope_scaling import RopeScaling
from launcher.support.errors import Refusal

_KEY = "recipes.model.rope_scaling"
_LLAMA3_DEFAULTS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
# An old config.json may say nothing of the RoPE that its model has, and Nemotron's has keys for one that it lacks.
_WITHOUT_ROPE = ("bloom", "falcon_mamba", "jamba", "mamba", "mamba2", "nemotron_h")


def no_rope_refusal(name: str) -> Refusal:
    return Refusal(f"{_KEY}: {name} has no rotary position embeddings. Remove the key.")


def _chosen_type(scaling: RopeScaling, rope: Mapping[str, Any], name: str) -> str:
    own_type = rope_type_of(rope)
    if own_type not in ("default", "yarn", "linear", "llama3"):
        raise Refusal(f"{_KEY}: {name} has RoPE of type {own_type}, which cannot be scaled further. Remove the key.")
    if scaling.rope_type == "auto":
        return "yarn" if own_type == "default" else own_type
    if own_type not in ("default", scaling.rope_type):
        raise Refusal(
            f"{_KEY}: {name} was trained with {own_type} scaling, which {scaling.rope_type} would undo. "
            f"Set it to auto, which raises the factor of {own_type}."
        )
    if rope.get("mrope_section") and scaling.rope_type != "yarn":
        raise Refusal(f"{_KEY}: {name} has multimodal RoPE, which vLLM can scale only with yarn. Set it to yarn.")
    return scaling.rope_type


def _scaled(text_config: Mapping[str, Any], scaling: RopeScaling, max_length: int, name: str) -> dict[str, Any]:
    """Return the keys of `text_config` that change. A config that has this scaling already stays as it is."""
    if position_limit(text_config) or text_config.get("alibi") or text_config.get("model_type") in _WITHOUT_ROPE:
        raise no_rope_refusal(name)
    window = context_window(text_config)
    if not window or (scaling.factor is None and max_length <= window):
        return {}
    rope = full_attention_rope(text_config)
    rope_type = _chosen_type(scaling, rope, name)
    own_factor = rope.get("factor") or 1.0
    unscaled_window = window / own_factor  # For Llama 3.1 this is more than its original_max_position_embeddings.
    given_window = scaling.original_max_position_embeddings
    if given_window and given_window != rope.get("original_max_position_embeddings"):
        unscaled_window = given_window
    factor = scaling.factor or own_factor * ceil(max_length / (unscaled_window * own_factor))
    if factor < own_factor:
        raise Refusal(f"{_KEY}: {name} has a factor of {own_factor:g} already. Give a larger factor, or none.")

    scaled: dict[str, Any] = dict(_LLAMA3_DEFAULTS) if rope_type == "llama3" else {}
    scaled |= {"original_max_position_embeddings": round(unscaled_window)} | rope
    scaled |= scaling.model_dump(exclude_none=True) | {"rope_type": rope_type, "factor": float(factor)}
    scaled.pop("type", None)
    if rope_type == "llama3" and scaled["low_freq_factor"] >= scaled["high_freq_factor"]:
        raise Refusal(f"{_KEY}: low_freq_factor must be less than high_freq_factor, {scaled['high_freq_factor']:g}.")
    positions = round(unscaled_window * factor)
    if rope_type == "linear":
        del scaled["original_max_position_embeddings"]
        if text_config.get("model_type") != "gemma3_text":  # vLLM multiplies the others' by the factor itself.
            positions = round(unscaled_window)
    by_layer_type = text_config.get("rope_parameters") or {}
    if "full_attention" in by_layer_type:  # A sliding window never sees a longer distance.
        scaled = by_layer_type | {"full_attention": scaled}
    changes = {"max_position_embeddings": positions, "rope_parameters": scaled}
    if text_config.get("head_dim", 0) is None:  # As in Mixtral's. transformers cannot scale without it.
        changes["head_dim"] = text_config["hidden_size"] // text_config["num_attention_heads"]
    return changes


def rope_settings(config: Config, text_config: Mapping[str, Any], adapter: Path | None = None) -> dict[str, Any]:
    """Return the keys to change in the language model's part of config.json, in the form of transformers 5.

    An adapter brings the scaling that it was trained with, and `model.rope_scaling` applies on top of that.
    `adapter` stands in for `model.adapter`.
    """
    model = config.recipes.model
    settings = trained_rope_settings(str(adapter) if adapter else model.adapter)
    if model.rope_scaling and text_config:
        max_length = config.recipes.data.max_length
        settings |= _scaled({**text_config, **settings}, model.rope_scaling, max_length, model.name_or_path)
    settings = {key: value for key, value in settings.items() if value != text_config.get(key)}
    rollouts = config.recipes.technique.compute_profile().rollouts
    if settings and rollouts and rollouts.uses_vllm_url:
        raise Refusal(
            f"recipes.technique.vllm: at vllm_url, vLLM loads {model.name_or_path} as published, without its RoPE "
            "scaling. Set it to colocate, or scale it in an SFT run and start from that run's merged model."
        )
    return settings


def describe_rope(text_config: Mapping[str, Any]) -> str:
    """Say which scaling a config has, and the context window that it gives."""
    rope = full_attention_rope(text_config)
    return f"{rope_type_of(rope)} with a factor of {rope['factor']:g}, for {context_window(text_config):,} tokens"
