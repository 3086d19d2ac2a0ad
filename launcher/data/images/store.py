"""The pictures in the cache, each under its digest. A job reads them from here, whatever happens to their sources."""

import hashlib
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.data.cache import cache_dir, entry_path
from launcher.support.errors import Refusal, refusing_os_errors
from launcher.support.files import write_atomically

if TYPE_CHECKING:  # Jobs without pictures do not import Pillow.
    from PIL.Image import Image


def image_path(digest: str) -> Path:
    return entry_path("images", digest[:2]) / digest


def add_image(content: bytes) -> str:
    """Keep a picture's file, and return its digest. Raises BadRecord if it is broken or too large."""
    from launcher.data.images.decoding import check_image

    digest = hashlib.sha256(content).hexdigest()
    path = image_path(digest)
    if not path.is_file() or path.stat().st_size != len(content):
        check_image(content)
        advice = "Set HYPERLAUNCH_CACHE_DIR to a writable folder with room."
        with refusing_os_errors(f"Cannot write to the cache in {cache_dir()}", advice):
            write_atomically(path, content)
    return digest


def image_bytes(digest: str) -> bytes:
    """Return a picture's file, as the data had it."""
    path = image_path(digest)
    advice = "Start the job again, and it is read from the data anew."
    with refusing_os_errors(f"Cannot read the cached picture {path}", advice):
        content = path.read_bytes()
        if hashlib.sha256(content).hexdigest() != digest:
            path.unlink(missing_ok=True)
            raise Refusal(f"The cached picture {path} was damaged. {advice}")
    return content


def load_image(digest: str) -> "Image":
    """Return a picture, upright and in RGB."""
    from launcher.data.images.decoding import decode_image

    return decode_image(image_bytes(digest))


@lru_cache(maxsize=2**16)
def image_size(digest: str) -> tuple[int, int]:
    """Return the width and the height of what `load_image` returns."""
    from launcher.data.images.decoding import upright_size

    return upright_size(image_bytes(digest))
