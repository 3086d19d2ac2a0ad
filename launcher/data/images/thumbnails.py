"""Small copies of pictures, for the data report and for a terminal."""

import base64
import io
from typing import TYPE_CHECKING

from launcher.data.images.store import load_image

if TYPE_CHECKING:
    from PIL.Image import Image

_SIDE_PIXELS = 128
_PREFIX = "data:image/jpeg;base64,"


def thumbnail_url(digest: str) -> str:
    """Return a picture, scaled down, as a `data:` URL."""
    image = load_image(digest)
    image.thumbnail((_SIDE_PIXELS, _SIDE_PIXELS))
    image.info.clear()  # A comment or a place in its metadata does not belong in a report.
    content = io.BytesIO()
    image.save(content, "JPEG", quality=80)
    return _PREFIX + base64.b64encode(content.getvalue()).decode()


def open_thumbnail(url: str) -> "Image":
    from launcher.data.images.decoding import decode_image

    return decode_image(base64.b64decode(url.removeprefix(_PREFIX)))
