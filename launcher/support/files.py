"""Reading files as people save them, and writing files that are never seen half-written."""

import codecs
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from launcher.support.errors import Refusal

FORMAT_VERSION = 1


def read_text(path: Path) -> str:
    """A small text file in UTF-8, in UTF-16 with a byte order mark, or else in Windows-1252."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from error
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        text = raw.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n")


def _scratch_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def write_atomically(path: Path, content: str | bytes) -> None:
    scratch = _scratch_beside(path)
    try:
        with scratch.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """A scratch folder that replaces `path` when the block ends without an error."""
    scratch, replaced = _scratch_beside(path), _scratch_beside(path)
    scratch.mkdir()
    try:
        yield scratch
        if path.exists():
            path.rename(replaced)
        scratch.rename(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    shutil.rmtree(replaced, ignore_errors=True)


def versioned_json(content: dict[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, ensure_ascii=False) + "\n"


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_atomically(path, versioned_json(content))


def without_version(content: dict[str, Any], source: object) -> dict[str, Any]:
    """A saved document's own keys. One written by a later release is refused."""
    if int(content.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
        raise Refusal(f"{source} was written by a newer Hyperlaunch. Upgrade to open it.")
    return {key: value for key, value in content.items() if key != "format_version"}


def read_json(path: Path) -> dict[str, Any] | None:
    """What `write_json` wrote, or None where there is no file."""
    if not path.exists():
        return None
    try:
        return without_version(json.loads(read_text(path)), path)
    except json.JSONDecodeError as error:
        raise Refusal(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Restore or delete it.") from error
