"""The pictures that a user gives a run's model, in `chat`, `generate` and `predict`."""

import io
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from launcher.data.files.limits import BadRecord
from launcher.data.images.sources import ImageReader, ImageSettings, is_local
from launcher.runs.folder import RunFolder
from launcher.support.errors import Refusal

if TYPE_CHECKING:
    from PIL.Image import Image

_TRAINED_ON_TEXT = "it was trained on text alone, so its vision tower, if it has one, is not loaded"
Picture: TypeAlias = "str | Path | bytes | Image"
Pictures: TypeAlias = "Sequence[Picture] | Picture"


def _source(picture: Picture) -> str | bytes:
    if isinstance(picture, bytes):
        return picture
    if isinstance(picture, str | Path):
        source = os.fspath(picture)
        if is_local(source) and not Path(source).expanduser().is_file():
            raise Refusal(f"There is no picture at {source}.")
        return source
    from PIL.Image import Image

    if not isinstance(picture, Image):
        raise Refusal(f"A picture must be a path, a file's bytes or a Pillow image, not {type(picture).__name__}.")
    content = io.BytesIO()
    (picture.convert("RGB") if picture.mode == "CMYK" else picture).save(content, "PNG", exif=picture.getexif())
    return content.getvalue()


def image_settings(run: RunFolder, folder: str | Path | None) -> ImageSettings | None:
    """Return how `predict` finds a file's pictures, or None if the run's model takes none."""
    if not run.outputs().has_images():
        if folder:
            raise Refusal(f"{run.path.name} cannot take a picture: {_TRAINED_ON_TEXT}.")
        return None
    settings = ImageSettings.of(run.config())
    return replace(settings, folder=os.fspath(folder)) if folder else settings


def read_images(run: RunFolder, pictures: Pictures) -> list[str]:
    """Put pictures into the cache, and return their digests. A relative path starts at the working directory."""
    listed: list[Any] = list(pictures) if isinstance(pictures, list | tuple) else [pictures]
    if not listed:
        return []
    if not run.outputs().has_images():
        raise Refusal(f"{run.path.name} cannot take a picture: {_TRAINED_ON_TEXT}.")
    reader = ImageReader(ImageSettings(allow_urls=run.config().recipes.data.allow_image_urls))
    try:
        return [reader.add(_source(picture)) for picture in listed]
    except BadRecord as problem:
        raise Refusal(f"Cannot read {problem}.") from None
