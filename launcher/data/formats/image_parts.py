"""Read the many spellings of a picture's source, in a message's part or in a column.

A part is parsed before its record's other columns are known. It therefore becomes a pending marker in the turn's text,
which `record_images.py` then replaces.
"""

import base64
import binascii
import json
import re
import secrets
from typing import Any

from launcher.data.files.limits import BadRecord
from launcher.data.formats.values import Fields, describe, first_key, normalize_keys
from launcher.data.images.sources import ImageSource

IMAGE_KINDS = ("image", "image_url", "input_image")
# Where a source is nested: by `datasets`, axolotl, OpenAI, verl, Bedrock, Anthropic and LLaMA-Factory.
_SOURCE_KEYS = ("bytes", "base64", "data", "image", "image_url", "source", "s3location", "uri", "url", "path", "value")
_BASE64_KEYS = ("bytes", "base64", "data")
# How PNG, JPEG, GIF, WebP, BMP, TIFF and AVIF files start in base64.
_BASE64_IMAGE = re.compile(r"(iVBORw0KGg|/9j/|R0lGOD|UklGR|Qk|SUkq|TU0A|AAAA..Z0eXBhdml)[A-Za-z0-9+/\s]{28,}=*\s*")
_PENDING_START = f"\ufdd0{secrets.token_hex(8)}"  # Random, so that no data has it.
PENDING = re.compile(f"{_PENDING_START}([^\ufdd1]*)\ufdd1")


def _decode_base64(text: str, field: str) -> bytes:
    if text.startswith("data:"):
        header, _, text = text.partition(",")
        if not header.endswith(";base64"):
            raise BadRecord.in_field(field, "a picture's data: URL should start like data:image/png;base64,")
    text = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise BadRecord.in_field(field, "the picture is not valid base64") from None


def parse_source(value: Any, field: str, *, is_base64: bool = False) -> ImageSource:
    """Return a picture's path, URI or content."""
    if isinstance(value, dict) and (key := first_key(given := normalize_keys(value), *_SOURCE_KEYS)):
        return parse_source(given[key], f"{field}.{key}", is_base64=key in _BASE64_KEYS)
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise BadRecord.in_field(field, f"should be a picture's path, URL or base64, not {describe(value)}")
    if is_base64 or value.startswith("data:") or _BASE64_IMAGE.fullmatch(value):
        return _decode_base64(value, field)
    return value.strip()


def pending_marker(part: Fields, field: str) -> str:
    """Return the text that stands for an image part. One with no source takes a picture from the record's column."""
    given = {key: value for key, value in part.items() if value != ""}
    if not first_key(given, *_SOURCE_KEYS, "file_id"):
        pending = {"index": part.get("index")}
    elif isinstance(source := parse_source(given, field), bytes):
        pending = {"base64": base64.b64encode(source).decode()}
    else:
        pending = {"source": source}
    return f"{_PENDING_START}{json.dumps(pending, default=str)}\ufdd1"


def read_pending(found: re.Match[str]) -> ImageSource | int | None:
    """Return a pending marker's source, or else its index in the record's column if it gives one."""
    pending = json.loads(found[1])
    if "base64" in pending:
        return base64.b64decode(pending["base64"])
    return pending.get("source") or (pending["index"] if isinstance(pending["index"], int) else None)


def has_pending(text: str) -> bool:
    return _PENDING_START in text
