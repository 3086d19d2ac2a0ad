"""Small copies of pictures, for the data report, a terminal and a judge."""

import base64
import io
from typing import TYPE_CHECKING

from launcher.data.images.store import load_image

if TYPE_CHECKING:
    from PIL.Image import Image

_SIDE_PIXELS = 128
_PREFIX = "data:image/jpeg;base64,"


def scaled_jpeg(digest: str, max_side: int, quality: int) -> bytes:
    """Return a picture as a JPEG file: upright, in RGB, and with at most `max_side` pixels a side."""
    image = load_image(digest)
    image.thumbnail((max_side, max_side))
    image.info.clear()  # A comment or a place in its metadata is not passed on.
    content = io.BytesIO()
    image.save(content, "JPEG", quality=quality)
    return content.getvalue()


def thumbnail_url(digest: str) -> str:
    """Return a picture, scaled down, as a `data:` URL."""
    return _PREFIX + base64.b64encode(scaled_jpeg(digest, _SIDE_PIXELS, quality=80)).decode()


def open_thumbnail(url: str) -> "Image":
    from launcher.data.images.decoding import decode_image

    return decode_image(base64.b64decode(url.removeprefix(_PREFIX)))
