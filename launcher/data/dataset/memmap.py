"""A tokenized dataset on disk. It is written as a stream, and read through memory maps."""

import hashlib
import struct
from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from launcher.data.examples import IMAGE_TABLE, Example, ImageSpan, TokenSequence
from launcher.data.files.listing import DataFile
from launcher.data.formats.stats import Origin
from launcher.data.tokenization.images import MaskedIds

# The index has one row per example. The examples of one conversation share a `group`. The digests find duplicates.
_COLUMNS = {
    **{"start": "q", "length": "i", "first_length": "i", "labels": "i", "file": "i", "line": "q", "group": "q"},
    **{"digest": "Q", "prompt_digest": "Q", "extra_start": "q", "extra_length": "i"},
}
_ROW = struct.Struct("<" + "".join(_COLUMNS.values()))
_ARRAYS = {
    "ids": np.dtype(np.int32),
    "loss_mask": np.dtype(np.bool_),
    "index": np.dtype([(name, f"<{code}") for name, code in _COLUMNS.items()]),
    "documents": np.dtype("<u8"),  # A digest of each raw text, since packing hides their duplicates.
    "extras": np.dtype(np.uint8),
    # One row for each picture in a sequence, in the order of the examples. A pair's rejected side is sequence 1.
    "images": np.dtype([("example", "<i8"), ("sequence", "i1"), ("digest", "S64"), ("start", "<i4"), ("stop", "<i4")]),
}


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


class DatasetWriter:
    """Writes the files of a MemmapDataset. `open_files` closes them."""

    def __init__(self, folder: Path, open_files: ExitStack) -> None:
        self._files = {name: open_files.enter_context((folder / f"{name}.bin").open("wb")) for name in _ARRAYS}
        self._tokens = self._examples = self._groups = self._extra_bytes = 0

    def add(self, origin: Origin, examples: Sequence[Sequence[MaskedIds]], extra: bytes = b"") -> None:
        """Add one group of examples. Each has one or two sequences."""
        for sequences in examples:
            ids = b"".join(each.ids.tobytes() for each in sequences)
            loss_mask = b"".join(each.loss_mask for each in sequences)
            first_ids, first_mask, _ = sequences[0]
            pictures = self._add_images(sequences)
            digest = _digest(ids + loss_mask + pictures)
            prompt_length = first_mask.rfind(0) + 1
            prompt_digest = _digest(first_ids[:prompt_length].tobytes() + pictures) if prompt_length > 1 else digest
            row = (self._tokens, len(loss_mask), len(first_mask), loss_mask.count(1), *origin, self._groups)
            self._files["index"].write(_ROW.pack(*row, digest, prompt_digest, self._extra_bytes, len(extra)))
            self._files["ids"].write(ids)
            self._files["loss_mask"].write(loss_mask)
            self._tokens += len(loss_mask)
            self._examples += 1
        self._groups += bool(examples)
        self._extra_bytes += self._files["extras"].write(extra)

    def _add_images(self, sequences: Sequence[MaskedIds]) -> bytes:
        """Write an example's pictures. Returns its first sequence's digests, since ids do not tell pictures apart."""
        if rows := [(self._examples, number, *span) for number, each in enumerate(sequences) for span in each.images]:
            self._files["images"].write(np.array(rows, _ARRAYS["images"]).tobytes())
        return "".join(span.digest for span in sequences[0].images).encode()

    def add_document(self, ids: "array[int]") -> None:
        self._files["documents"].write(_digest(ids.tobytes()).to_bytes(8, "little"))


def _map_array(path: Path, dtype: Any) -> NDArray[Any]:
    return np.memmap(path, dtype, mode="r") if path.stat().st_size else np.empty(0, dtype)


@dataclass(frozen=True, eq=False)
class StoredDataset(ABC):
    """A `Dataset` with an index to select from: all of its examples, or some `rows`, which may repeat."""

    rows: NDArray[np.intp] | None = field(default=None, kw_only=True)

    @abstractmethod
    def _whole_column(self, name: str) -> NDArray[Any]: ...

    @abstractmethod
    def _example(self, number: int) -> Example: ...

    @abstractmethod
    def _whole_image_table(self) -> NDArray[Any]: ...

    @cached_property
    def image_table(self) -> NDArray[Any]:
        """The pictures of these examples, as an `IMAGE_TABLE`."""
        whole = self._whole_image_table()
        if self.rows is None or not len(whole):
            return whole
        starts, stops = (np.searchsorted(whole["example"], self.rows, side) for side in ("left", "right"))
        counts = stops - starts
        table = whole[np.repeat(stops - counts.cumsum(), counts) + np.arange(counts.sum())]
        table["example"] = np.repeat(np.arange(len(counts)), counts)
        return table

    def column(self, name: str) -> NDArray[Any]:
        whole = self._whole_column(name)
        return np.asarray(whole if self.rows is None else whole[self.rows])

    def select(self, indices: NDArray[np.intp]) -> Self:
        return replace(self, rows=indices if self.rows is None else self.rows[indices])

    def where(self, is_wanted: NDArray[np.bool_]) -> Self:
        return self.select(np.flatnonzero(is_wanted))

    @cached_property
    def lengths(self) -> NDArray[np.int64]:
        return self.column("length").astype(np.int64)

    @cached_property
    def label_counts(self) -> NDArray[np.int64]:
        return self.column("labels").astype(np.int64)

    def __len__(self) -> int:
        return len(self.lengths if self.rows is None else self.rows)

    def __getitem__(self, index: int) -> Example:
        return self._example(range(len(self))[index] if self.rows is None else int(self.rows[index]))


@dataclass(frozen=True, eq=False)
class MemmapDataset(StoredDataset):
    """The examples in one folder."""

    files: Sequence[DataFile]
    ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    index: NDArray[Any]
    documents: NDArray[np.uint64]
    extras: NDArray[np.uint8]
    images: NDArray[Any]

    @classmethod
    def open(cls, folder: Path, files: Sequence[DataFile]) -> "MemmapDataset":
        return cls(files, **{name: _map_array(folder / f"{name}.bin", dtype) for name, dtype in _ARRAYS.items()})

    def _whole_column(self, name: str) -> NDArray[Any]:
        return self.index[name]

    def _whole_image_table(self) -> NDArray[Any]:
        rows = np.array(self.images)
        rows["sequence"] = 0  # Both sides of a pair then have the same row.
        rows = np.unique(rows)
        table = np.empty(len(rows), IMAGE_TABLE)
        table["example"] = rows["example"]
        table["digest"] = rows["digest"]
        table["tokens"] = rows["stop"] - rows["start"]
        return table

    @cached_property
    def _example_of_image(self) -> NDArray[np.int64]:
        return np.ascontiguousarray(self.images["example"])

    def _image_spans(self, number: int, sequence: int) -> tuple[ImageSpan, ...]:
        if not len(self.images):
            return ()
        first, after = np.searchsorted(self._example_of_image, [number, number + 1])
        rows = self.images[first:after].tolist()
        return tuple(ImageSpan(digest.decode(), *span) for _, side, digest, *span in rows if side == sequence)

    def _example(self, number: int) -> Example:
        row = dict(zip(_COLUMNS, self.index[number].item(), strict=True))
        middle = row["start"] + row["first_length"]
        sequences = tuple(
            # These are copies, since torch warns of arrays that cannot be written to.
            TokenSequence(
                np.array(self.ids[start:end]), np.array(self.loss_mask[start:end]), self._image_spans(number, side)
            )
            for side, (start, end) in enumerate(((row["start"], middle), (middle, row["start"] + row["length"])))
            if start < end
        )
        extra = self.extras[row["extra_start"] : row["extra_start"] + row["extra_length"]].tobytes()
        return Example(sequences, self.files[row["file"]].location(row["line"]), extra=extra)


@dataclass(frozen=True, eq=False)
class ConcatDataset(StoredDataset):
    """The examples of several sources in a row. Its column `source` says which each is from."""

    sources: Sequence[MemmapDataset]

    @property
    def documents(self) -> NDArray[np.uint64]:
        return np.concatenate([source.documents for source in self.sources])

    def _whole_column(self, name: str) -> NDArray[Any]:
        if name == "source":
            return np.repeat(np.arange(len(self.sources)), [len(source) for source in self.sources])
        columns = []
        offset = 0  # Files and groups are numbered through all the sources.
        for source in self.sources:
            columns.append(source.column(name) + offset)
            if name == "file":
                offset += len(source.files)
            elif name == "group":
                offset = int(columns[-1][-1]) + 1
        return np.concatenate(columns)

    def _whole_image_table(self) -> NDArray[Any]:
        tables = [source.image_table.copy() for source in self.sources]
        for table, offset in zip(tables, accumulate(map(len, self.sources), initial=0), strict=False):
            table["example"] += offset
        return np.concatenate(tables)

    def _example(self, number: int) -> Example:
        for source in self.sources:
            if number < len(source):
                break
            number -= len(source)
        return source[number]
