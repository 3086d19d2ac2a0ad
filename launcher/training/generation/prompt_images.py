"""The pictures of the prompts that are being generated from.

All pictures have the same placeholder ids, so the batches compare and share prompts by their prefix keys, which have
each picture's content in them. Without pictures, a prompt's keys are its ids.
"""

from collections.abc import Sequence

import numpy as np

from launcher.data.examples import TokenSequence
from launcher.data.prefixes import TokenIds
from launcher.training.generation.generator import GenerationRequest
from launcher.training.model.vision.encoder import ImageEncoder
from launcher.training.model.vision.family import ImageBatch


class PromptImages:
    """Leads from a prompt's keys to its ids and its pictures' features."""

    def __init__(self, encoder: ImageEncoder) -> None:
        self._encoder = encoder
        self.family = encoder.family
        self._with_images: dict[bytes, TokenSequence] = {}

    def add(self, request: GenerationRequest) -> tuple[int, ...]:
        """Remember a request's pictures, and return its prompt's keys."""
        if not request.images:
            return request.ids
        sequence = TokenSequence(np.array(request.ids, np.int32), np.zeros(len(request.ids), np.bool_), request.images)
        keys = self.family.prefix_keys(sequence)
        self._with_images[keys.tobytes()] = sequence
        return tuple(keys.tolist())

    def sequence(self, keys: TokenIds | tuple[int, ...]) -> TokenSequence:
        array = np.asarray(keys, np.int32)
        return self._with_images.get(array.tobytes()) or TokenSequence(array, np.zeros(len(array), np.bool_))

    def batch(
        self, prompts: Sequence[TokenIds | tuple[int, ...]], token_indices: Sequence[np.ndarray], shape: tuple[int, int]
    ) -> ImageBatch:
        """Compute the features of a prefill. See `ImageEncoder.batch`."""
        return self._encoder.batch([self.sequence(keys) for keys in prompts], token_indices, shape)

    def position_offsets(self, batch: ImageBatch) -> list[int]:
        """Return, for each prompt, the position of a generated token minus its index.

        It is 0 except in Qwen, where a picture takes fewer positions than it has tokens.
        """
        offsets = []
        for token_indices, images in batch.sequences:
            length = len(token_indices)
            offsets.append(int(self.family.positions(length + 1, images)[..., length].max()) - length)
        return offsets
