"""Decode a picture's file into upright RGB, and refuse one that is broken or too large."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from launcher.data.files.limits import BadRecord

MAX_PIXELS = 64_000_000  # Decoding one and converting it takes up to 1 GB.
# Pillow reads many more, but some of those by running another program.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
_TURNED_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations.
_TOO_MANY_PIXELS = f"over the limit of {MAX_PIXELS:,} pixels. Scale it down"


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    """Read a picture's header, and check its size before anything is decoded. Errors in the block become BadRecord."""
    try:
        with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise BadRecord(f"it is {image.width:,} x {image.height:,}, {_TOO_MANY_PIXELS}")
            yield image
    except BadRecord:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BadRecord(f"it is {_TOO_MANY_PIXELS}") from None
    except UnidentifiedImageError:
        if content.startswith(b"version https://git-lfs"):
            raise BadRecord("it is a Git LFS pointer. Run `git lfs pull`") from None
        raise BadRecord(f"it is {'in none' if content else 'empty, and in none'} of {', '.join(_FORMATS)}") from None
    except Exception as error:  # Each of Pillow's decoders has its own.
        raise BadRecord(f"it is damaged ({str(error).rstrip('.') or type(error).__name__})") from None


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale greyscale of 16 bits, or floats from 0 to 1. Pillow's own conversion clips them, to all white or black."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    if image.mode == "F":
        values *= 255 if values.max() <= 1 else 1
    elif image.mode != "I" or values.max() > 255:
        values /= 257
    return Image.fromarray(values.round().clip(0, 255).astype(np.uint8))


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data:  # On white, as transformers does it.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def decode_image(content: bytes) -> Image.Image:
    """Return a picture in RGB, turned as its EXIF orientation says. Of an animation, it is the first frame."""
    with _opened(content) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return _to_rgb(image)


def check_image(content: bytes) -> None:
    """Raise BadRecord unless `decode_image` can decode this."""
    with _opened(content) as image:
        image.draft(None, (1, 1))  # A JPEG is still read to its end, but decoded at an eighth of its size.
        ImageOps.exif_transpose(image, in_place=True)
        _to_rgb(image.crop((0, 0, 1, 1)))


def upright_size(content: bytes) -> tuple[int, int]:
    """Return the width and the height of what `decode_image` returns."""
    with _opened(content) as image:
        if image.format != "JPEG":  # In other formats, the orientation may follow the pixels.
            image.load()
        is_sideways = image.getexif().get(ExifTags.Base.Orientation) in _TURNED_SIDEWAYS
        return (image.height, image.width) if is_sideways else image.size
