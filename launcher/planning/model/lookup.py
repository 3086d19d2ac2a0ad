"""Finds the shape of a model by its name: in a folder, in models.json, in the Hugging Face cache, or on the Hub."""

import json
import math
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from pathlib import Path

from launcher.data.files.listing import OutOfReach
from launcher.data.lookups import look_up
from launcher.data.model.config import rope_type_of
from launcher.data.model.s3 import local_model
from launcher.data.model.weights import has_untied_head, weight_files
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.planning.job_constants import DROPOUT_KEY_SUFFIXES
from launcher.planning.model.architectures import architecture_of
from launcher.planning.model.blocks import BLOCK_BUILDERS, HfConfig, nemotron_layer_types
from launcher.planning.model.shape import Block, CannotEstimate, ModelShape, Quantization, Sublayer
from launcher.recipe.schema import Config
from launcher.recipe.schema.base import exists
from launcher.recipe.secrets import hub_token, variable_value
from launcher.support.errors import Refusal
from launcher.support.files import read_text

_MAX_LAYERS = 1024
_HUB_TIMEOUT_SECONDS = 5
# Random masks are drawn, and the router's auxiliary loss is measured, within each micro-batch.
_MICRO_BATCH_KEY_SUFFIXES = (*DROPOUT_KEY_SUFFIXES, "output_router_logits")


@cache
def model_catalog() -> dict[str, HfConfig]:
    """Return the keys that decide each catalog model's shape. `tower_parameters` counts its vision and audio towers."""
    rows = json.loads(Path(__file__).with_name("models.json").read_text())
    return {name: rows[row] if isinstance(row, str) else row for name, row in rows.items()}


def _quantization(cfg: HfConfig | None) -> Quantization | None:
    if not cfg or (method := str(cfg.get("quant_method")).lower()) == "mxfp4":  # Dequantized as it is read.
        return None
    if method not in ("awq", "gptq"):
        raise CannotEstimate(f"it has no formula for weights in {method}")
    packed = cfg.get("bits", 4) / 8
    group = cfg.get("group_size", 128)
    return Quantization(method, packed + ((2 + packed) / group if group > 0 else 0))  # A scale and a zero per group.


def _block(sublayers: list[Sublayer], skip_modules: Collection[str]) -> Block:
    def marked(sublayer: Sublayer) -> Sublayer:
        linears = (replace(linear, skipped=linear.name in skip_modules) for linear in sublayer.linears)
        return replace(sublayer, linears=tuple(linears))

    return Block(tuple(map(marked, sublayers) if skip_modules else sublayers))


def _has_dynamic_rope(text: HfConfig) -> bool:
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    by_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    return any(rope_type_of(each) in ("dynamic", "longrope") for each in (rope, *by_layer_type))


def _shape(cfg: HfConfig) -> ModelShape:
    text = cfg.get("text_config") or cfg
    model_type = text["model_type"]
    if model_type not in BLOCK_BUILDERS:
        raise CannotEstimate(f"it has no formula for the architecture {model_type}")
    hidden = text["hidden_size"]
    architecture = architecture_of(text)
    depth = len(nemotron_layer_types(text)) if model_type == "nemotron_h" else text["num_hidden_layers"]
    if not 0 < depth <= _MAX_LAYERS:
        raise CannotEstimate(f"it models 1 to {_MAX_LAYERS} layers, not {depth}")
    layers = [BLOCK_BUILDERS[model_type](text, index) for index in range(depth)]
    blocks = tuple(_block(sublayers, architecture.skip_modules) for sublayers in layers if sublayers)
    other_parameters = blocks[0].sublayers[0].other_parameters  # The final norm is like a block's first.
    root_modules = {}
    if per_layer := text.get("hidden_size_per_layer_input") or 0:
        root_modules = {
            "embed_tokens_per_layer": depth * per_layer * text["vocab_size_per_layer_input"],
            "per_layer_model_projection": depth * per_layer * hidden,
            "per_layer_projection_norm": per_layer,
        }
    if model_type == "mllama_text_model":
        other_parameters += 8 * hidden  # The embeddings of image tokens.
    # A cross-attention layer is an ordinary one with a norm for queries, one for keys, and two gates.
    cross_attention = (depth - len(blocks)) * (blocks[0].parameters + 2 * hidden // text["num_attention_heads"] + 2)
    shape = ModelShape(
        hidden_size=hidden,
        vocab_size=text["vocab_size"],
        tied=text.get("tie_word_embeddings", cfg.get("tie_word_embeddings", model_type in ("falcon", "gemma4_text"))),
        blocks=blocks,
        layer_numbers=tuple(number for number, sublayers in enumerate(layers) if sublayers),
        packs=architecture.packs,
        vllm=architecture.vllm,
        vllm_merges=tuple(architecture.vllm_merges),
        soft_cap=bool(text.get("final_logit_softcapping")),
        has_dynamic_rope=_has_dynamic_rope(text),
        other_root_parameters=other_parameters + sum(root_modules.values()),
        root_modules=root_modules,
        per_layer_input_width=depth * per_layer,
        unused_parameters=cross_attention + cfg.get("tower_parameters", 0),
        quantization=_quantization(cfg.get("quantization_config")),
    )
    sizes = [linear.numel for block in shape.block_counts for linear in block.linears]
    if not all(isinstance(size, int) and size > 0 for size in (shape.vocab_size, shape.parameters, *sizes)):
        raise ValueError("a size is not a positive integer")
    return shape


def shape_of(cfg: HfConfig) -> ModelShape:
    """Build a shape from the content of a config.json. Raises CannotEstimate."""
    try:
        return _shape(cfg)
    except KeyError as error:
        raise CannotEstimate(f"its config.json has no {error}") from error
    except (TypeError, ValueError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise CannotEstimate(f"its config.json is not as expected ({error})") from error


@cache
def catalog_shape(name: str) -> ModelShape:
    return shape_of(model_catalog()[name])


@lru_cache(maxsize=16)
def _shape_from_json(text: str) -> ModelShape:
    try:
        return shape_of(json.loads(text))
    except json.JSONDecodeError as error:
        raise CannotEstimate(f"line {error.lineno} of its config.json is not valid JSON") from error


@cache
def _config_from_hub(name: str, revision: str | None, token: str | None, endpoint: str | None) -> str | None:
    import huggingface_hub as hub
    from huggingface_hub.utils import build_hf_headers

    try:
        if isinstance(cached := hub.try_to_load_from_cache(name, "config.json", revision=revision), str):
            return read_text(Path(cached))
        # One request: the Hub's own download would keep retrying where there is no network.
        url = hub.hf_hub_url(name, "config.json", revision=revision, endpoint=endpoint)
        response = hub.get_session().get(url, headers=build_hf_headers(token=token), timeout=_HUB_TIMEOUT_SECONDS)
        return str(response.raise_for_status().text)
    except Exception:  # Offline, gated or misspelled: the launch's own check of the Hub says which.
        return None


def stored_parameters(name_or_path: str) -> int | None:
    """Count the values in a local folder's safetensors files. None if it has none, or its weights are quantized."""
    if not exists(name_or_path):
        return None
    from safetensors import SafetensorError, safe_open

    folder = Path(name_or_path).expanduser()
    count = 0
    try:
        if "quantization_config" in json.loads(read_text(folder / "config.json")):
            return None
        for path in weight_files(folder):
            with safe_open(path, framework="numpy") as file:
                count += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
    except (Refusal, OSError, ValueError, TypeError, SafetensorError):  # The job reports a damaged folder.
        return None
    return count or None


def _catalog_name(name: str) -> str | None:
    if exists(name):
        return None
    by_lower_case = {known.lower(): known for known in model_catalog()}
    return by_lower_case.get(name.lower()) or by_lower_case.get(name.lower().removesuffix("-bf16"))


def _config_text(config: Config) -> str:
    model = config.recipes.model
    try:
        name = local_model(model.name_or_path, preview=True)
    except OutOfReach as error:
        raise CannotEstimate("its config.json on S3 cannot be read from here") from error
    if exists(name):
        try:
            return read_text(Path(name).expanduser() / "config.json")
        except Refusal as refusal:
            raise CannotEstimate("its folder has no readable config.json") from refusal
    if name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise CannotEstimate("its folder is not on this machine")
    text = _config_from_hub(name, model.revision, hub_token(config), variable_value(config, "HF_ENDPOINT"))
    if text is None:
        raise CannotEstimate("its config.json is not in the Hugging Face cache, and cannot be downloaded from the Hub")
    return text


def _stored_shape(config: Config) -> ModelShape:
    name = config.recipes.model.name_or_path
    if known := _catalog_name(name):
        return catalog_shape(known)
    shape = _shape_from_json(_config_text(config))
    with suppress(OSError, Refusal):  # The job reports weights that cannot be read.
        name = local_model(name, preview=True)
        if shape.tied and exists(name) and has_untied_head(Path(name).expanduser()):  # The job unties such a head.
            return replace(shape, tied=False)
    return shape


def _resized_vocabulary(config: Config, stored_size: int) -> int:
    """Return the vocabulary's size with `model.special_tokens`. Without the tokenizer, each counts as a new row."""
    try:
        return TokenizerFiles.of(config).resized_vocabulary(stored_size)
    except OutOfReach:
        return stored_size + len(config.recipes.model.special_tokens)


@lru_cache(maxsize=16)
def _resized(shape: ModelShape, vocab_size: int) -> ModelShape:
    return replace(shape, vocab_size=vocab_size)  # Cached, because the estimates are cached by a shape's identity.


def shape_for(config: Config) -> ModelShape:
    """Find the shape of the config's model, with rows for its added tokens. Raises CannotEstimate."""
    shape = _stored_shape(config)
    model = config.recipes.model
    if not model.special_tokens:
        return shape
    key = ("vocabulary", model.name_or_path, model.revision, *model.special_tokens)
    return _resized(shape, look_up(key, lambda: _resized_vocabulary(config, shape.vocab_size)))


def stored_config(config: Config) -> HfConfig:
    """Return the content of the model's config.json, or else the catalog's part of it. Empty if neither is at hand."""
    with suppress(CannotEstimate, ValueError, TypeError):
        return dict(json.loads(_config_text(config)))
    return model_catalog().get(_catalog_name(config.recipes.model.name_or_path) or "", {})


def micro_batch_settings(config: Config) -> list[str]:
    """List the keys of the model's config.json that make the result depend on the micro-batches, such as dropout."""
    if _catalog_name(config.recipes.model.name_or_path):
        return []
    cfg = stored_config(config)
    text = cfg.get("text_config") or cfg
    if not isinstance(text, dict):  # The plan says why the model is not known.
        return []
    return [key for key, value in text.items() if value and key.endswith(_MICRO_BATCH_KEY_SUFFIXES)]
