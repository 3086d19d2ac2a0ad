"""The two forward passes of generation with our own cache: the prefill of prompts, and the decoding step.

Both give the model one packed row of tokens, as training does, and replace only what mixes the tokens.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from copy import copy
from functools import partial
from typing import Any, Self

import torch
from torch import nn

from launcher.data.prefixes import PrefixTree, TokenIds
from launcher.training.batching.micro_batch import on_device
from launcher.training.generation.cross_attention_cache import CrossAttentionCache
from launcher.training.generation.kv_cache import CacheSize, KeyRanges, KVCache, Layout, Rows, Span, owns_keys
from launcher.training.generation.prompt_images import PromptImages
from launcher.training.generation.range_attention import RangeAttention, range_attention
from launcher.training.generation.recurrent_cache import PrefillOperators, RecurrentCache
from launcher.training.model.attention import AttentionFunction, PackedAttention, use_attention
from launcher.training.model.recurrent.layers import PackedOperators, RecurrentLayers
from launcher.training.model.vision.mllama import Mllama

AttentionFactory = Callable[[Sequence[KeyRanges]], RangeAttention]


def _by_token(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """View (1, heads, tokens, head size) tensors as (tokens, heads, head size)."""
    return [each[0].transpose(0, 1) for each in tensors]


class _CachingAttention:
    """What the attention functions of both forward passes have in common."""

    def __init__(self, cache: KVCache, positions: torch.Tensor) -> None:
        self._cache = cache
        self._positions = positions
        self._chunk_size: int | None = None

    def positions(self, _: torch.device) -> torch.Tensor:
        return self._positions

    def in_chunks(self, size: int) -> Self:
        chunked = copy(self)
        chunked._chunk_size = size
        return chunked

    def _span(self, window: int | None) -> Span:
        return Span(self._chunk_size, chunked=True) if self._chunk_size else Span(window)


class _PrefillAttention(_CachingAttention):
    def __init__(
        self, cache: KVCache, positions: torch.Tensor, tree: PrefixTree, prompt_slots: Sequence[int], with_prefix: bool
    ) -> None:
        super().__init__(cache, positions)
        self._tree = tree
        self._prompt_slots = prompt_slots
        self._with_prefix = with_prefix
        self._by_span: dict[Span, tuple[torch.Tensor, AttentionFunction]] = {}
        self.adapt: Callable[[AttentionFunction], AttentionFunction] = lambda causal: causal  # For pictures.

    def __call__(self, module: nn.Module, query: torch.Tensor, *kv: torch.Tensor, **options: Any) -> torch.Tensor:
        span = self._span(options["window"])
        if span not in self._by_span:
            tree = self._tree
            layout = Layout(self._cache.size, span)
            places = layout.place_prompts(tree.token_indices, self._prompt_slots, with_prefix=self._with_prefix)
            packed = PackedAttention(tree.lengths, tree.paths)
            packed = packed.in_chunks(self._chunk_size) if self._chunk_size else packed
            self._by_span[span] = on_device(places, query.device), self.adapt(packed)
        (kept, indices), attention = self._by_span[span]
        keys, values = _by_token(*kv)
        layer = self._cache.layer(module, span, keys, values)
        if owns_keys(module):
            layer.write(indices, keys[kept], values[kept])
        return attention(module, query, *kv, **options)


class _StepAttention(_CachingAttention):
    def __init__(self, cache: KVCache, rows: Rows, new_attention: AttentionFactory) -> None:
        super().__init__(cache, rows.positions)
        self._rows = rows
        self._new_attention = new_attention
        self._by_span: dict[Span, tuple[torch.Tensor, RangeAttention]] = {}

    def __call__(self, module: nn.Module, *qkv: torch.Tensor, **options: Any) -> torch.Tensor:
        span = self._span(options["window"])
        if span not in self._by_span:
            indices, ranges = Layout(self._cache.size, span).place_step(self._rows)
            self._by_span[span] = indices, self._new_attention(ranges)
        indices, attention = self._by_span[span]
        query, keys, values = _by_token(*qkv)
        layer = self._cache.layer(module, span, keys, values)
        if owns_keys(module):
            layer.write(indices, keys, values)
        return attention(query, layer, options["sinks"], options["scale"])[None]


class CachedModel:
    """A model that has our packed attention, with a cache of this size."""

    def __init__(
        self,
        network: Any,
        device: torch.device,
        size: CacheSize,
        recurrent_layers: RecurrentLayers | None,
        new_attention: AttentionFactory = range_attention,
        images: PromptImages | None = None,
    ) -> None:
        self._network = network
        self._device = device
        self._new_attention = new_attention
        self._kv_cache = KVCache(size)
        self._recurrent = RecurrentCache(recurrent_layers, size.slots) if recurrent_layers else None
        self._has_prefix = False
        self._images = images
        self._position_offsets = torch.zeros(size.prompt_slots, dtype=torch.int64, device=device) if images else None
        self._cross_attention = None
        if images and isinstance(images.family, Mllama):
            self._cross_attention = CrossAttentionCache(images.family, device)
        self.can_capture = not self._cross_attention  # Whether `step` can be a CUDA graph.

    def _forward(
        self, ids: torch.Tensor, positions: torch.Tensor, operators: PackedOperators | None, **options: Any
    ) -> torch.Tensor:
        if operators:
            options["packed_operators"] = operators
        options.setdefault("position_ids", positions[None])
        return self._network(input_ids=ids[None], use_cache=False, **options).logits[0]

    def _add_images(
        self,
        prompts: Sequence[TokenIds],
        prompt_slots: Sequence[int],
        tree: PrefixTree,
        attention: _PrefillAttention,
        hooks: ExitStack,
    ) -> dict[str, Any]:
        """Give a prefill its pictures until `hooks` closes, and return the model's keyword arguments for them."""
        if self._images is None or self._position_offsets is None:
            return {}
        family = self._images.family
        batch = self._images.batch(prompts, tree.token_indices, (1, len(tree.ids)))
        offsets = on_device(self._images.position_offsets(batch), self._device)
        self._position_offsets.index_copy_(0, on_device(prompt_slots, self._device), offsets)  # A graph reads it there.
        attention.adapt = partial(family.packed_attention, batch=batch)
        hooks.enter_context(family.with_features(batch, packed=True))
        if self._cross_attention:
            hooks.enter_context(self._cross_attention.recording(batch, prompt_slots))
        return family.model_inputs(batch, packed=True)

    def prefill(self, prompts: Sequence[TokenIds], prompt_slots: Sequence[int]) -> torch.Tensor:
        """Put distinct prompts into these slots, and return the logits that follow each."""
        tree = PrefixTree(prompts)
        ends = [indices[-1] for indices in tree.token_indices]
        host_ids = tree.flatten([self._images.sequence(keys).ids for keys in prompts]) if self._images else tree.ids
        ids, positions, last = (on_device(each, self._device) for each in (host_ids, tree.positions, ends))
        attention = _PrefillAttention(self._kv_cache, positions, tree, prompt_slots, with_prefix=not self._has_prefix)
        self._has_prefix = True
        recording = PrefillOperators(self._recurrent.layers, tree, self._device) if self._recurrent else None
        operators = PackedOperators(recording.convolve, recording.scan) if recording else None
        lm_head = self._network.get_output_embeddings()
        with ExitStack() as hooks:
            options = self._add_images(prompts, prompt_slots, tree, attention, hooks)
            # With `logits_to_keep`, Gemma 4 would drop the other tokens before its last layers.
            hooks.enter_context(lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, last]))
            with use_attention(attention, last):
                logits = self._forward(ids, positions, operators, **options)
        if self._recurrent and recording:
            self._recurrent.set_prompts(recording.states)
        return logits

    def start(self, slot: int, prompt: int) -> None:
        """Begin a completion in this slot, for the prompt that had this index in the last prefill."""
        if self._recurrent:
            self._recurrent.start(slot, prompt)

    def step(self, inputs: torch.Tensor) -> torch.Tensor:
        """Append one token to each sequence, and return the next logits. `inputs` is the fields of `Rows`, stacked."""
        rows = Rows(*inputs)
        operators = self._recurrent.step_operators(rows.slots) if self._recurrent else None
        positions = rows.positions
        if self._position_offsets is not None:
            positions = positions + self._position_offsets[rows.prompt_slots]
        pictures = self._cross_attention.reading(rows.prompt_slots.tolist()) if self._cross_attention else nullcontext()
        with use_attention(_StepAttention(self._kv_cache, rows, self._new_attention)), pictures:
            return self._forward(rows.tokens, positions, operators)
