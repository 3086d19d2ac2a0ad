"""The names of a vision-language model's weights, which depend on the class that loads it.

For Qwen 3.5 and Llama 3.2 Vision, `AutoModelForCausalLM` gives the text model alone. In the model of
`AutoModelForImageTextToText`, the same weights are under `language_model`.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import Any

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from launcher.data.model.s3 import local_adapter
from launcher.data.model.weights import tensor_shapes
from launcher.recipe.schema.model import Model, adapter_folder, is_vision_module
from launcher.training.model.structure import vocabulary_layers

PEFT_PREFIX = "base_model.model."
_LANGUAGE_MODEL = "language_model"


def starting_adapter_keys(model: Model) -> list[str]:
    """Return the keys of `model.adapter`. If it cannot be read, loading it says why."""
    if model.adapter:
        with suppress(OSError, ValueError):
            return list(tensor_shapes(adapter_folder(local_adapter(model.adapter))))
    return []


def were_trained_with_images(names: Collection[str], config: Any) -> bool:
    """Tell whether these weights of a checkpoint or an adapter need the model that a job with pictures builds."""
    if not names or type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    parts = {part for name in names if ".lora_" not in name for part in name.split(".")}
    if any(map(is_vision_module, parts)):
        return True
    image_text_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    has_text_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), image_text_class) is not image_text_class
    return has_text_class and any(_LANGUAGE_MODEL in name.split(".") for name in names)


def image_text_key(key: str, network: Any) -> str:
    """Return the key that a tensor of an adapter has in this model with a tower, if it was saved without one."""
    decoder = next(name for name, module in network.named_modules() if module is network.get_decoder())
    if _LANGUAGE_MODEL not in decoder.split(".") or _LANGUAGE_MODEL in key.split("."):
        return key
    first, _, rest = key.removeprefix(PEFT_PREFIX).partition(".")
    if any(map(is_vision_module, key.split("."))):
        return key
    renamed = {"model": decoder, "lm_head": vocabulary_layers(network)["lm_head"][0]}
    return f"{PEFT_PREFIX}{renamed.get(first, first)}.{rest}"
