"""Checks generation's fast path on the GPU where it runs: the attention kernel, and the CUDA graphs."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from launcher.training.generation.cached_model import AttentionFactory
from launcher.training.generation.continuous_batch import ContinuousBatch
from launcher.training.generation.decoding import Decoder
from launcher.training.generation.kv_cache import KeyRanges, LayerCache
from launcher.training.generation.range_attention import VarlenRangeAttention, range_attention

logger = logging.getLogger(__name__)
_PROMPTS = [tuple(range(10, 50))] * 2 + [tuple(range(50, 59)), tuple(range(60, 77))]
_STEPS = 5  # One warms up, one is captured, and the others show whether a replay reads its new inputs.
_TOLERANCE = 0.03  # Relative. Rounding to bfloat16 makes about 0.003, and a wrong key or a stale input over 0.1.


def _relative_error(values: torch.Tensor, expected: torch.Tensor) -> float:
    return float((values.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-20))


def plain_attention(
    ranges: Sequence[KeyRanges], query: torch.Tensor, cache: LayerCache, sinks: torch.Tensor | None, scale: float
) -> torch.Tensor:
    """Return what a `RangeAttention` should, from all scores in float32."""
    indices = torch.arange(len(cache.keys), device=query.device)
    offsets = torch.stack([indices - each.first_indices[:, None] for each in ranges])
    visible = ((offsets >= 0) & (offsets < torch.stack([each.lengths[:, None] for each in ranges]))).any(dim=0)
    groups = query.shape[1] // cache.keys.shape[1]
    keys, values = (each.float().repeat_interleave(groups, dim=1) for each in (cache.keys, cache.values))
    with torch.autocast(query.device.type, enabled=False):
        scores = torch.einsum("rhd,thd->rht", query.float() * scale, keys).masked_fill(~visible[:, None], -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None].expand(len(query), -1, 1)], dim=-1)
        return torch.einsum("rht,thd->rhd", scores.softmax(dim=-1)[..., : len(values)], values)


class _ComparedAttention(VarlenRangeAttention):
    """Appends to `problems` if the kernel fails or differs. The forward pass goes on, as other ranks may need it."""

    def __init__(self, problems: list[str], ranges: Sequence[KeyRanges]) -> None:
        super().__init__(ranges)
        self._problems = problems
        self._ranges = ranges

    def __call__(
        self, query: torch.Tensor, cache: LayerCache, sinks: torch.Tensor | None, scale: float
    ) -> torch.Tensor:
        expected = plain_attention(self._ranges, query, cache, sinks, scale)
        try:
            output = super().__call__(query, cache, sinks, scale)
        except (RuntimeError, TypeError) as error:
            self._problems.append(str(error).strip().partition("\n")[0])
            return expected.to(query.dtype)
        if not (difference := _relative_error(output, expected)) <= _TOLERANCE:
            self._problems.append(f"its attention is off by {difference:.2g}")
        return output


def _new_batch(decoder: Decoder, new_attention: AttentionFactory, *, cuda_graphs: bool) -> ContinuousBatch:
    batch = ContinuousBatch(
        decoder.network,
        decoder.device,
        _PROMPTS,
        max_new_tokens=_STEPS,
        batch_size=len(_PROMPTS),
        before_forward=decoder.before_forward,
        recurrent_layers=decoder.recurrent_layers,
        cuda_graphs=cuda_graphs,
        new_attention=new_attention,
        images=decoder.prompt_images(),
    )
    batch.refill()
    return batch


def _step(batch: ContinuousBatch, number: int) -> torch.Tensor:
    return batch.step([80 + number * len(_PROMPTS) + row for row in range(len(_PROMPTS))]).clone()


@contextmanager
def _syncs_raise() -> Iterator[None]:
    """Make torch raise an error before the host waits for the GPU, so that a capture which would fail ends cleanly."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous)


def _graphs_agree(decoder: Decoder, expected: torch.Tensor) -> bool:
    batch = _new_batch(decoder, range_attention, cuda_graphs=True)
    if not batch.graphs:  # This model's step cannot be captured.
        return False
    logits = [_step(batch, 0)]
    try:
        with _syncs_raise():
            logits += [_step(batch, number) for number in range(1, _STEPS)]
    except RuntimeError:
        if not batch.graphs.has_failed:  # Otherwise the eager step has met the same sync.
            raise
    if batch.graphs.has_failed:
        return False
    error = _relative_error(torch.stack(logits), expected)
    if not error <= _TOLERANCE:
        logger.warning("Generation goes on without CUDA graphs, which is slower. They are off by %.2g here.", error)
    return error <= _TOLERANCE


def _without_faults(decoder: Decoder) -> Decoder:
    problems: list[str] = []
    batch = _new_batch(decoder, partial(_ComparedAttention, problems), cuda_graphs=False)
    logits = torch.stack([_step(batch, number) for number in range(_STEPS)])
    if problems:
        logger.warning("Generation uses transformers' KV cache, which is slower, as ours fails here: %s", problems[0])
        return replace(decoder, own_cache=False, cuda_graphs=False)
    return replace(decoder, cuda_graphs=decoder.cuda_graphs and _graphs_agree(decoder, logits))


def checked(decoder: Decoder) -> Decoder:
    """Decode a few tokens, and return the decoder without what differs from the plain computation or does not run."""
    return _without_faults(decoder) if decoder.own_cache and decoder.device.type == "cuda" else decoder
