"""The interface of a family of vision-language models, and the pictures of one forward pass as a family sees them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from launcher.data.examples import TokenSequence
from launcher.data.prefixes import TokenIds
from launcher.recipe.schema.model import TrainVision
from launcher.training.batching.micro_batch import on_device
from launcher.training.model.attention import AttentionFunction
from launcher.training.model.structure import is_within

ProcessorOutput = Mapping[str, torch.Tensor]  # Of the image processor, for a batch of one picture, on the host.


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor to the device. Only a copy from pinned memory lets the host run ahead of the GPU."""
    return (tensor.pin_memory() if device.type == "cuda" and tensor.is_cpu else tensor).to(device, non_blocking=True)


class PlacedImage(NamedTuple):
    """One occurrence of a picture in a sequence."""

    tokens: np.ndarray  # The positions of its placeholders in the sequence.
    rows: range  # Its features, in `ImageBatch.features`.
    grid: tuple[int, ...]  # From `VisionFamily.grid`.


class PlacedSequence(NamedTuple):
    token_indices: np.ndarray  # Where each of its tokens is in the flattened `input_ids`. Sequences may share tokens.
    images: Sequence[PlacedImage]


@dataclass(frozen=True)
class ImageBatch:
    """The pictures of one forward pass, and where they belong in its `input_ids`."""

    shape: tuple[int, int]  # Of `input_ids`. A packed micro-batch has one row.
    sequences: Sequence[PlacedSequence]
    # (rows, hidden size), with each picture once. Row 0 is zeros. Through it, every trainable vision weight gets a
    # gradient even where there is no picture, so that all ranks send FSDP's collectives alike.
    features: torch.Tensor
    # Under context parallelism, the tokens that this rank runs. `shape` includes the padding that this may reach into.
    own_tokens: slice = field(default_factory=lambda: slice(None))

    @property
    def has_images(self) -> bool:
        return any(sequence.images for sequence in self.sequences)

    def placeholders(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the flat index of each placeholder among this rank's tokens, and its row of `features`."""
        rows = np.zeros(self.shape[0] * self.shape[1], np.int64)
        for sequence in self.sequences:
            for image in sequence.images:
                rows[sequence.token_indices[image.tokens]] = image.rows
        indices = np.flatnonzero(rows[self.own_tokens])
        return indices, rows[self.own_tokens][indices]


class VisionFamily(ABC):
    """What differs between the families. By default, features replace the embeddings of a picture's placeholders.

    To add a family, subclass this in a module of its own, and add it to `FAMILIES` in registry.py.
    """

    tower_name: ClassVar[str]  # The modules' names in the model of `AutoModelForImageTextToText`.
    projector_name: ClassVar[str]
    has_cross_attention: ClassVar[bool] = False  # A picture is then one token, however many features it has.

    def __init__(self, network: Any) -> None:
        self.network = network
        self.tower = network.get_submodule(self.tower_name)
        self.projector = network.get_submodule(self.projector_name)

    @classmethod
    def trained_modules(cls, train_vision: TrainVision) -> list[str]:
        """Return the names of the modules that `tuning.train_vision` trains. None of them is within another."""
        if train_vision != "all":
            return [cls.projector_name] if train_vision == "projector" else []
        has_own_projector = is_within(cls.projector_name, [cls.tower_name])
        return [cls.tower_name] if has_own_projector else [cls.tower_name, cls.projector_name]

    @abstractmethod
    def encode(self, pixel_values: torch.Tensor, inputs: ProcessorOutput) -> torch.Tensor:
        """Run the tower on one picture, and return the projector's input. `pixel_values` are on the device."""

    def project(self, encoded: torch.Tensor) -> torch.Tensor:
        """Return one picture's features, as (rows, hidden size)."""
        return self.projector(encoded).flatten(0, -2)

    def grid(self, inputs: ProcessorOutput) -> tuple[int, ...]:
        """Return what the positions and masks need to know of a picture's shape. It is cached with the features."""
        return ()

    def prefix_keys(self, sequence: TokenSequence) -> TokenIds:
        """Return what two sequences must have in common, from their start, to share those tokens."""
        return sequence.keys

    def positions(self, length: int, images: Sequence[PlacedImage]) -> np.ndarray:
        """Return a sequence's `position_ids`, with the tokens in the last dimension."""
        return np.arange(length)

    def packed_attention(self, attend: AttentionFunction, batch: ImageBatch) -> AttentionFunction:
        """Return the attention of a packed micro-batch with pictures, given the causal one."""
        return attend

    def model_inputs(self, batch: ImageBatch, *, packed: bool) -> dict[str, Any]:
        """Return the keyword arguments that the model needs for these pictures."""
        return {}

    @contextmanager
    def with_features(self, batch: ImageBatch, *, packed: bool) -> Iterator[None]:
        """Give the features to the forward pass that runs in this block."""
        if not (batch.has_images or batch.features.requires_grad):
            yield
            return
        indices, rows = (on_device(each, batch.features.device) for each in batch.placeholders())

        def insert(_module: Any, _inputs: Any, embeddings: torch.Tensor) -> torch.Tensor:
            features = batch.features.index_select(0, rows).to(embeddings.dtype)
            return embeddings.flatten(0, 1).index_copy(0, indices, features).view_as(embeddings)

        with self.network.get_input_embeddings().register_forward_hook(insert):
            yield


def image_token_types(batch: ImageBatch) -> torch.Tensor:
    """Return transformers' `mm_token_type_ids`, on the host: 1 at the placeholders, and 0 at text."""
    types = np.zeros(batch.shape, np.int64)
    types.flat[batch.placeholders()[0]] = 1
    return torch.from_numpy(types)
