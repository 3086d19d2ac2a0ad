"""Tokenized examples, as training and planning see them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from launcher.data.prefixes import tree_size

_SAMPLED_EXAMPLES = 64
_MICRO_BATCH_EXAMPLES = 8
_LENGTH_QUANTILES = 16


class ImageSpan(NamedTuple):
    """One picture in a sequence. Its features replace each image token in `ids[start:stop]`. None is a label."""

    digest: str  # `images/store.py` has the picture under it.
    start: int
    stop: int


def prefix_keys(ids: NDArray[np.int32], images: Sequence[ImageSpan]) -> NDArray[np.int32]:
    """Return what to compare in place of `ids` to find a common prefix. All pictures have the same placeholder ids.

    Each picture's tokens are replaced by negative numbers from its digest, so two pictures differ from the first on.
    """
    if not images:
        return ids
    keys = np.array(ids, np.int32)
    for digest, start, stop in images:
        words = np.frombuffer(bytes.fromhex(digest), "<i4") | np.iinfo(np.int32).min
        keys[start:stop] = np.resize(words, len(keys[start:stop]))
    return keys


@dataclass(frozen=True)
class TokenSequence:
    """One sequence. `loss_mask[i]` says that `ids[i]` is a label; the first token never is."""

    ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]
    images: tuple[ImageSpan, ...] = ()  # In order.

    @property
    def keys(self) -> NDArray[np.int32]:
        """The sequence's `prefix_keys`. Without pictures, they are its ids."""
        return prefix_keys(self.ids, self.images)


@dataclass(frozen=True)
class Example:
    """One unit of a batch."""

    sequences: tuple[TokenSequence, ...]  # One; for a preference pair, the chosen and the rejected.
    origin: str  # File and line, for messages.
    extra: bytes = field(default=b"", kw_only=True)  # Of a prompt for reinforcement learning, its whole record.


class Dataset(Protocol):
    """A sequence of examples whose sizes are known without loading them."""

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The number of tokens in each example, summed over its sequences."""

    @property
    def label_counts(self) -> NDArray[np.int64]:
        """The number of labels in each example, summed over its sequences."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Example: ...


# One row for each picture in an example, which counts once however many of its sequences have it at that place.
IMAGE_TABLE = np.dtype([("example", "<i8"), ("digest", "S64"), ("tokens", "<i4")])


def image_table(dataset: Dataset) -> NDArray[np.void]:
    """Return the `IMAGE_TABLE` of a dataset from `prepare`, without loading its examples. Any other has no rows."""
    return getattr(dataset, "image_table", np.empty(0, IMAGE_TABLE))


def image_digests(dataset: Dataset) -> list[str]:
    """Return a dataset's distinct pictures."""
    return [digest.decode() for digest in np.unique(image_table(dataset)["digest"])]


@dataclass(frozen=True)
class ImageProfile:
    """The pictures in a dataset. A pair's sides share theirs, so those count once."""

    count: int
    distinct: int
    tokens: int  # Of all `count` pictures, with the tokens that mark their tiles.
    max_tokens: int  # Of one picture.
    max_per_example: int
    examples: int  # Those with a picture.

    @classmethod
    def of(cls, dataset: Dataset) -> "ImageProfile | None":
        if not len(table := image_table(dataset)):
            return None
        per_example = np.bincount(table["example"])
        return cls(
            count=len(table),
            distinct=len(np.unique(table["digest"])),
            tokens=int(table["tokens"].sum(dtype=np.int64)),
            max_tokens=int(table["tokens"].max()),
            max_per_example=int(per_example.max()),
            examples=int(np.count_nonzero(per_example)),
        )


@dataclass(frozen=True)
class DataProfile:
    """What the planner needs to know of the training data. From a sample, the counts are scaled to the whole."""

    examples: int
    tokens: int
    trained_tokens: int
    longest: int  # Tokens in the longest example; from a sample, `max_length`.
    shared_within: float = 0.0  # The fraction of the tokens that an example itself repeats: the prompt of a pair.
    shared_between: float = 0.0  # The fraction that an example has in common with others in its micro-batch.
    length_quantiles: tuple[int, ...] = ()  # Of the examples' lengths. Each stands for an equal share of the tokens.
    images: ImageProfile | None = None  # None for text-only data.
    val_has_images: bool = False  # The job then loads the vision tower too.

    @classmethod
    def of(cls, dataset: Dataset) -> "DataProfile":
        within, between = _shared_fractions(dataset)
        return cls(
            examples=len(dataset),
            tokens=int(dataset.lengths.sum()),
            trained_tokens=int(dataset.label_counts.sum()),
            longest=int(dataset.lengths.max()),
            shared_within=within,
            shared_between=between,
            length_quantiles=_length_quantiles(dataset.lengths),
            images=ImageProfile.of(dataset),
        )


def _length_quantiles(lengths: NDArray[np.int64]) -> tuple[int, ...]:
    ordered = np.sort(lengths)
    middles = (np.arange(_LENGTH_QUANTILES) + 0.5) / _LENGTH_QUANTILES * ordered.sum()
    return tuple(ordered[np.searchsorted(ordered.cumsum(), middles)].tolist())


def _shared_fractions(dataset: Dataset) -> tuple[float, float]:
    """Estimate `shared_within` and `shared_between` from a sample, put into random micro-batches as shuffling does."""
    indices = random.Random(0).sample(range(len(dataset)), min(len(dataset), _SAMPLED_EXAMPLES))
    sample = [[sequence.keys for sequence in dataset[index].sequences] for index in indices]
    batches = [sample[start : start + _MICRO_BATCH_EXAMPLES] for start in range(0, len(sample), _MICRO_BATCH_EXAMPLES)]
    tokens = int(dataset.lengths[indices].sum())
    alone = sum(map(tree_size, sample))
    together = sum(tree_size([ids for example in batch for ids in example]) for batch in batches)
    followers = (len(sample) - len(batches)) / len(sample)  # A micro-batch's first example has nothing to share with.
    between = min(alone, (alone - together) / followers) / tokens if followers else 0.0
    return 1 - alone / tokens, between
