"""Llama 3.2 Vision. A picture is one token, and the text after it reads its features in the cross-attention layers.

transformers skips those layers for a batch with no picture, but FSDP needs every rank to run every layer. So here
they always run, and text without a picture attends to a row of zeros, which leaves it unchanged.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from launcher.data.examples import ImageSpan, TokenSequence, prefix_keys
from launcher.data.prefixes import MIN_PREFIX_TOKENS, TokenIds
from launcher.training.batching.micro_batch import on_device
from launcher.training.model.vision.family import ImageBatch, ProcessorOutput, VisionFamily, to_device
from launcher.training.model.vision.grouped_attention import GroupedAttention

_Visible = tuple[range, ...]  # The rows of the features that a token attends to.
_NOTHING: _Visible = (range(1),)


class _PackedCrossAttention:
    """What the cross-attention layers get in place of their mask, in a packed micro-batch."""

    window = None

    def __init__(self, groups: GroupedAttention) -> None:
        self._groups = groups

    def attend(self, _: Any, *tensors: torch.Tensor, scale: float, dropout_p: float, **__: Any) -> torch.Tensor:
        output = torch.zeros_like(tensors[0].transpose(1, 2))
        return self._groups.overwrite(output, tensors, None, scale=scale, dropout_p=dropout_p)


class Mllama(VisionFamily):
    tower_name = "model.vision_model"
    projector_name = "model.multi_modal_projector"
    has_cross_attention = True

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        for layer in (*self.tower.transformer.layers, *self.tower.global_transformer.layers):
            layer.forward = partial(self._run_tower_layer, layer)

    def _run_tower_layer(self, layer: Any, *arguments: Any, **options: Any) -> Any:
        """Checkpoint the tower's layers whenever the text model's are. transformers does not, for this family."""
        forward = partial(type(layer).forward, layer)
        if self.network.get_decoder().gradient_checkpointing and torch.is_grad_enabled():
            return checkpoint(forward, *arguments, use_reentrant=False, **options)
        return forward(*arguments, **options)

    def encode(self, pixel_values: torch.Tensor, inputs: ProcessorOutput) -> torch.Tensor:
        layout = (to_device(inputs[name], pixel_values.device) for name in ("aspect_ratio_ids", "aspect_ratio_mask"))
        return self.tower(pixel_values, *layout).last_hidden_state

    def grid(self, inputs: ProcessorOutput) -> tuple[int, ...]:
        """Return the number of tiles that are not padding."""
        return (int(inputs["aspect_ratio_mask"].sum()),)

    def prefix_keys(self, sequence: TokenSequence) -> TokenIds:
        """Let only sequences with the same pictures share anything, since the text before them attends to them too."""
        keys = sequence.keys
        if sequence.images:
            start = keys[:MIN_PREFIX_TOKENS]
            digest = hashlib.sha256(start.tobytes() + "".join(span.digest for span in sequence.images).encode())
            keys = prefix_keys(keys, [ImageSpan(digest.hexdigest(), 0, len(start))])
        return keys

    def _tokens_by_visible_rows(self, batch: ImageBatch) -> tuple[dict[_Visible, np.ndarray], np.ndarray]:
        """Group the tokens by what they attend to, and return also which of them come at or after a picture."""
        numbers: dict[_Visible, int] = defaultdict(lambda: len(numbers), {_NOTHING: 0})
        groups = np.zeros(batch.shape[0] * batch.shape[1], np.int64)
        follows_image = np.zeros_like(groups)
        for token_indices, images in batch.sequences:
            if not images:
                continue
            # As in transformers, the text before the first picture attends to all pictures, padding included.
            groups[token_indices] = numbers[tuple(image.rows for image in images)]
            follows_image[token_indices[images[0].tokens[0] :]] = 1
            visible: _Visible = ()
            previous = -1
            for image in images:
                start = image.tokens[0]
                real_tiles = image.rows[: image.grid[0] * self.tower.num_patches]
                visible = (*visible, real_tiles) if start == previous + 1 else (real_tiles,)  # Neighbors stay visible.
                groups[token_indices[start:]] = numbers[visible]
                previous = start
        tokens = {visible: np.flatnonzero(groups[batch.own_tokens] == number) for visible, number in numbers.items()}
        return {visible: each for visible, each in tokens.items() if len(each)}, follows_image[batch.own_tokens]

    def visible_at_end(self, batch: ImageBatch) -> list[_Visible]:
        """Return, for each sequence, the rows of the features that its last token and any generated ones attend to."""
        groups, _ = self._tokens_by_visible_rows(batch)
        ends = (token_indices[-1] for token_indices, _ in batch.sequences)
        return [next(visible for visible, tokens in groups.items() if end in tokens) for end in ends]

    def _cross_attention_inputs(self, batch: ImageBatch, *, packed: bool) -> dict[str, Any]:
        features = batch.features
        groups, follows_image = self._tokens_by_visible_rows(batch)
        keys = [np.concatenate([np.arange(rows.start, rows.stop) for rows in visible]) for visible in groups]
        mask: Any
        if packed:
            mask = _PackedCrossAttention(GroupedAttention(list(groups.values()), keys, features.device))
        else:
            mask = torch.full((len(follows_image), len(features)), torch.finfo(features.dtype).min)
            for tokens, rows in zip(groups.values(), keys, strict=True):
                mask.numpy()[np.ix_(tokens, rows)] = 0
            mask = mask.to(features).view(batch.shape[0], 1, batch.shape[1], -1)
        runs_mlp = on_device(follows_image, features.device).to(features.dtype)
        return {
            "cross_attention_states": features.expand(batch.shape[0], -1, -1),
            "cross_attention_mask": mask,
            "full_text_row_masked_out_mask": runs_mlp.view(batch.shape[0], 1, -1, 1),
        }

    @contextmanager
    def with_features(self, batch: ImageBatch, *, packed: bool) -> Iterator[None]:
        inputs = self._cross_attention_inputs(batch, packed=packed)

        def add_inputs(_: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return arguments, options | inputs

        with self.network.get_decoder().register_forward_pre_hook(add_inputs, with_kwargs=True):
            yield
