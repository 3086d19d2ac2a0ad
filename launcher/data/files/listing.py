"""Data files, and the listing of a local file, folder or glob. This module imports nothing heavy."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from launcher.recipe.schema.base import BUILTIN, exists
from launcher.recipe.schema.data import is_pattern, matches
from launcher.support.errors import Refusal, did_you_mean
from launcher.support.resources import COLLECTION

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".txt", ".md")
# Beside other data files, these are usually the same data again: the workbook that a CSV came from, or a cache.
_READ_ONLY_ALONE = (".arrow", ".xlsx")
# Descriptions, and what `Dataset.map` and an open Excel leave beside the data.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|dataset_infos?|dataset_dict)(\.\w+)?|state\.json|cache-.*\.arrow|~\$.*\.xlsx", re.IGNORECASE
)
_METADATA_FILE = re.compile(r"(meta(data)?|info|config|stats|notes?)\.(json|txt)$", re.IGNORECASE)
_SPLIT_WORDS = {"train": "train|training", "val": "validation|valid|val|dev", "test": "test|testing|eval"}


class OutOfReach(Refusal):
    """An input that is not accessible from this machine, but may be from the job's. failure.json stores this name."""


def suffix_of(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def split_key(split: str) -> str:
    """Return the config key of a split. A split is `train`, `val`, or another section's key: `evaluation.data`."""
    return f"recipes.{split}" if "." in split else f"recipes.data.{split}"


def split_named_in(name: str) -> str | None:
    """Return the split that the name of a file or a folder mentions, if any: train, val or test."""
    for split, words in _SPLIT_WORDS.items():
        if re.search(rf"(?<![a-z])({words})(?![a-z])", name.lower()):
            return split
    return None


def splits_wanted(split: str) -> list[str]:
    """Return the splits of a dataset that can serve as one of the job's, the best first."""
    if split.startswith("technique."):  # More data to train on.
        return ["train"]
    return {"train": ["train"], "val": ["val", "test"]}.get(split, ["test", "val"])


@dataclass(frozen=True)
class DataFile:
    """A local or remote data file."""

    name: str  # As the user knows it: a path or a URI.
    size_bytes: int
    fetch: Callable[[], Path]  # Returns its path on this machine, after a download if it needs one.
    etag: str | None = None  # Of a remote file. It changes with the content, and is known without a download.

    @classmethod
    def local(cls, path: Path) -> "DataFile":
        return cls(str(path), path.stat().st_size, partial(Path, path))

    def location(self, line: int) -> str:
        """Describe a line for a message. Line 0 is the file as a whole."""
        unit = "row" if suffix_of(self.name) in (".parquet", ".arrow", ".xlsx") else "line"
        return f"{self.name}, {unit} {line}" if line else self.name


@dataclass
class Listing:
    """The files of a source or a split, in reading order."""

    files: list[DataFile] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)  # The files of a folder or a glob that are not read.
    files_per_source: list[int] = field(default_factory=list)  # In a split's listing, how many each source gave.

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files)


def _saved_field(file: DataFile, key: str) -> list[Any] | None:
    """Return a list from one of the JSON files that `save_to_disk` writes. None if this is some other file."""
    try:
        value = json.loads(file.fetch().read_bytes())[key]
    except OutOfReach:
        raise
    except (OSError, ValueError, LookupError, TypeError):
        return None
    return value if isinstance(value, list) else None


def _choose_saved_split(folder: str, names: list[str], split: str) -> str:
    """Choose the split of a saved DatasetDict to read."""
    if len(names) == 1 and split != "val" and not split_named_in(names[0]):
        return names[0]
    for wanted in splits_wanted(split):
        matching = [name for name in names if split_named_in(name) == wanted]
        if wanted in matching or len(matching) == 1:
            return wanted if wanted in matching else matching[0]
        if matching:
            break
    raise Refusal(
        f"{folder} has the splits {', '.join(names)}. Name the one to read, as in {split_key(split)}={folder}/NAME"
    )


def _left_out_by_save_to_disk(files: dict[str, DataFile], split: str) -> set[str]:
    """Return the names of the Arrow files of a DatasetDict's other splits, and of shards from an earlier save."""
    arrow_files = {name for name in files if name.endswith(".arrow")}
    left_out: set[str] = set()
    for name in sorted(files, key=lambda name: name.count("/")):  # A DatasetDict's file comes before its splits'.
        folder, _, file_name = name.rpartition("/")
        if file_name not in ("dataset_dict.json", "state.json"):
            continue
        inside = {each for each in arrow_files - left_out if each.startswith(f"{folder}/")}
        if file_name == "dataset_dict.json" and (splits := _saved_field(files[name], "splits")):
            chosen = _choose_saved_split(folder, list(map(str, splits)), split)
            if not any(each.startswith(f"{folder}/{chosen}/") for each in inside):
                raise Refusal(f"{folder}/{chosen} has no Arrow file. Copy or save the dataset again.")
            left_out |= {each for each in inside if not each.startswith(f"{folder}/{chosen}/")}
        elif inside and (shards := _saved_field(files[name], "_data_files")):
            current = {f"{folder}/{shard.get('filename')}" for shard in shards if isinstance(shard, dict)}
            if missing := current - inside:
                raise Refusal(f"{min(missing)} is missing, though {name} lists it. Copy or save the dataset again.")
            left_out |= {each for each in inside - current if each.rpartition("/")[0] == folder}
    return left_out


def select_data_files(source: str, split: str, found: Iterable[tuple[str, DataFile]]) -> Listing:
    """Pick the data files of a folder or a glob by their relative names, in an order that is the same everywhere."""
    visible = {
        file.name: file
        for relative_name, file in sorted(found, key=lambda pair: pair[0])
        if not any(part.startswith((".", "_")) for part in relative_name.split("/"))
    }
    names = [name for name in visible if not _NOT_DATA.fullmatch(name.rpartition("/")[2])]
    readable = [name for name in names if suffix_of(name) in SUFFIXES or name.lower().endswith(".gz")]
    chosen = {name for name in readable if suffix_of(name) not in _READ_ONLY_ALONE}
    is_saved_dataset = any(f"{source.rstrip('/')}/{name}" in visible for name in ("dataset_dict.json", "state.json"))
    shards = {name for name in readable if name.endswith(".arrow")} if is_saved_dataset else set()
    only_notes = all(suffix_of(name) == ".md" or _METADATA_FILE.search(name) for name in chosen)
    if not chosen or (shards and only_notes):
        left_out = _left_out_by_save_to_disk(visible, split)
        names = [name for name in names if name not in left_out]
        chosen = (shards or set(readable)) - left_out
    if not chosen:
        raise Refusal(f"{source} holds no data file. Their names end in {', '.join(SUFFIXES)}, with or without .gz.")
    return Listing([visible[name] for name in names if name in chosen], [name for name in names if name not in chosen])


def _builtin_path(source: str) -> Path:
    shipped = {f"{BUILTIN}{path.stem}": path for path in (COLLECTION / "data").glob("*.jsonl")}
    if source not in shipped:
        raise Refusal(f"{source} is not a built-in data set.{did_you_mean(source, shipped)}")
    return shipped[source]


def _files_under(path: Path) -> list[tuple[str, DataFile]]:
    """Return a file, or all the files in a folder, each with its relative name."""
    if path.is_file():
        return [(path.name, DataFile.local(path))]
    return [(each.relative_to(path).as_posix(), DataFile.local(each)) for each in path.rglob("*") if each.is_file()]


def list_local(source: str, split: str) -> Listing:
    path = _builtin_path(source) if source.startswith(BUILTIN) else Path(source).expanduser()
    if exists(str(path)):
        if path.is_dir():
            return select_data_files(source, split, _files_under(path))
        if not path.is_file():
            raise Refusal(f"{source} is a pipe or a device, and data is read more than once. Save it to a file.")
        return Listing([DataFile.local(path)])
    matched = matches(source) if is_pattern(source) else []
    if not matched:
        raise OutOfReach(f"{source} is not on this machine.")
    found = {}  # By path, since `**` matches a folder and its files too.
    for number, match in enumerate(matched):
        for name, file in _files_under(Path(match)):
            found[file.name] = (f"{number:09}/{name}", file)
    return select_data_files(source, split, found.values())
