"""The keys and values of Llama 3.2 Vision's cross-attention layers, for the pictures that each prompt's answers see.

The layers call the `attend` of whatever they get as their mask, so each forward pass gives them one of these classes.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention

from launcher.training.batching.micro_batch import on_device
from launcher.training.model.attention import repeated_unless_flash
from launcher.training.model.vision.family import ImageBatch
from launcher.training.model.vision.mllama import Mllama

KeysAndValues = dict[nn.Module, tuple[torch.Tensor, torch.Tensor]]  # By layer, as (1, heads, features, head size).


class _RecordingAttention:
    """Attends as training does, and keeps these rows of each layer's keys and values."""

    window = None

    def __init__(self, attention: Any, kept: Sequence[tuple[torch.Tensor, KeysAndValues]]) -> None:
        self._attention = attention
        self._kept = kept

    def attend(self, layer: nn.Module, *tensors: torch.Tensor, **options: Any) -> torch.Tensor:
        _, key, value = tensors
        for rows, by_layer in self._kept:
            by_layer[layer] = key.index_select(2, rows), value.index_select(2, rows)
        return self._attention.attend(layer, *tensors, **options)


class _StepAttention:
    """Each group of rows attends to its cached keys. The other rows have no picture, and get zeros."""

    window = None

    def __init__(self, groups: Sequence[tuple[torch.Tensor, KeysAndValues]]) -> None:
        self._groups = groups

    def attend(self, layer: nn.Module, query: torch.Tensor, *_: Any, scale: float, **__: Any) -> torch.Tensor:
        output = torch.zeros_like(query)
        for rows, by_layer in self._groups:
            queries = query.index_select(2, rows)
            key, value = repeated_unless_flash(queries, *by_layer[layer], None)
            attended = scaled_dot_product_attention(queries, key, value, scale=scale, enable_gqa=True)
            output.index_copy_(2, rows, attended.to(output.dtype))
        return output.transpose(1, 2)


class CrossAttentionCache:
    """Its shapes depend on the prompts, so a step that reads it cannot be a CUDA graph."""

    def __init__(self, family: Mllama, device: torch.device) -> None:
        self._family = family
        self._decoder = family.network.get_decoder()
        self._device = device
        self._by_prompt_slot: dict[int, KeysAndValues] = {}
        self._no_features = torch.empty(0)

    @contextmanager
    def recording(self, batch: ImageBatch, prompt_slots: Sequence[int]) -> Iterator[None]:
        """Cache the prefill that runs in this block, which must be within the family's `with_features`."""
        by_rows: dict[tuple[range, ...], KeysAndValues] = {}
        for slot, sequence, rows in zip(prompt_slots, batch.sequences, self._family.visible_at_end(batch), strict=True):
            self._by_prompt_slot[slot] = by_rows.setdefault(rows, {}) if sequence.images else {}
        kept = [(on_device(np.concatenate(rows), self._device), by_layer) for rows, by_layer in by_rows.items()]
        self._no_features = batch.features[None, :1].clone()

        def record(_: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            recording = _RecordingAttention(options["cross_attention_mask"], kept)
            return arguments, options | {"cross_attention_mask": recording}

        with self._decoder.register_forward_pre_hook(record, with_kwargs=True):
            yield

    @contextmanager
    def reading(self, prompt_slots: Sequence[int]) -> Iterator[None]:
        """Give the decoding step in this block the pictures of each row's prompt."""
        rows_by_slot = defaultdict(list)
        for row, slot in enumerate(prompt_slots):
            if self._by_prompt_slot[slot]:
                rows_by_slot[slot].append(row)
        groups = [(on_device(rows, self._device), self._by_prompt_slot[slot]) for slot, rows in rows_by_slot.items()]
        runs_mlp = on_device([slot in rows_by_slot for slot in prompt_slots], self._device)
        inputs = {
            "cross_attention_states": self._no_features,  # Without any, transformers would skip the layers.
            "cross_attention_mask": _StepAttention(groups),
            "full_text_row_masked_out_mask": runs_mlp.to(self._no_features.dtype).view(1, 1, -1, 1),
        }

        def add_inputs(_: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return arguments, options | inputs

        with self._decoder.register_forward_pre_hook(add_inputs, with_kwargs=True):
            yield
