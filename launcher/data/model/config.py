"""Read a model's config.json, and find how many tokens the model can take."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from launcher.support.errors import Refusal
from launcher.support.files import read_json

# Causal models in transformers that look positions up in a table, learned or not, and so fail past its end.
# Any config with `n_positions`, as GPT-2's has, is one too.
_WITH_POSITION_TABLE = {
    *("bart", "bert", "bert-generation", "big_bird", "bigbird_pegasus", "biogpt", "blenderbot", "blenderbot-small"),
    *("camembert", "data2vec-text", "electra", "ernie", "git", "gpt_neo", "marian", "mbart", "megatron-bert", "mvp"),
    *("opt", "pegasus", "plbart", "reformer", "rembert", "roberta", "roberta-prelayernorm", "roc_bert", "roformer"),
    *("trocr", "xlm", "xlm-roberta", "xlm-roberta-xl", "xmod"),
}


def position_limit(config: Mapping[str, Any]) -> int | None:
    """Return the size of the model's table of position embeddings. None if it has none, as with RoPE or ALiBi."""
    if config.get("model_type") == "mpt":  # Its ALiBi bias is built to this length.
        return config.get("max_seq_len")
    if config.get("model_type") in _WITH_POSITION_TABLE:
        return config.get("max_position_embeddings")
    return config.get("n_positions")


def full_attention_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the RoPE settings of the layers that see the whole context, from either version of transformers."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return dict(rope.get("full_attention") or rope)


def rope_type_of(rope: Mapping[str, Any]) -> str:
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    return "default" if rope_type == "mrope" else str(rope_type)  # Qwen2-VL's name for no scaling.


def context_window(config: Mapping[str, Any]) -> int | None:
    """Return the length that a model without such a table was trained for, after any RoPE scaling."""
    window = config.get("max_position_embeddings")
    if not isinstance(window, int) or position_limit(config):
        return None
    rope = full_attention_rope(config)
    is_scaled_already = config.get("model_type") == "gemma3_text"
    if rope_type_of(rope) in ("linear", "dynamic", "yarn") and not is_scaled_already:
        unscaled = rope.get("original_max_position_embeddings") or window
        return max(window, int(unscaled * (rope.get("factor") or 1)))
    return window


def require_readable_weights(name: str, quantization_config: object) -> None:
    """Refuse a model that was saved after bitsandbytes had quantized it."""
    if isinstance(quantization_config, Mapping) and quantization_config.get("quant_method") == "bitsandbytes":
        raise Refusal(
            f"recipes.model.name_or_path: {name} was saved by bitsandbytes, and cannot be loaded. Name the "
            "unquantized model, and add tuning=qlora."
        )


def model_config(folder: Path) -> dict[str, Any]:
    """Return the content of config.json, or an empty dictionary if there is none."""
    return read_json(folder / "config.json") or {}


def text_config(folder: Path) -> dict[str, Any]:
    """Return the language model's part of config.json."""
    config = model_config(folder)
    return dict(config.get("text_config") or config)
