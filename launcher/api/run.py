"""A run, found by its folder or name."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from launcher.backends import backend_of
from launcher.backends.fetching import FETCHED
from launcher.backends.protocol import State, Status
from launcher.recipe.compose import load
from launcher.runs.folder import RunFolder
from launcher.support.errors import Refusal, did_you_mean


def results_dir(overrides: Sequence[str] = (), config_dir: str | None = None) -> Path:
    return Path(load(overrides, config_dir=config_dir, check_files=False).base_results_dir)


@dataclass(frozen=True)
class Run:
    folder: RunFolder
    submitted_now: bool = False  # False after a dry run, and where `launch` left an earlier run alone.
    dry: bool = False  # The launch was only to write files.
    unchecked: tuple[str, ...] = ()  # What that launch could not check.

    @classmethod
    def find(cls, name_or_folder: str, overrides: Sequence[str] = (), config_dir: str | None = None) -> "Run":
        """A run folder, or a name under the `base_results_dir` that the overrides and site settings give."""
        folder = RunFolder(Path(name_or_folder).expanduser().absolute())
        if folder.recipe_file.is_file():
            return cls(folder)
        base = results_dir(overrides, config_dir)
        folder = RunFolder(base / name_or_folder)
        if folder.recipe_file.is_file():
            return cls(folder)
        hint = did_you_mean(name_or_folder, (path.parent.name for path in base.glob("*/recipe.yaml")))
        raise Refusal(f"{name_or_folder} is neither a run folder nor a run under {base}.{hint}")

    @classmethod
    def all_under(cls, base: Path) -> list["Run"]:
        """The runs in a results folder, oldest first, without those that were set aside."""
        recipes = sorted(base.glob("*/recipe.yaml"), key=lambda path: (path.stat().st_mtime, path))
        return [cls(RunFolder(path.parent)) for path in recipes if ".set-aside-" not in path.parent.name]

    @property
    def name(self) -> str:
        return self.folder.path.name

    def status(self) -> Status:
        record = self.folder.record()
        return backend_of(record).status(self.folder, record) if record else Status(State.NOT_SUBMITTED)

    def logs(self, *, follow: bool = False) -> Iterator[str]:
        if record := self.folder.record():
            yield from backend_of(record).logs(self.folder, record, follow=follow)

    def cancel(self) -> None:
        if record := self.folder.record():
            backend_of(record).cancel(self.folder, record)

    def fetch(self) -> list[Path]:
        """Bring the job's metrics and model into the run folder, and list the outputs that are now there."""
        if record := self.folder.record():
            backend_of(record).fetch(self.folder, record)
        return [path for name in FETCHED if (path := self.folder.path / name).exists()]

    def metrics(self) -> list[dict[str, Any]]:
        return self.folder.outputs().metrics()
