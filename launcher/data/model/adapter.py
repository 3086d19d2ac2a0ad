"""Check that an adapter is plain LoRA or DoRA, and was trained on the base model that it is loaded onto."""

import logging
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from launcher.data.files.listing import OutOfReach
from launcher.data.model.config import text_config
from launcher.data.model.s3 import local_adapter
from launcher.data.model.weights import weights_fingerprint
from launcher.recipe.schema import Config
from launcher.recipe.schema.base import exists
from launcher.recipe.schema.model import (
    ADAPTER_CONFIG,
    BASE_RECORD,
    BASE_ROPE,
    EMBED_TOKENS,
    Model,
    adapter_folder,
    is_hub_model,
    usual_name,
)
from launcher.recipe.template_defaults import saved_system_prompt, saved_template_kwargs
from launcher.support.errors import Refusal
from launcher.support.files import read_json, write_json

logger = logging.getLogger(__name__)

# The fields of adapter_config.json that we follow, or that leave the loaded model as it is. Any other that is set is
# refused, so that a variant from a later PEFT is never taken for plain LoRA.
_SUPPORTED_FIELDS = {
    *("r", "lora_alpha", "lora_dropout", "use_dora", "fan_in_fan_out", "target_modules", "target_parameters"),
    *("exclude_modules", "layers_to_transform", "layers_pattern", "base_model_name_or_path", "revision", "task_type"),
    *("auto_mapping", "inference_mode", "peft_version", "runtime_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config", "loftq_config", "ensure_weight_tying"),
    *("modules_to_save", "trainable_token_indices"),
}
_SUPPORTED_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The others, such as PiSSA, OLoRA, CorDA and LoftQ, change the base's weights or freeze a part of the adapter.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "nora"),
}


def _adapter_folder(model: Model) -> Path:
    path = local_adapter(model.adapter, preview=True)
    try:
        return adapter_folder(path)
    except ValueError as error:
        raise Refusal(f"recipes.model.adapter: {error}.") from error


def require_plain_lora(model: Model) -> None:
    """Refuse `model.adapter` if it uses a PEFT feature that we do not implement."""
    adapter = _adapter_folder(model)
    for name, value in (read_json(adapter / ADAPTER_CONFIG) or {}).items():
        if value and name not in _SUPPORTED_FIELDS and value not in _SUPPORTED_VALUES.get(name, ()):
            raise Refusal(
                f"recipes.model.adapter: {adapter} uses {name}={value}, which we do not load. Merge it into its model "
                "first, with PEFT's merge_and_unload, and give that folder as recipes.model.name_or_path."
            )


def trainable_token_indices(peft_config: dict[str, Any]) -> dict[str, list[int]]:
    """Return an adapter's trainable tokens, by `embed_tokens` and `lm_head`. A plain list is for the former."""
    indices = peft_config.get("trainable_token_indices") or {}
    if isinstance(indices, list):
        return {EMBED_TOKENS: indices}
    return {usual_name(name): ids for name, ids in indices.items()}


def _base_record(base: Path) -> dict[str, str | None]:
    return {"model_type": text_config(base).get("model_type"), "weights": weights_fingerprint(base)}


def write_base_record(
    base: Path,
    adapter: Path,
    special_tokens: Sequence[str] = (),
    rope: dict[str, Any] | None = None,
    image_max_tokens: int | None = None,
    *,
    with_images: bool = False,
) -> None:
    """Record in an adapter's folder which model it belongs to, by content, and what training changed of that."""
    changes: dict[str, Any] = {"special_tokens": list(special_tokens), BASE_ROPE: rope}
    changes |= {"with_images": with_images, "image_max_tokens": image_max_tokens}
    write_json(adapter / BASE_RECORD, _base_record(base) | {key: value for key, value in changes.items() if value})


def _record_of(adapter: str | None) -> dict[str, Any]:
    """Return what `write_base_record` wrote. Empty if the adapter is not accessible."""
    if not adapter:
        return {}
    try:
        folder = adapter_folder(local_adapter(adapter, preview=True))
    except (OutOfReach, ValueError):
        return {}
    return read_json(folder / BASE_RECORD) or {}


def trained_rope_settings(adapter: str | None) -> dict[str, Any]:
    """Return the keys that RoPE scaling changed in the config of an adapter's base. Empty if it is not accessible."""
    return dict(_record_of(adapter).get(BASE_ROPE) or {})


def was_trained_on_images(adapter: str | None) -> bool:
    """Tell whether an adapter, or one that it continues, was trained on pictures."""
    return bool(_record_of(adapter).get("with_images"))


def _local_copy(name: str, revision: str | None) -> Path | None:
    """Return a model's own folder, or its copy in the Hub's cache, if this machine has either."""
    if not is_hub_model(name):
        return Path(name).expanduser() if name and exists(name) else None
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(cached).parent if isinstance(cached, str) else None


def require_matching_base(model: Model, base: Path) -> None:
    """Refuse `model.adapter` if it was trained on a model other than the one in the folder `base`.

    Our adapters record their base. Any other only names it, so the named model is compared where it is on this machine.
    """
    adapter = _adapter_folder(model)
    settings = read_json(adapter / ADAPTER_CONFIG) or {}
    base_name = str(settings.get("base_model_name_or_path") or "")
    expected = read_json(adapter / BASE_RECORD)
    if expected is None:
        folder = _local_copy(base_name, settings.get("revision"))
        expected = _base_record(folder) if folder else {}
    actual = _base_record(base)
    trained_on = f"recipes.model.adapter: {adapter} was trained on {base_name or 'a model that it does not name'}"

    if expected.get("model_type") and actual["model_type"] and expected["model_type"] != actual["model_type"]:
        raise Refusal(
            f"{trained_on}, whose architecture is {expected['model_type']}, and {model.name_or_path} is "
            f"{actual['model_type']}. Give the adapter's own base as recipes.model.name_or_path."
        )
    if model.allow_other_base:
        return
    if expected.get("weights") and actual["weights"]:
        is_other = expected["weights"] != actual["weights"]
    elif PurePath(base_name).name.lower() == PurePath(model.name_or_path).name.lower():
        is_other = False
    else:
        # A folder may have been renamed, or hold a download. Two names on the hub are two models.
        is_other = "/" in base_name and is_hub_model(base_name) and is_hub_model(model.name_or_path)
        if not is_other:
            logger.warning("%s, which is not here to compare with %s.", trained_on, model.name_or_path)
    if is_other:
        raise Refusal(
            f"{trained_on}, and {model.name_or_path} does not have that base's weights. Give the adapter's own "
            "base as recipes.model.name_or_path. If this is a quantized or converted copy of it, add "
            "recipes.model.allow_other_base=true."
        )


def system_prompt_of(config: Config) -> str | None:
    """Return the recipe's system prompt, or else that of the adapter it starts from. A full model's template has it."""
    recipe = config.recipes
    if recipe.data.system_prompt or not recipe.model.adapter or recipe.technique.data_kind == "text":
        return recipe.data.system_prompt
    if not recipe.data.inherit_system_prompt:
        return None
    try:
        return saved_system_prompt(Path(local_adapter(recipe.model.adapter, preview=True)))
    except OutOfReach:  # Only the job can read it.
        return None


def template_kwargs_of(config: Config) -> dict[str, Any]:
    """Return the recipe's variables for the chat template, and the others that its adapter was trained with."""
    model = config.recipes.model
    if not model.adapter or config.recipes.technique.data_kind == "text":
        return model.chat_template_kwargs
    try:
        return saved_template_kwargs(Path(local_adapter(model.adapter, preview=True))) | model.chat_template_kwargs
    except OutOfReach:  # Only the job can read it.
        return model.chat_template_kwargs
