"""The pictures that a user attaches to a message, in `chat` and `generate`."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from launcher.data.files.limits import BadRecord
from launcher.data.images.markers import IMAGE_TAG, image_marker
from launcher.data.images.sources import ImageReader, ImageSettings, is_local
from launcher.runs.folder import RunFolder
from launcher.runs.inference import TRAINED_ON_TEXT
from launcher.support.errors import Refusal

if TYPE_CHECKING:
    from PIL.Image import Image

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


def read_images(run: RunFolder, pictures: Pictures) -> list[str]:
    """Put pictures into the cache, and return their digests. A relative path starts at the working directory."""
    listed: list[Any] = list(pictures) if isinstance(pictures, list | tuple) else [pictures]
    if not listed:
        return []
    if not run.outputs().has_images():
        raise Refusal(f"{run.path.name} cannot take a picture: {TRAINED_ON_TEXT}.")
    reader = ImageReader(ImageSettings(allow_urls=run.config().recipes.data.allow_image_urls))
    try:
        return [reader.add(_source(picture)) for picture in listed]
    except BadRecord as problem:
        raise Refusal(f"Cannot read {problem}.") from None
