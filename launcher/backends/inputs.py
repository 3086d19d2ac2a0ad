"""The files on this machine that a recipe names, which a job elsewhere needs mounted or sent along."""

import glob
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from launcher.recipe.keys import flatten
from launcher.recipe.schema import Config
from launcher.recipe.schema.base import exists

_DATA_KEYS = ("recipes.data.train", "recipes.data.val")
_SCRIPT_KEYS = ("recipes.technique.entry_script",)
_TRAINING_KEYS = (*_DATA_KEYS, "recipes.model.name_or_path", "recipes.model.chat_template")


def is_within(path: str | Path, folder: str | Path) -> bool:
    return PurePosixPath(path).is_relative_to(folder)


@dataclass(frozen=True)
class LocalInput:
    key: str  # With the index, in a list.
    path: Path  # A file, a folder, or a pattern of files.

    @property
    def root(self) -> Path:
        """The file or folder itself; of a pattern, the folder that holds all its matches."""
        return next(path for path in (self.path, *self.path.parents) if exists(str(path)))

    @property
    def place(self) -> str:
        """Its path among the inputs that are sent along."""
        name = self.path.name if self.root == self.path else self.path.relative_to(self.root)
        return f"{self.key.split('.', 2)[-1]}/{name}"

    def files(self) -> dict[str, Path]:
        """Each of its files, by its path among the inputs that are sent along."""
        whole = self.root == self.path
        base = self.path.parent if whole else self.root
        matches = [self.path] if whole else map(Path, _matches(str(self.path)))
        found = sorted(file for match in matches for file in files_under(match))
        return {f"{self.place.partition('/')[0]}/{file.relative_to(base)}": file for file in found}


def _matches(pattern: str) -> list[str]:
    return glob.glob(pattern, recursive=True)  # noqa: PTH207


def files_under(path: Path) -> Iterator[Path]:
    """The file itself, or a folder's files without the hidden ones, such as those of .git."""
    if not path.is_dir():
        yield path
    for folder, subfolders, names in os.walk(path, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        yield from (Path(folder, name) for name in names if not name.startswith("."))


def local_inputs(config: Config, *, job_sees: Callable[[str], bool] = lambda _: False) -> list[LocalInput]:
    """The inputs that exist here, but for those that the job sees at the same path."""
    values = flatten(config.recipes.model_dump(), "recipes.")
    found = []
    for key in _SCRIPT_KEYS if config.recipes.technique.name == "script" else _TRAINING_KEYS:
        value = values.get(key)
        named = {f"{key}.{i}": item for i, item in enumerate(value)} if isinstance(value, list) else {key: value}
        for name, text in named.items():
            if not isinstance(text, str) or job_sees(text):
                continue
            if (text.startswith("/") and exists(text)) or (key in _DATA_KEYS and _matches(text)):
                found.append(LocalInput(name, Path(text).absolute()))
    return found
