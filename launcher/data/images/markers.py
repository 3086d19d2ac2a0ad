"""The marker that stands for a picture in a turn's text, so that a turn's content is always a string."""

import re
from collections.abc import Sequence

from launcher.support.errors import Refusal

# Unicode reserves these two for a program's own use, so no text has them.
_OPEN = "\ufdd0"
_CLOSE = "\ufdd1"
MARKER = re.compile(f"{_OPEN}([0-9a-f]{{64}}){_CLOSE}")
IMAGE_TAG = "<image>"  # How most data formats say where a picture goes.


def image_marker(digest: str) -> str:
    return f"{_OPEN}{digest}{_CLOSE}"


def digests_in(text: str) -> list[str]:
    """Return the digests of the pictures in a text, in order."""
    return MARKER.findall(text) if _OPEN in text else []


def readable(text: str) -> str:
    """Return a text with `<image>` for each picture, to show to people, rewards and judges."""
    return MARKER.sub(IMAGE_TAG, text)


def with_markers(text: str, digests: Sequence[str]) -> str:
    """Return a message with its pictures: in the places of its `<image>` tags, or else at its start."""
    first, *rest = text.split(IMAGE_TAG)
    if not (digests and rest):
        return "".join(map(image_marker, digests)) + text
    if len(rest) != len(digests):
        raise Refusal(f"The message has {len(rest)} {IMAGE_TAG} for {len(digests)} picture(s). Give one each, or none.")
    return first + "".join(image_marker(digest) + after for digest, after in zip(digests, rest, strict=True))
