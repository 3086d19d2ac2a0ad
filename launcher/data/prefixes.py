"""A prefix tree of token sequences, in which each shared prefix is stored, and so computed, only once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

TokenIds = NDArray[np.int32]
MIN_PREFIX_TOKENS = 8  # Nearly all sequences share a few first tokens, and looking those up costs more than it saves.


def common_prefix(first: TokenIds, second: TokenIds) -> int:
    """Return the length of the common prefix, or 0 if it is too short to be worth sharing."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    common = int(differences[0]) if len(differences) else length
    return common if common >= MIN_PREFIX_TOKENS else 0


def tree_order(sequences: Sequence[TokenIds]) -> tuple[list[int], list[int]]:
    """Return a depth-first order, and each sequence's prefix in common with the one before: its longest so far."""
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    ordered = [sequences[index] for index in order]
    return order, [0, *map(common_prefix, ordered, ordered[1:])][: len(order)]


def tree_size(sequences: Sequence[TokenIds]) -> int:
    """Count the tokens of the sequences' prefix tree."""
    return sum(map(len, sequences)) - sum(tree_order(sequences)[1])


class PrefixTree:
    """A prefix tree, flattened into `ids` as runs. A run is the part of a sequence that no earlier run holds."""

    def __init__(self, sequences: Sequence[TokenIds], *, share: bool = True) -> None:
        order, shared = tree_order(sequences) if share else (list(range(len(sequences))), [0] * len(sequences))
        self.token_indices = [np.arange(0)] * len(sequences)  # For each sequence, where `ids` has its tokens.
        runs = []
        path = np.arange(0)
        size = 0
        for index, start in zip(order, shared, strict=True):
            length = len(sequences[index]) - start
            path = self.token_indices[index] = np.concatenate([path[:start], np.arange(size, size + length)])
            size += length
            if length:
                runs.append((index, start))
        self._runs = runs
        self.ids = self.flatten(sequences)
        self.positions = np.concatenate([np.arange(start, len(sequences[index])) for index, start in runs])
        self.lengths = [len(sequences[index]) - start for index, start in runs]
        self.paths = [self.token_indices[index] for index, _ in runs]  # Each run's ancestors' indices, then its own.

    def flatten(self, values: Sequence[NDArray[Any]]) -> NDArray[Any]:
        """Lay out one value for each token of each sequence as `ids` is. A tree of `keys` gets its token ids so."""
        return np.concatenate([values[index][start:] for index, start in self._runs])
