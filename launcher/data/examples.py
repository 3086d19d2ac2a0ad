"""Tokenized examples, as training and planning see them."""

import random
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from launcher.data.prefixes import tree_size

_SAMPLED_EXAMPLES = 64
_MICRO_BATCH_EXAMPLES = 8
_LENGTH_QUANTILES = 16


@dataclass(frozen=True)
class TokenSequence:
    """One sequence. `loss_mask[i]` says that `ids[i]` is a label; the first token never is."""

    ids: NDArray[np.int32]
    loss_mask: NDArray[np.bool_]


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
        )


def _length_quantiles(lengths: NDArray[np.int64]) -> tuple[int, ...]:
    ordered = np.sort(lengths)
    middles = (np.arange(_LENGTH_QUANTILES) + 0.5) / _LENGTH_QUANTILES * ordered.sum()
    return tuple(ordered[np.searchsorted(ordered.cumsum(), middles)].tolist())


def _shared_fractions(dataset: Dataset) -> tuple[float, float]:
    """Estimate `shared_within` and `shared_between` from a sample, put into random micro-batches as shuffling does."""
    indices = random.Random(0).sample(range(len(dataset)), min(len(dataset), _SAMPLED_EXAMPLES))
    sample = [[sequence.ids for sequence in dataset[index].sequences] for index in indices]
    batches = [sample[start : start + _MICRO_BATCH_EXAMPLES] for start in range(0, len(sample), _MICRO_BATCH_EXAMPLES)]
    tokens = int(dataset.lengths[indices].sum())
    alone = sum(map(tree_size, sample))
    together = sum(tree_size([ids for example in batch for ids in example]) for batch in batches)
    followers = (len(sample) - len(batches)) / len(sample)  # A micro-batch's first example has nothing to share with.
    between = min(alone, (alone - together) / followers) / tokens if followers else 0.0
    return 1 - alone / tokens, between
