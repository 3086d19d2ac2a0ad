"""Find the local files that a recipe names. A job on a cluster needs them mounted or shipped with it."""

import glob
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from pathlib import Path, PurePosixPath

from launcher.backends.job import NativeJob
from launcher.data.files.sources import is_remote, local_files
from launcher.data.image_inputs import local_images
from launcher.data.images.sources import shipped_image_path
from launcher.recipe.keys import flatten
from launcher.recipe.schema import Config
from launcher.recipe.schema.base import BUILTIN, absolute, exists
from launcher.recipe.schema.data import matches
from launcher.recipe.schema.recipe import ResolvedEvaluation
from launcher.recipe.schema.techniques.base import TEACHER_KEY

_DATA_KEYS = (
    "recipes.data.train",
    "recipes.data.val",
    "recipes.evaluation.data",
    "recipes.evaluation.answers",
    "recipes.evaluation.base_answers",
    "recipes.technique.kl_data",
)
_MAX_IMAGE_FOLDERS = 8
_SCRIPT_KEY = "recipes.technique.entry_script"
_MODEL_KEYS = ("recipes.model.name_or_path", "recipes.model.adapter", "recipes.model.chat_template", TEACHER_KEY)
_TRAINING_KEYS = (*_DATA_KEYS, *_MODEL_KEYS)


def is_within(path: str | Path, folder: str | Path) -> bool:
    return PurePosixPath(path).is_relative_to(folder)


def files_under(path: Path) -> Iterator[Path]:
    """Yield the file itself, or a folder's files without the hidden ones, such as those of .git."""
    if not path.is_dir():
        yield path
    for folder, subfolders, names in os.walk(path, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        yield from (Path(folder, name) for name in names if not name.startswith("."))


@dataclass(frozen=True)
class LocalInput:
    """A config key whose value is a path on this machine."""

    key: str  # With the index, in a list.
    path: str  # A file, a folder, or a pattern of files.
    suffix: str = ""  # What follows the path in the key's value, such as `:function`.
    images: Mapping[Path, Mapping[str, Path]] = field(default_factory=dict)  # From `local_images`, for its split.

    @property
    def is_data(self) -> bool:
        return self.key.startswith(_DATA_KEYS)

    @property
    def split(self) -> str:
        return ".".join(self.key.split(".")[1:3]).removeprefix("data.")

    def value_in(self, folder: str) -> str:
        """Return the key's value for a job that has the shipped inputs in this folder."""
        return f"{folder}/{self.shipped_path}{self.suffix}"

    @property
    def root(self) -> Path:
        """The file or folder itself. For a pattern, the folder that holds all its matches."""
        if exists(self.path):
            return Path(self.path)
        return Path(os.path.commonpath([Path(match).parent for match in matches(self.path)]))

    @property
    def shipped_path(self) -> str:
        """Its path among the shipped inputs. A pattern's matches become a folder."""
        return f"{self.key.split('.', 2)[-1]}/{Path(self.path).name if exists(self.path) else 'matches'}"

    def files(self) -> dict[str, Path]:
        """Return its files and their pictures, by their path among the shipped inputs."""
        files = self._own_files()
        return files | {
            shipped_image_path(name, source): image
            for name, file in files.items()
            for source, image in self.images.get(file, {}).items()
        }

    def _own_files(self) -> dict[str, Path]:
        root = self.root
        prefix = self.shipped_path
        if root.is_file():
            return {prefix: root}
        split = self.split  # It picks from a saved DatasetDict.
        found = (local_files(self.path, split) or []) if self.is_data else sorted(files_under(root))
        if exists(self.path):
            return {f"{prefix}/{file.relative_to(root)}": file for file in found}
        return {f"{prefix}/{number:06}/{file.name}": file for number, file in enumerate(found)}  # In reading order.


def _named_paths(config: Config) -> Iterator[LocalInput]:
    """Yield each key that names a path, and not a hub id, a URI or something built in."""
    values = flatten(config.recipes.model_dump(), "recipes.")
    keys = (_SCRIPT_KEY,) if config.recipes.technique.job_kind == "script" else _TRAINING_KEYS
    for key in keys:
        value = values.get(key)
        named = {f"{key}.{i}": item for i, item in enumerate(value)} if isinstance(value, list) else {key: value}
        for name, text in named.items():
            may_be_relative = text and key in (*_DATA_KEYS, _SCRIPT_KEY) and not text.startswith(BUILTIN)
            if text and (text.startswith("/") or (may_be_relative and not is_remote(text))):
                yield LocalInput(name, text)
    for key, (path, suffix) in (
        config.recipes.technique.named_files()
        | config.recipes.training.named_files()
        | ResolvedEvaluation(config.recipes).named_files()
    ).items():
        if path.startswith("/"):
            yield LocalInput(key, path, suffix)


def _is_here(named: LocalInput) -> bool:
    return exists(named.path) or (named.is_data and bool(matches(named.path)))


def local_inputs(config: Config, *, job_sees: Callable[[str], bool] = lambda _: False) -> list[LocalInput]:
    """Return the inputs that exist here, except those that the job sees at the same path."""
    found = [named for named in _named_paths(config) if not job_sees(named.path) and _is_here(named)]
    images = {split: local_images(config, split) for split in {each.split for each in found if each.is_data}}
    return [replace(each, images=images[each.split]) if each.is_data else each for each in found]


def image_folders(config: Config) -> list[str]:
    """Return a few folders that hold all the pictures that the job's data has on this machine."""
    splits = {each.split for each in _named_paths(config) if each.is_data}
    images = (image for split in splits for each in local_images(config, split).values() for image in each.values())
    folders = sorted({absolute(str(image.parent)) for image in images})
    while len(folders) > _MAX_IMAGE_FOLDERS and (depth := max(folder.count("/") for folder in folders)) > 1:
        folders = sorted({folder.rpartition("/")[0] if folder.count("/") == depth else folder for folder in folders})
    return folders


def _similar_path(path: str) -> Path | None:
    """Return the path with each part that does not exist replaced by the closest name in its folder."""
    similar = Path()
    for part in Path(path).parts:
        if exists(str(similar / part)):
            similar /= part
            continue
        names = [Path(each).name for each in matches(f"{glob.escape(str(similar))}/*")]
        if not (close := get_close_matches(part, names, n=1)):
            return None
        similar /= close[0]
    return similar


def _nearest_file_hint(path: str) -> str:
    """Return a sentence that names the existing path closest to a missing one, with a leading space, or nothing."""
    candidates = [str(similar)] if (similar := _similar_path(path)) else []
    if not path.startswith("/"):  # The name may be right, and the folder wrong.
        name = glob.escape(Path(path).name)
        candidates += [*matches(name), *matches(f"*/{name}"), *matches(f"../{name}")]
    return "".join(f" Did you mean {each}?" for each in get_close_matches(path, candidates, n=1, cutoff=0))


def warn_of_mistyped_inputs(job: NativeJob) -> None:
    """Warn of missing inputs, for a job that starts in this working directory on a node that shares its disks.

    An absolute path may be on the nodes' own disks, so it gets a warning only if a similar one exists here.
    """
    for named in _named_paths(job.config):
        if _is_here(named):
            continue
        hint = _nearest_file_hint(named.path)
        if not named.path.startswith(("/", "~")):
            job.warn(f"{named.key}: {named.path} does not exist in {Path.cwd()}, where the job starts too.{hint}")
        elif hint:
            job.warn(f"{named.key}: {named.path} does not exist on this machine.{hint}")


def warn_of_missing_inputs(job: NativeJob, *, job_sees: Callable[[str], bool], mounts: str) -> None:
    for named in _named_paths(job.config):
        if not job_sees(named.path) and not _is_here(named):
            job.warn(
                f"{named.key}: {named.path} is neither on this machine nor on {mounts}, so the image must have it."
                f"{_nearest_file_hint(named.path)}"
            )
