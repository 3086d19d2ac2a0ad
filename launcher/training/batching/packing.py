"""Pack a step's examples into micro-batches, by length or by their common prefixes, and assign those to ranks."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from launcher.data.examples import Example
from launcher.data.prefixes import tree_order, tree_size
from launcher.planning.job_constants import MAX_SHARING_FACTOR
from launcher.training.batching.micro_batch import PrefixKeys, content_keys

Assignment = list[list[list[int]]]  # Indices of examples, by gradient accumulation step and then by rank.


def _fill_bins(lengths: Sequence[int], bin_count: int) -> list[tuple[int, int, list[int]]]:
    """Put each example, longest first, into the emptiest bin. Returns each bin's tokens, number and examples."""
    bins: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(bin_count)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        tokens, number, members = bins[0]
        members.append(index)
        heapq.heapreplace(bins, (tokens + lengths[index], number, members))
    return bins


def pack_and_assign(lengths: Sequence[int], ranks: int, max_tokens: int) -> Assignment:
    """Pack examples into the fewest gradient accumulation steps that `max_tokens` per micro-batch allows.

    The micro-batches of one accumulation step are as equal as possible, because ranks wait for each other after it.
    """
    steps = math.ceil(sum(min(length, max_tokens) for length in lengths) / (max_tokens * ranks))
    while any(tokens > max_tokens and len(members) > 1 for tokens, _, members in _fill_bins(lengths, steps * ranks)):
        steps += 1
    batches = [members for _, _, members in sorted(_fill_bins(lengths, steps * ranks), reverse=True)]
    assignment = [batches[step * ranks : (step + 1) * ranks] for step in range(steps)]
    for by_rank in assignment[1::2]:  # So that no rank always gets the largest micro-batch.
        by_rank.reverse()
    return assignment


def largest_micro_batch(lengths: np.ndarray, batch_size: int, ranks: int, max_tokens: int) -> list[int]:
    """Return the longest example, and others up to the most tokens that `pack_and_assign` can put with it."""
    longest_first = np.argsort(lengths)[::-1]
    members = [int(longest_first[0])]
    longest = lengths[members[0]]
    free_tokens = min(max_tokens, lengths[longest_first[:batch_size]].sum() // ranks + longest) - longest
    candidates = longest_first[1:]
    while len(members) < batch_size and len(candidates := candidates[lengths[candidates] <= free_tokens]):
        members.append(int(candidates[0]))
        free_tokens -= lengths[candidates[0]]
        candidates = candidates[1:]
    return members


class _PrefixOrder:
    """The examples in the depth-first order of their prefix tree. A span of that order makes a micro-batch.

    A span costs all tokens of its first example, and of each other example the tokens that it does not share.
    """

    def __init__(self, examples: Sequence[Example], keys: PrefixKeys) -> None:
        self.order, shared = tree_order([keys(example.sequences[0])[:-1] for example in examples])
        inputs = [[keys(sequence)[:-1] for sequence in examples[index].sequences] for index in self.order]
        self.tokens = np.array([tree_size(sequences) for sequences in inputs])  # Of each example alone.
        # Attention holds the keys and values of each sequence's full path, so no example is free.
        min_cost = np.array([math.ceil(sum(map(len, sequences)) / MAX_SHARING_FACTOR) for sequences in inputs])
        self.saved = np.clip(shared, 0, self.tokens - min_cost)  # By following the example before it.
        self._cumulative = np.concatenate([[0], np.cumsum(self.tokens - self.saved)])
        pictures = [examples[index].sequences[0].images for index in self.order]
        self._shares_picture = [bool(own) and count > own[0].start for own, count in zip(pictures, shared, strict=True)]

    def spans_by_picture(self, limit: int) -> list[tuple[int, int]]:
        """Split so that a span has the examples that share a picture, as far as the limit allows."""
        starts = [0]
        for index in range(1, len(self.order)):
            if not self._shares_picture[index] or self.cost(starts[-1], index + 1) > limit:
                starts.append(index)
        return list(pairwise([*starts, len(self.order)]))

    def cost(self, start: int, stop: int) -> int:
        return int(self.saved[start] + self._cumulative[stop] - self._cumulative[start])

    def _max_ends(self, limit: int) -> list[int]:
        """Return where the longest span that starts at each example ends. A single example may exceed the limit."""
        ends = np.searchsorted(self._cumulative, limit + self._cumulative[:-1] - self.saved, side="right") - 1
        return np.maximum(ends, np.arange(len(ends)) + 1).tolist()

    def count_spans(self, limit: int) -> int:
        max_ends = self._max_ends(limit)
        start = count = 0
        while start < len(max_ends):
            start = max_ends[start]
            count += 1
        return count

    def split(self, limit: int) -> list[tuple[int, int]]:
        """Split into the fewest spans within the limit, at the points where the fewest tokens are computed twice."""
        max_ends = self._max_ends(limit)
        span_penalty = int(self.tokens.sum()) + 1  # One more span outweighs all repeated tokens.
        cost_from = np.zeros(len(max_ends) + 1, np.int64)  # The best cost of the examples from each one on.
        ends = [0] * len(max_ends)
        for start in reversed(range(len(max_ends))):
            ends[start] = max_ends[start] - int(cost_from[max_ends[start] : start : -1].argmin())
            cost_from[start] = span_penalty + self.saved[start] + cost_from[ends[start]]
        spans = [(0, ends[0])]
        while (start := spans[-1][1]) < len(ends):
            spans.append((start, ends[start]))
        return spans


def _pack_by_prefix(examples: _PrefixOrder, ranks: int, limit: int) -> tuple[int, Assignment]:
    spans = sorted(examples.split(limit), key=lambda span: -examples.cost(*span))
    batches = [examples.order[start:stop] for start, stop in spans] + [[]] * (-len(spans) % ranks)
    assignment = [batches[start : start + ranks] for start in range(0, len(batches), ranks)]
    return sum(examples.cost(*span) for span in spans[::ranks]), assignment


def _pack_by_length(
    examples: _PrefixOrder, spans: Sequence[tuple[int, int]], ranks: int, max_tokens: int
) -> tuple[int, Assignment]:
    """Pack whole spans by length, which balances the ranks better and still shares the prefix that all of them have."""
    common = int(examples.saved[1:].min()) if len(examples.order) > 1 else 0
    unshared = np.maximum(np.array([examples.cost(*span) for span in spans]) - common, 1)
    packed = pack_and_assign(unshared.tolist(), ranks, max(1, max_tokens - common))
    cost = sum(common + max(int(unshared[batch].sum()) for batch in by_rank) for by_rank in packed)
    members = [examples.order[start:stop] for start, stop in spans]
    return cost, [[[each for span in batch for each in members[span]] for batch in by_rank] for by_rank in packed]


def pack_with_shared_prefixes(
    examples: Sequence[Example], ranks: int, max_tokens: int, keys: PrefixKeys = content_keys
) -> Assignment:
    """Pack as `pack_and_assign` does, but count a shared prefix once. The cheapest of a few packings is returned.

    An accumulation step costs as much as its largest micro-batch, because the other ranks wait for that one.
    """
    if not examples:
        return []
    ordered = _PrefixOrder(examples, keys)
    micro_batches = math.ceil(ordered.count_spans(max_tokens) / ranks) * ranks
    # The lowest limit that needs no more accumulation steps spreads the work over all ranks.
    even_limit = 1 + bisect_left(range(1, max_tokens), True, key=lambda n: ordered.count_spans(n) <= micro_batches)
    by_prefix = [_pack_by_prefix(ordered, ranks, limit) for limit in (even_limit, max_tokens)]
    packings = [_pack_by_length(ordered, list(pairwise(range(len(examples) + 1))), ranks, max_tokens), *by_prefix]
    if len(by_picture := ordered.spans_by_picture(max_tokens)) < len(examples):
        packings.insert(0, _pack_by_length(ordered, by_picture, ranks, max_tokens))
    _, assignment = min(packings, key=lambda packing: packing[0])
    return assignment
