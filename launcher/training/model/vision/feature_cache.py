"""The frozen tower's features on disk, one file per picture. Ranks, epochs and runs share them."""

import fcntl
import hashlib
import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch

from launcher.data.cache import entry_path
from launcher.support.files import write_atomically

logger = logging.getLogger(__name__)
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_MIN_FREE_SHARE = 0.1  # Of the disk, which the checkpoints may be on too.
_MAX_BYTES_KEPT_FREE = 200 * 2**30


class ImageFeatures(NamedTuple):
    values: torch.Tensor
    grid: tuple[int, ...]  # From `VisionFamily.grid`.


def weights_digest(tensors: Mapping[str, torch.Tensor]) -> str:
    """Hash weights as they are loaded, with their dtypes."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class FeatureCache:
    """The features of one tower. `key` covers all that they depend on besides the picture.

    A damaged file is computed again. If the disk is nearly full or cannot be written, training goes on without it.
    """

    def __init__(self, key: str) -> None:
        self.folder = entry_path("image_features", key)
        self._is_writable = True

    def _path(self, digest: str) -> Path:
        return self.folder / digest[:2] / digest

    def read(self, digest: str) -> ImageFeatures | None:
        """Return a picture's features on the host, or None if they have to be computed."""
        try:
            stored = self._path(digest).read_bytes()
        except OSError:
            return None
        content, checksum = stored[:-_CHECKSUM_BYTES], stored[-_CHECKSUM_BYTES:]
        if checksum != _checksum(digest, content):
            logger.warning("The image features in %s are damaged, and are computed again.", self._path(digest))
            with suppress(OSError):
                self._path(digest).unlink()
            return None
        tensors = safetensors.torch.load(content)
        return ImageFeatures(tensors["values"], tuple(tensors["grid"].tolist()))

    @contextmanager
    def locked(self, digest: str) -> Iterator[None]:
        """Make other processes that need this picture wait for the block, so that only one of them computes it."""
        with ExitStack() as files:
            with suppress(OSError):  # Such as Lustre without its flock option. Then the work may be done twice.
                self.folder.mkdir(parents=True, exist_ok=True)
                fcntl.flock(files.enter_context((self.folder / f"{digest[:2]}.lock").open("a")), fcntl.LOCK_EX)
            yield

    def write(self, digest: str, features: ImageFeatures) -> None:
        if not self._is_writable:
            return
        grid = torch.tensor(features.grid, dtype=torch.int64)
        content = safetensors.torch.save({"values": features.values.cpu().contiguous(), "grid": grid})
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            disk = shutil.disk_usage(self.folder)
            if disk.free < min(_MIN_FREE_SHARE * disk.total, _MAX_BYTES_KEPT_FREE):
                self._stop_writing("the disk is nearly full")
            else:
                write_atomically(self._path(digest), content + _checksum(digest, content))
        except OSError as error:
            self._stop_writing(str(error))

    def _stop_writing(self, reason: str) -> None:
        self._is_writable = False
        logger.warning(
            "No more image features are cached in %s (%s), so training is slower. Set HYPERLAUNCH_CACHE_DIR to a "
            "writable folder with room.",
            self.folder,
            reason,
        )


def _checksum(digest: str, content: bytes) -> bytes:
    checksum = hashlib.sha256(digest.encode())
    checksum.update(content)
    return checksum.digest()
