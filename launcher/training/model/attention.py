"""Attention that stays within each of several packed examples, registered through transformers' interfaces."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

PACKED_ATTENTION = "hyperlaunch_packed"
_SMALLEST_QUERY_BLOCK = 512
_FLASH_HEAD_ALIGNMENT = 8
_LARGEST_FLASH_HEAD = 256
_lengths: ContextVar[Sequence[int]] = ContextVar("lengths")


@contextmanager
def packed(lengths: Sequence[int]) -> Iterator[None]:
    """Forward passes in this block see their tokens as sequences of these lengths."""
    token = _lengths.set(lengths)
    try:
        yield
    finally:
        _lengths.reset(token)


class _Packing:
    """Travels to each layer in place of the mask, so a layer that is recomputed later still has it."""

    def __init__(self, local_size: int | None = None, **_: Any) -> None:
        self.lengths, self.window = list(_lengths.get()), local_size

    def __getitem__(self, _: object) -> "_Packing":
        return self  # Gemma 4 slices its mask, and keeps all of it when it is asked for every position's logits.


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, sink: bool, **options: Any
) -> torch.Tensor:
    """Causal attention where `mask` is None. Tensors are (1, heads, tokens, head size)."""
    if sink:
        key, value = pad(key, (0, 0, 1, 0)), pad(value, (0, 0, 1, 0))
        key[:, :, 0, -1] = 1
        if mask is None:
            query = pad(query, (0, 0, 1, 0))  # A spare first row keeps the causal mask square.
        else:
            mask = pad(mask, (1, 0), value=True)
    groups = query.shape[1] // key.shape[1]
    # On CUDA only the flash kernel takes grouped heads; without it, torch would build the whole score matrix.
    flash = mask is None and query.dtype != torch.float32 and query.shape[-1] <= _LARGEST_FLASH_HEAD
    if query.is_cuda and not flash:
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    output = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True, **options)
    return output[:, :, 1:] if sink and mask is None else output


def _within_window(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int | None, sink: bool, **options: Any
) -> Iterator[torch.Tensor]:
    """One sequence's output, in pieces. Queries go in blocks, so that the cost follows the window."""
    length = query.shape[2]
    if window is None or length <= window:
        yield _attend(query, key, value, None, sink, **options)
        return
    positions = torch.arange(length, device=query.device)
    size = max(window, _SMALLEST_QUERY_BLOCK)
    for start in range(0, length, size):
        queries, keys = slice(start, start + size), slice(max(0, start - window + 1), start + size)
        distance = positions[queries, None] - positions[None, keys]
        mask = (distance >= 0) & (distance < window)
        yield _attend(query[:, :, queries], key[:, :, keys], value[:, :, keys], mask, sink, **options)


def _packed_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    packing: _Packing,
    dropout: float = 0.0,
    scaling: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    head_size, value_size = query.shape[-1], value.shape[-1]
    scale = head_size**-0.5 if scaling is None else scaling
    query, key = query.to(value.dtype), key.to(value.dtype)  # Under autocast, rotary embeddings leave them in float32.
    if s_aux is not None:
        # A sink is one more key, with a zero value and a learnt score for each head. The score rides in an added
        # dimension of the query, which only that key reads, so that the fused kernels still apply.
        query, key, value = (pad(tensor, (0, _FLASH_HEAD_ALIGNMENT)) for tensor in (query, key, value))
        query[..., -1] = s_aux.view(1, -1, 1) / scale
    sequences = zip(*(tensor.split(packing.lengths, dim=2) for tensor in (query, key, value)), strict=True)
    pieces = [
        piece.transpose(1, 2)
        for q, k, v in sequences
        for piece in _within_window(q, k, v, packing.window, s_aux is not None, scale=scale, dropout_p=dropout)
    ]
    output = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim=1)
    return (output if s_aux is None else output[..., :value_size]), None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
AttentionMaskInterface.register(PACKED_ATTENTION, _Packing)
