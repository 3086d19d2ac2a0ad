"""Tokenised examples, as training and planning see them."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Tokens:
    """One sequence. `trained[i]` says that `ids[i]` is a label; the first token never is."""

    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]


@dataclass(frozen=True)
class Example:
    sequences: tuple[Tokens, ...]  # One; for a preference pair, the chosen and the rejected.
    origin: str  # File and line, for messages.
    extra: bytes = field(default=b"", kw_only=True)  # Of a prompt for reinforcement learning, its whole record.


class ExampleSet(Protocol):
    @property
    def lengths(self) -> NDArray[np.int64]:
        """Tokens in each example, over its sequences."""

    @property
    def trained_counts(self) -> NDArray[np.int64]:
        """Labels in each example, over its sequences."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Example: ...


@dataclass(frozen=True)
class DataProfile:
    """What the planner needs to know of the training data. From a sample, the counts are scaled to the whole."""

    examples: int
    tokens: int
    trained_tokens: int
    longest: int  # Tokens in the longest example; from a sample, `max_length`.

    @classmethod
    def of(cls, examples: ExampleSet) -> "DataProfile":
        lengths = examples.lengths
        return cls(len(examples), int(lengths.sum()), int(examples.trained_counts.sum()), int(lengths.max()))
