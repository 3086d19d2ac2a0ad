"""The cache on disk. An entry is a folder named by a hash of its inputs, and is built once for all processes."""

import fcntl
import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from launcher.support.errors import Refusal, refusing_os_errors
from launcher.support.files import partial_path, write_atomically

logger = logging.getLogger(__name__)

_CHECKSUM_FILE = "checksum"
_ABANDONED_AFTER_SECONDS = 2 * 24 * 3600  # The partial entry of a killed build is then deleted.
_MAX_BYTES_ALWAYS_HASHED = 4 * 2**20


def cache_dir() -> Path:
    return Path(os.environ.get("HYPERLAUNCH_CACHE_DIR") or "~/.cache/hyperlaunch").expanduser()


def stable_hash(*parts: object) -> str:
    """Hash JSON values. Run folders store such hashes, so the method must not change."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached_digest(kind: str, files: Sequence[Path], compute: Callable[[], str]) -> str:
    """Return `compute()`, a digest of some files. If they are large, it is cached until one of them changes."""
    states = {str(path.resolve()): path.stat() for path in files}
    if sum(state.st_size for state in states.values()) <= _MAX_BYTES_ALWAYS_HASHED:
        return compute()
    stamps = {path: (each.st_size, each.st_mtime_ns, each.st_ctime_ns) for path, each in states.items()}
    version = stable_hash(kind, stamps)
    saved = cache_dir() / "hashes" / version
    with suppress(OSError, ValueError):
        digest, checksum = saved.read_text().split()
        if checksum == stable_hash(version, digest):
            return digest
    digest = compute()
    with suppress(OSError):
        write_atomically(saved, f"{digest} {stable_hash(version, digest)}")
    return digest


def content_hash(path: Path) -> str:
    """Return the SHA-256 of a file. A large one is read again only after it has changed."""
    with refusing_os_errors(f"Cannot read {path}"):
        return cached_digest("sha256", [path], lambda: _hash_file(path))


@cache
def code_version(package: Path = Path(__file__).parent) -> str:
    """Hash all of a package's modules and templates, so that no cache entry outlives a change to them."""
    return stable_hash([content_hash(path) for path in sorted([*package.rglob("*.py"), *package.rglob("*.jinja")])])


def entry_path(kind: str, key: str) -> Path:
    return cache_dir() / kind / key


def _build(folder: Path, build: Callable[[Path], object]) -> None:
    """Build an entry and rename it into place. The first to finish wins, so locks need not hold across nodes."""
    for other in folder.parent.glob(".*.partial"):
        with suppress(OSError):
            if time.time() - other.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
                shutil.rmtree(other)
    scratch = partial_path(folder)
    scratch.mkdir()
    try:
        build(scratch)
        for path in filter(Path.is_file, scratch.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file.fileno())
        try:
            scratch.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _discard(folder: Path) -> None:
    """Delete an entry. It is renamed first, so that nobody sees half of it. A job keeps the files that it has open."""
    discarded = partial_path(folder)
    with suppress(FileNotFoundError):
        folder.rename(discarded)
    shutil.rmtree(discarded, ignore_errors=True)


def get_or_build(folder: Path, build: Callable[[Path], object], is_valid: Callable[[Path], bool] = Path.is_dir) -> Path:
    """Return an entry, which `build` fills unless a valid one is there. A second caller waits for the first."""
    if is_valid(folder):
        return folder
    advice = "Set HYPERLAUNCH_CACHE_DIR to a writable folder with room."
    with refusing_os_errors(f"Cannot write to the cache in {cache_dir()}", advice):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("a") as lock:
            with suppress(OSError):  # Such as Lustre without its flock option. Then the work may be done twice.
                fcntl.flock(lock, fcntl.LOCK_EX)
            if folder.is_dir() and not is_valid(folder):
                logger.warning("The cache entry %s is damaged or has no checksum, and is made again.", folder)
                _discard(folder)
            if not folder.is_dir():
                _build(folder, build)
    return folder


def _checksum(folder: Path, hash_file: Callable[[Path], str]) -> str:
    paths = (path for path in folder.iterdir() if not path.name.startswith("."))  # NFS leaves hidden files behind.
    return stable_hash({path.name: hash_file(path) for path in paths if path.name != _CHECKSUM_FILE})


def is_intact(folder: Path) -> bool:
    """Tell whether an entry of `get_or_build_checked` exists, and matches its checksum."""
    try:
        return (folder / _CHECKSUM_FILE).read_bytes() == _checksum(folder, content_hash).encode()
    except (OSError, Refusal):
        return False


def get_or_build_checked(folder: Path, build: Callable[[Path], object]) -> Path:
    """Return an entry as `get_or_build` does, and build it again whenever it no longer matches its checksum."""

    def build_with_checksum(scratch: Path) -> None:
        build(scratch)
        (scratch / _CHECKSUM_FILE).write_text(_checksum(scratch, _hash_file))

    return get_or_build(folder, build_with_checksum, is_intact)
