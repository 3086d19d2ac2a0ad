"""Putting a job's outputs into its run folder."""

import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from launcher.runs.folder import RunFolder
from launcher.support.errors import Failure
from launcher.support.files import atomic_folder

# Checkpoints stay where the job can continue from them.
FETCHED = (
    *("metrics.jsonl", "state.json", "failure.json", "eval.json", "report.html"),
    *("starts.json", "data_summary.json", "sample.json"),
    *("model", "merged", "completions", "predictions", "tensorboard"),
)


@contextmanager
def arriving(folder: RunFolder) -> Iterator[Path]:
    """A scratch folder whose outputs replace those of the run folder once all of them have come."""
    with tempfile.TemporaryDirectory(prefix=".fetch-", dir=folder.path) as name:
        scratch = Path(name)
        yield scratch
        arrived = [name for name in FETCHED if (scratch / name).exists()]
        if arrived:  # An earlier attempt's failure is no longer the run's.
            (folder.path / "failure.json").unlink(missing_ok=True)
        for name in arrived:
            if (scratch / name).is_dir():
                with atomic_folder(folder.path / name) as place:
                    (scratch / name).replace(place)
            else:
                (scratch / name).replace(folder.path / name)


def unpack(stream: IO[bytes], target: Path) -> None:
    """Extract an archive's plain files as it streams in. Links, and names that lead elsewhere, are left out."""
    with tarfile.open(fileobj=stream, mode="r|*") as archive:
        for member in archive:
            path = (target / member.name).resolve()
            if member.isfile() and path.is_relative_to(target.resolve()) and (content := archive.extractfile(member)):
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)


def copy_from_exp_dir(folder: RunFolder) -> None:
    """For a job that shares this machine's disks."""
    source = Path(folder.config().recipes.exp_manager.exp_dir or folder.path)
    if not source.is_dir():
        raise Failure(f"The job writes to {source}, which does not exist here. Run `fetch` where that is mounted.")
    if source.samefile(folder.path):
        return
    with arriving(folder) as scratch:
        for path in (source / name for name in FETCHED):
            if path.exists():
                (shutil.copytree if path.is_dir() else shutil.copyfile)(path, scratch / path.name)
