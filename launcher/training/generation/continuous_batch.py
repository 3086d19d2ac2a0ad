"""Continuous batching: when a sequence ends, the next one takes its slot in the cache.

What runs together depends only on the requests and their tokens, never on timing.
"""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from launcher.data.prefixes import common_prefix, tree_order
from launcher.planning.job_constants import PREFILL_TOKENS, max_recurrent_prefill
from launcher.training.batching.micro_batch import on_device
from launcher.training.generation.cached_model import AttentionFactory, CachedModel
from launcher.training.generation.cuda_graphs import GraphedFunction
from launcher.training.generation.kv_cache import CacheSize
from launcher.training.generation.prompt_images import PromptImages
from launcher.training.generation.range_attention import range_attention
from launcher.training.model.recurrent.layers import RecurrentLayers

_MIN_PREFIX_SAVING = 256  # Tokens that a common prefix must save to pay for a third range in each layer's attention.
_MIN_PREFILL_SHARE = 4  # A prefill holds up all rows, so it waits until one in this many prompt slots is free.
_GRAPH_SIZE_RATIO = 4  # Each size takes two eager steps' time to warm up and capture.
_MIN_GRAPH_SIZE = 16


@dataclass
class _Row:
    """A sequence in the batch, with the fields of `Rows` after its token."""

    slot: int
    prompt_slot: int
    prompt_length: int
    generated: int = 0


class _Prefilled(NamedTuple):
    """A sequence that waits only for a slot."""

    prompt: int  # Its prompt's index in the last prefill.
    prompt_slot: int
    prompt_length: int


def _graph_size(rows: int, slots: int) -> int:
    while slots // _GRAPH_SIZE_RATIO >= max(rows, _MIN_GRAPH_SIZE):
        slots //= _GRAPH_SIZE_RATIO
    return slots


class ContinuousBatch:
    """A `Batch` with our own cache. The sequences of one prompt must be next to each other.

    With `images`, the prompts are the keys that it gave them.
    """

    def __init__(
        self,
        network: Any,
        device: torch.device,
        prompts: Sequence[tuple[int, ...]],
        *,
        max_new_tokens: int,
        batch_size: int,
        before_forward: Callable[[], None],
        recurrent_layers: RecurrentLayers | None = None,
        cuda_graphs: bool = False,
        new_attention: AttentionFactory = range_attention,
        images: PromptImages | None = None,
    ) -> None:
        self._device = device
        self._before_forward = before_forward
        self._waiting = deque((np.array(ids, np.int32), count) for ids, count in Counter(prompts).items())
        distinct = [ids for ids, _ in self._waiting]
        common = min(tree_order(distinct)[1][1:], default=0)
        self._size = CacheSize(
            slots=min(batch_size, len(prompts)),
            max_new_tokens=max_new_tokens,
            prompt_slots=min(batch_size, len(distinct)),
            max_prompt_length=max(map(len, distinct)),
            prefix_length=common if common * (len(distinct) - 1) >= _MIN_PREFIX_SAVING else 0,
        )
        self._max_prefilled = max_recurrent_prefill(self._size.slots) if recurrent_layers else self._size.prompt_slots
        self._model = CachedModel(network, device, self._size, recurrent_layers, new_attention, images)
        self.graphs = GraphedFunction(self._model.step, device) if cuda_graphs and self._model.can_capture else None
        self._prefilled: deque[_Prefilled] = deque()
        self._prompt_logits = torch.empty(0)
        self._rows: list[_Row] = []

    def _free_slots(self) -> list[int]:
        return sorted(set(range(self._size.slots)) - {row.slot for row in self._rows})

    def _prefill(self) -> bool:
        """Prefill the next prompts, as many as there is room for. Return False if that is none, or too few to pay."""
        free = sorted(set(range(self._size.prompt_slots)) - {row.prompt_slot for row in self._rows})
        wanted = min(len(self._waiting), self._size.prompt_slots // _MIN_PREFILL_SHARE)
        if not (free and self._waiting) or len(free) < wanted:
            return False
        prompts: list[np.ndarray] = []
        tokens = 0
        for slot in free[: min(len(self._waiting), self._max_prefilled)]:
            ids, count = self._waiting[0]
            tokens += len(ids) - (common_prefix(prompts[-1], ids) if prompts else 0)
            if prompts and tokens > PREFILL_TOKENS:
                break
            self._waiting.popleft()
            self._prefilled += [_Prefilled(len(prompts), slot, len(ids))] * count
            prompts.append(ids)
        self._before_forward()
        self._prompt_logits = self._model.prefill(prompts, free[: len(prompts)])
        return True

    def refill(self) -> list[torch.Tensor]:
        logits = []
        while len(self._rows) < self._size.slots and (self._prefilled or self._prefill()):
            prompts = []
            for slot in self._free_slots()[: len(self._prefilled)]:
                sequence = self._prefilled.popleft()
                self._model.start(slot, sequence.prompt)
                self._rows.append(_Row(slot, sequence.prompt_slot, sequence.prompt_length))
                prompts.append(sequence.prompt)
            logits.append(self._prompt_logits[on_device(prompts, self._device)])
        return logits

    def keep(self, rows: list[int]) -> None:
        self._rows = [self._rows[row] for row in rows]

    def step(self, tokens: Sequence[int]) -> torch.Tensor:
        self._before_forward()
        inputs = [
            (token, row.slot, row.prompt_slot, row.prompt_length, row.generated)
            for token, row in zip(tokens, self._rows, strict=True)
        ]
        for row in self._rows:
            row.generated += 1
        if self.graphs:  # The padding writes to free slots, which the next sequence there overwrites.
            padding = self._free_slots()[: _graph_size(len(inputs), self._size.slots) - len(inputs)]
            inputs += [(0, slot, 0, self._size.prefix_length, 0) for slot in padding]
        step = self.graphs or self._model.step
        return step(on_device(np.array(inputs).T.copy(), self._device))[: len(tokens)]
