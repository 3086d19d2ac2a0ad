"""The families of vision-language models that train on pictures, by the `model_type` of their config."""

from collections.abc import Mapping
from typing import Any

from launcher.support.errors import Refusal
from launcher.training.model.vision.family import VisionFamily
from launcher.training.model.vision.gemma4 import Gemma4
from launcher.training.model.vision.idefics3 import Idefics3
from launcher.training.model.vision.mllama import Mllama
from launcher.training.model.vision.qwen3_5 import Qwen3_5

FAMILIES: Mapping[str, type[VisionFamily]] = {
    "gemma4": Gemma4,
    "idefics3": Idefics3,
    "mllama": Mllama,
    "qwen3_5": Qwen3_5,
    "qwen3_5_moe": Qwen3_5,
}


def family_of(config: Any) -> type[VisionFamily]:
    """Return the family of a transformers config. Raises Refusal if it has none."""
    if config.model_type not in FAMILIES or getattr(config, "vision_config", None) is None:
        raise Refusal(
            f"This {config.model_type} model cannot take pictures here. These can, if they have a vision tower: "
            f"{', '.join(FAMILIES)}."
        )
    return FAMILIES[config.model_type]
