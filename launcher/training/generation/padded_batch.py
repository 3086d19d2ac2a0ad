"""Generation with transformers' own KV cache, which works for any model."""

import inspect
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from launcher.support.errors import Refusal
from launcher.training.batching.micro_batch import on_device
from launcher.training.generation import continuous_batch
from launcher.training.generation.prompt_images import PromptImages
from launcher.training.model.attention import PACKED_ATTENTION

_CROSS_ATTENTION_MASKS = ("cross_attention_mask", "full_text_row_masked_out_mask")


class LeftPaddedBatch:
    """A `Batch` that is padded on the left, and refilled only once it is empty. Each row has a copy of its prompt."""

    def __init__(
        self,
        network: Any,
        device: torch.device,
        prompts: Sequence[tuple[int, ...]],
        *,
        batch_size: int,
        before_forward: Callable[[], None],
        chunked_prefill: bool,
        images: PromptImages | None = None,
    ) -> None:
        self._network = network
        self._device = device
        self._waiting = prompts
        self._batch_size = batch_size
        self._before_forward = before_forward
        self._chunked_prefill = chunked_prefill
        self._images = images
        self._position_offsets: torch.Tensor | None = None  # (rows, 1), in a model that takes pictures.
        self._cross_attention_masks: dict[str, torch.Tensor] = {}  # Of the last token of the one prompt.
        self._parameters = inspect.signature(network.forward).parameters
        self._cache_name = "cache" if "cache" in self._parameters else "past_key_values"  # Remote code has the latter.
        self._cache: Any = None
        self._config = network.config.get_text_config()
        self._attention = self._config._attn_implementation
        if self._attention == PACKED_ATTENTION:
            self._attention = network.get_correct_attn_implementation(None)

    def _forward(self, ids: torch.Tensor, mask: torch.Tensor, **image_inputs: Any) -> torch.Tensor:
        positions = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        if self._position_offsets is not None:
            positions = positions + self._position_offsets
        optional = {"position_ids": positions, "logits_to_keep": 1}
        options = {name: value for name, value in optional.items() if name in self._parameters} | image_inputs
        options[self._cache_name] = self._cache
        self._before_forward()
        own_attention = self._config._attn_implementation
        self._config._attn_implementation = self._attention
        try:
            output = self._network(input_ids=ids, attention_mask=mask, use_cache=True, **options)
        finally:
            self._config._attn_implementation = own_attention
        self._cache = getattr(output, self._cache_name, None)
        if not hasattr(self._cache, "reorder_cache"):
            model_type = self._network.config.model_type
            raise Refusal(f"{model_type} has no KV cache that we can use. Set recipes.technique.vllm.")
        return output.logits[:, -1]

    def _prefill_with_images(
        self, images: PromptImages, prompts: Sequence[tuple[int, ...]], ids: torch.Tensor
    ) -> torch.Tensor:
        """Prefill in one piece, since a picture's tokens may all see each other."""
        rows, width = ids.shape
        indices = [np.arange((row + 1) * width - len(prompt), (row + 1) * width) for row, prompt in enumerate(prompts)]
        batch = images.batch(prompts, indices, (rows, width))
        inputs = images.family.model_inputs(batch, packed=False)
        if "position_ids" in inputs:  # They count the padding.
            inputs["position_ids"] = (inputs["position_ids"] - (1 - self._mask).sum(dim=1, keepdim=True)).clamp(min=0)

        def keep_masks(_module: Any, _arguments: Any, options: dict[str, Any]) -> None:
            masks = {name: options[name] for name in _CROSS_ATTENTION_MASKS if options.get(name) is not None}
            self._cross_attention_masks = {name: mask[:, :, -1:].clone() for name, mask in masks.items()}

        decoder = self._network.get_decoder()
        with (
            images.family.with_features(batch, packed=False),
            decoder.register_forward_pre_hook(keep_masks, with_kwargs=True),
        ):
            logits = self._forward(ids, self._mask, **inputs)
        self._position_offsets = on_device(images.position_offsets(batch), self._device)[:, None]
        return logits

    def refill(self) -> list[torch.Tensor]:
        if self._cache is not None or not self._waiting:
            return []
        prompts = self._waiting[: self._batch_size]
        if self._images and self._images.family.has_cross_attention:  # Each row would cache every prompt's pictures.
            prompts = list(takewhile(prompts[0].__eq__, prompts))
        self._waiting = self._waiting[len(prompts) :]
        row_of = {ids: row for row, ids in enumerate(dict.fromkeys(prompts))}
        width = max(map(len, row_of))
        token_ids = [tuple(self._images.sequence(each).ids.tolist()) if self._images else each for each in row_of]
        ids = torch.tensor([(0,) * (width - len(each)) + each for each in token_ids], device=self._device)
        lengths = torch.tensor([len(prompt) for prompt in row_of], device=self._device)
        self._mask = (torch.arange(width, device=self._device) >= width - lengths[:, None]).long()
        if self._images:
            logits = self._prefill_with_images(self._images, list(row_of), ids)
        else:
            chunk = max(1, continuous_batch.PREFILL_TOKENS // len(row_of)) if self._chunked_prefill else width
            for start in range(0, width, chunk):
                logits = self._forward(ids[:, start : start + chunk], self._mask[:, : start + chunk])
        rows = [row_of[prompt] for prompt in prompts]
        self.keep(rows)
        return [logits[rows]]

    def keep(self, rows: list[int]) -> None:
        if rows:
            self._cache.reorder_cache(torch.tensor(rows, device=self._device))
            self._mask = self._mask[rows]
            if self._position_offsets is not None:
                self._position_offsets = self._position_offsets[rows]
        else:
            self._cache = None
            self._position_offsets = None

    def step(self, tokens: Sequence[int]) -> torch.Tensor:
        self._mask = pad(self._mask, (0, 1), value=1)
        ids = on_device(tokens, self._device)[:, None]
        if not self._cross_attention_masks:
            return self._forward(ids, self._mask)

        def add_masks(_: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return arguments, options | self._cross_attention_masks

        with self._network.get_decoder().register_forward_pre_hook(add_masks, with_kwargs=True):
            return self._forward(ids, self._mask)
