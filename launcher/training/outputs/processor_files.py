"""The processor's files beside an exported model, with the image settings that it was trained with."""

import json
import shutil
from pathlib import Path

from launcher.data.images.processor import ImageProcessor
from launcher.data.tokenization.images import load_image_processor
from launcher.support.files import read_json, write_json
from launcher.training.model.source import ModelSource

_IMAGE_CONFIG = "preprocessor_config.json"
_PROCESSOR_CONFIG = "processor_config.json"  # transformers 5 keeps the image processor's settings in it too.
_PROCESSOR_FILES = (_PROCESSOR_CONFIG, _IMAGE_CONFIG, "video_preprocessor_config.json")
_SIZE_ALIASES = ("min_pixels", "max_pixels")  # Qwen's older keys, which would override `size`.


def copy_processor_files(saved: Path, folder: Path) -> None:
    """Copy those that a saved model or adapter has."""
    for name in _PROCESSOR_FILES:
        if (saved / name).is_file():
            shutil.copyfile(saved / name, folder / name)


def _write_token_limit(processor: ImageProcessor, folder: Path) -> None:
    """Overwrite the settings that `data.image_max_tokens` has changed. The others keep their published form."""
    limited = json.loads(processor.backend.to_json_string())
    published = json.loads(type(processor.backend).from_pretrained(folder).to_json_string())
    changed = {key: value for key, value in limited.items() if value != published.get(key)}
    if not changed:
        return
    for name in (_IMAGE_CONFIG, _PROCESSOR_CONFIG):
        content = read_json(folder / name) or {}
        if settings := content if name == _IMAGE_CONFIG else content.get("image_processor"):
            settings |= changed
            for alias in _SIZE_ALIASES:
                settings.pop(alias, None)
            write_json(folder / name, content)


def write_processor_files(source: ModelSource, folder: Path, *, with_images: bool) -> None:
    """Copy the base model's. After training `with_images`, they get that training's limit on a picture's tokens."""
    for name in _PROCESSOR_FILES:
        if path := source.file(name):
            shutil.copyfile(path, folder / name)
    if with_images:
        _write_token_limit(load_image_processor(source.tokenizer_files()), folder)
