"""Attention for packed sequences and shared prefixes, registered as an attention implementation of transformers.

The tokens lie end to end in segments. A segment's queries attend to the keys on its path: those of its prefix, which
earlier segments hold, and its own. Without shared prefixes, each segment is one sequence.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from launcher.planning.job_constants import FLASH_HEAD_ALIGNMENT, MAX_FLASH_HEAD_SIZE, MIN_QUERY_BLOCK
from launcher.training.batching.micro_batch import on_device
from launcher.training.model.flash_attention import VarlenAttention, VarlenKernel, supports_varlen_flash
from launcher.training.model.llama4 import has_temperature, scale_queries
from launcher.training.model.prefix_attention import Block, PrefixAttention, attention_blocks, within_window

PACKED_ATTENTION = "hyperlaunch_packed"
# It takes the layer, then query, key and value as (batch, heads, tokens, head size), then keyword options.
AttentionFunction = Callable[..., torch.Tensor]
# transformers calls the registered mask function with no argument of ours, so `use_attention` passes them here.
_active_attention: ContextVar[tuple[AttentionFunction, torch.Tensor | None]] = ContextVar("attention")


@runtime_checkable
class _KnowsPositions(Protocol):
    """What Llama 4 needs of an `AttentionFunction`."""

    def positions(self, device: torch.device) -> torch.Tensor: ...

    def in_chunks(self, size: int) -> AttentionFunction: ...


@contextmanager
def use_attention(attend: AttentionFunction, output_indices: torch.Tensor | None = None) -> Iterator[None]:
    """Run the forward passes in this block with `attend`. With `output_indices`, other tokens' outputs are invalid."""
    token = _active_attention.set((attend, output_indices))
    try:
        yield
    finally:
        _active_attention.reset(token)


class _PackingInfo:
    """What each layer gets in place of the attention mask. So a layer that is recomputed later still has it."""

    def __init__(self, local_size: int | None = None, config: Any = None, **_: Any) -> None:
        self.attend, self.output_indices = _active_attention.get()
        self.window = local_size
        if local_size and local_size == getattr(config, "attention_chunk_size", None):  # Llama 4's.
            assert isinstance(self.attend, _KnowsPositions)
            self.attend = self.attend.in_chunks(local_size)
            self.window = None

    def __getitem__(self, _: object) -> "_PackingInfo":
        return self  # Gemma 4 slices its mask, and keeps all of it when it is asked for every position's logits.


def repeated_unless_flash(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the keys and values to give torch's attention: repeated for each query head, where its kernel needs that.

    On CUDA only the flash kernel supports grouped queries. Without it, torch would build the full score matrix.
    """
    flash = mask is None and query.dtype != torch.float32 and query.shape[-1] <= MAX_FLASH_HEAD_SIZE
    if flash or not query.is_cuda:
        return key, value
    groups = query.shape[1] // key.shape[1]
    return key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)


def _sdpa(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, sink: bool, **options: Any
) -> torch.Tensor:
    """Run torch's attention on (1, heads, tokens, head size) tensors. It is causal if `mask` is None."""
    if sink:
        key, value = pad(key, (0, 0, 1, 0)), pad(value, (0, 0, 1, 0))
        key[:, :, 0, -1] = 1
        if mask is None:
            query = pad(query, (0, 0, 1, 0))  # A dummy first row keeps the causal mask square.
        else:
            mask = pad(mask, (1, 0), value=True)
    key, value = repeated_unless_flash(query, key, value, mask)
    output = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=True, **options)
    return output[:, :, 1:] if sink and mask is None else output


def _attend_sequence(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *, window: int | None, sink: bool, **options: Any
) -> Iterator[torch.Tensor]:
    """Yield one sequence's output. Under a window's mask, queries go in blocks, so the cost follows the window."""
    length = query.shape[2]
    if window is None or window >= length:
        yield _sdpa(query, key, value, None, sink, **options)
        return
    positions = torch.arange(length, device=query.device)
    block_size = max(window, MIN_QUERY_BLOCK)
    for start in range(0, length, block_size):
        queries = slice(start, start + block_size)
        keys = slice(max(0, start - window + 1), start + block_size)
        distance = positions[queries, None] - positions[None, keys]
        mask = (distance >= 0) & (distance < window)
        yield _sdpa(query[:, :, queries], key[:, :, keys], value[:, :, keys], mask, sink, **options)


class PackedAttention:
    """The `AttentionFunction` of one micro-batch, from the length and the path of each segment, as in `PrefixTree`.

    With `varlen`, all segments go through one call of the flash kernel, if it supports them.
    """

    def __init__(self, lengths: Sequence[int], paths: Sequence[np.ndarray] | None, *, varlen: bool = True) -> None:
        self._lengths = list(lengths)
        self._varlen = varlen
        self._paths = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1]) if paths is None else paths
        self._path_lengths = [len(path) for path in self._paths]
        self._repeated_tokens = sum(self._path_lengths) - sum(lengths)
        self._cu_seqlens_q = [0, *accumulate(lengths)]
        self._cu_seqlens_k = [0, *accumulate(self._path_lengths)]
        self._device_cache: dict[str, torch.Tensor] = {}
        self._blocks_by_window: dict[int | None, list[Block]] = {}

    def _cached(self, name: str, values: Sequence[int] | np.ndarray, device: torch.device) -> torch.Tensor:
        """Copy indices to the device, once for all layers."""
        if name not in self._device_cache:
            self._device_cache[name] = on_device(values, device).int()
        return self._device_cache[name]

    def _key_indices(self, device: torch.device) -> torch.Tensor | None:
        """Return all paths end to end, or None if no segment has a prefix."""
        return self._cached("paths", self._joined_paths, device) if self._repeated_tokens else None

    @cached_property
    def _joined_paths(self) -> np.ndarray:
        return np.concatenate(self._paths)

    def _blocks(self, window: int | None) -> list[Block]:
        if window not in self._blocks_by_window:
            blocks = attention_blocks(self._lengths, self._paths)
            self._blocks_by_window[window] = list(within_window(blocks, self._positions, window)) if window else blocks
        return self._blocks_by_window[window]

    @cached_property
    def _positions(self) -> np.ndarray:
        ranges = [np.arange(end - length, end) for length, end in zip(self._lengths, self._path_lengths, strict=True)]
        return np.concatenate(ranges)

    def positions(self, device: torch.device) -> torch.Tensor:
        """Return each token's position in its sequence."""
        return self._cached("positions", self._positions, device)

    def in_chunks(self, size: int) -> "PackedAttention":
        """Return the attention in which each `size` positions of a sequence see only themselves."""
        lengths, paths = [], []
        for length, path in zip(self._lengths, self._paths, strict=True):
            prefix = len(path) - length
            for start in range(prefix // size * size, len(path), size):
                paths.append(path[start : start + size])
                lengths.append(len(paths[-1]) - max(0, prefix - start))
        return PackedAttention(lengths, paths, varlen=self._varlen)

    def _varlen_flash(
        self, tensors: Sequence[torch.Tensor], window: int | None, sinks: torch.Tensor | None, scale: float
    ) -> torch.Tensor:
        query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in tensors)
        cu_seqlens_q = self._cached("cu_seqlens_q", self._cu_seqlens_q, query.device)
        cu_seqlens_k = self._cached("cu_seqlens_k", self._cu_seqlens_k, query.device)
        kernel = VarlenKernel(cu_seqlens_q, cu_seqlens_k, max(self._lengths), max(self._path_lengths), window, scale)
        return VarlenAttention.apply(query, key, value, sinks, self._key_indices(key.device), kernel)[None]

    def _by_block(
        self, tensors: Sequence[torch.Tensor], window: int | None, sinks: torch.Tensor | None, scale: float
    ) -> torch.Tensor:
        """Attend over shared prefixes, with any dtype, head size and device."""
        head_size = tensors[0].shape[-1]
        padding = -head_size % FLASH_HEAD_ALIGNMENT if tensors[0].is_cuda else 0
        if padding:
            tensors = [pad(tensor, (0, padding)) for tensor in tensors]
        output = PrefixAttention.apply(*tensors, sinks, self._blocks(window), self.positions(tensors[0].device), scale)
        return (output[..., :head_size] if padding else output).transpose(1, 2)

    def _by_sequence(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sinks: torch.Tensor | None, **options: Any
    ) -> torch.Tensor:
        """Call torch's attention for each sequence, if none shares a prefix."""
        value_size = value.shape[-1]
        if sinks is not None:
            # An attention sink is one more key, with a zero value and a learned score per head. The score goes into an
            # added dimension of the query, which only that key reads, so that the fused kernels still apply.
            query, key, value = (pad(tensor, (0, FLASH_HEAD_ALIGNMENT)) for tensor in (query, key, value))
            query[..., -1] = sinks.view(1, -1, 1) / options["scale"]
        outputs = [
            output.transpose(1, 2)
            for sequence in zip(*(tensor.split(self._lengths, dim=2) for tensor in (query, key, value)), strict=True)
            for output in _attend_sequence(*sequence, sink=sinks is not None, **options)
        ]
        # Either way the batch dimension has the same stride, or a compiled layer would be compiled again for it.
        output = outputs[0].squeeze(0)[None] if len(outputs) == 1 else torch.cat(outputs, dim=1)
        return output if sinks is None else output[..., :value_size]

    def __call__(
        self,
        _: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *,
        window: int | None,
        sinks: torch.Tensor | None,
        scale: float,
        dropout_p: float,
    ) -> torch.Tensor:
        tensors = query, key, value
        if window and window >= max(self._path_lengths):
            window = None
        if self._varlen and not dropout_p and supports_varlen_flash(query):
            return self._varlen_flash(tensors, window, sinks, scale)
        if self._repeated_tokens:
            assert not dropout_p, "With dropout, no prefix is shared."
            return self._by_block(tensors, window, sinks, scale)
        return self._by_sequence(*tensors, sinks, window=window, scale=scale, dropout_p=dropout_p)


@torch.compiler.disable  # Otherwise it would be recompiled for each list of lengths.
def _attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    packing: _PackingInfo,
    dropout: float = 0.0,
    scaling: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key = query.to(value.dtype), key.to(value.dtype)  # Under autocast, rotary embeddings leave them in float32.
    if has_temperature(module):
        assert isinstance(packing.attend, _KnowsPositions)
        query = scale_queries(module, query, packing.attend.positions(query.device))
    options = {"window": packing.window, "sinks": s_aux, "scale": scale, "dropout_p": dropout}
    return packing.attend(module, query, key, value, **options), None


AttentionInterface.register(PACKED_ATTENTION, _attention_forward)
AttentionMaskInterface.register(PACKED_ATTENTION, _PackingInfo)
