"""The cache folder. Entries are named by what they hold, and are built once however many processes ask."""

import fcntl
import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from launcher.support.errors import Refusal
from launcher.support.files import write_atomically

_QUICK_TO_HASH_BYTES = 4 * 2**20
_ABANDONED_AFTER_SECONDS = 2 * 24 * 3600  # What a killed build left behind.


def cache_dir() -> Path:
    return Path(os.environ.get("HYPERLAUNCH_CACHE_DIR") or "~/.cache/hyperlaunch").expanduser()


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def content_hash(path: Path) -> str:
    """A large file is read again only after it has changed."""
    try:
        status = path.stat()
        if status.st_size <= _QUICK_TO_HASH_BYTES:
            return _hash_file(path)
        version = key_of(str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        remembered = cache_dir() / "hashes" / version
        with suppress(OSError):
            return remembered.read_text()
        digest = _hash_file(path)
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from error
    with suppress(OSError):
        write_atomically(remembered, digest)
    return digest


def entry(kind: str, key: str) -> Path:
    return cache_dir() / kind / key


def _build(folder: Path, build: Callable[[Path], object]) -> None:
    """Safe even where a lock holds within one node only: the first to finish wins, and its entry is never replaced."""
    for other in folder.parent.glob(".*.partial"):
        with suppress(OSError):
            if time.time() - other.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(other)
    scratch = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")
    scratch.mkdir()
    try:
        build(scratch)
        for path in scratch.iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())
        try:
            scratch.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def built(folder: Path, build: Callable[[Path], object]) -> Path:
    """The entry, which `build` fills unless it is there. Whoever comes second waits for the first."""
    if folder.is_dir():
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("a") as lock:
            with suppress(OSError):  # Such as Lustre without its flock option. Then the work may be done twice.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.is_dir():
                _build(folder, build)
    except OSError as error:
        raise Refusal(
            f"Cannot write to the cache in {cache_dir()}: {error.strerror or error}. "
            "Set HYPERLAUNCH_CACHE_DIR to a writable folder with room."
        ) from error
    return folder
