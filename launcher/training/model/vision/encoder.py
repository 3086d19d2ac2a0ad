"""Turns pictures into features for the text model. What is frozen runs once per picture, and is then read from disk."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn

from launcher.data.cache import stable_hash
from launcher.data.examples import TokenSequence
from launcher.data.images.processor import ImageProcessor
from launcher.data.tokenization.images import load_image_processor
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.recipe.schema.model import TrainVision
from launcher.support.errors import Failure
from launcher.training.batching.micro_batch import on_device
from launcher.training.model.structure import is_within
from launcher.training.model.vision.family import ImageBatch, PlacedImage, PlacedSequence, ProcessorOutput, to_device
from launcher.training.model.vision.feature_cache import FeatureCache, ImageFeatures, weights_digest
from launcher.training.model.vision.registry import family_of

_LOADING_THREADS = 4  # They decode and resize the next pictures while the tower runs.


class _ZerosFrom(torch.autograd.Function):
    """Returns `zeros` as if the weights had made them. Each weight gets a gradient of zeros."""

    @staticmethod
    def forward(ctx: Any, zeros: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        ctx.weights = [(weight.shape, weight.dtype) for weight in weights]
        return zeros.clone()

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> Any:
        zero = {dtype: output_grads[0].new_zeros((), dtype=dtype) for dtype in {dtype for _, dtype in ctx.weights}}
        return None, *(zero[dtype].expand(shape) for shape, dtype in ctx.weights)


class ImageEncoder:
    """The vision tower and the projector of one model. It sends no collective, so ranks need not call it together.

    Frozen weights are whole on every rank. Those that train belong to FSDP's root module, so with `train_vision`, use
    this only inside the root's forward pass, or while the root is unsharded.
    """

    def __init__(
        self,
        network: Any,
        find_files: Callable[[], TokenizerFiles],
        train_vision: TrainVision,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.family = family_of(network.config)(network)
        self.trained_modules = self.family.trained_modules(train_vision)
        self.can_cache = train_vision != "all"
        self.uses_cache = self.can_cache
        self._network = network
        self._find_files = find_files
        self._dtype = dtype
        self.device = device

    @cached_property
    def processor(self) -> ImageProcessor:
        return load_image_processor(self._find_files())

    def trains(self, name: str) -> bool:
        """Tell whether the weight with this name is a vision weight that trains."""
        return is_within(name, self.trained_modules)

    def is_frozen(self, name: str) -> bool:
        """Tell whether the weight with this name is a vision weight that does not train."""
        return is_within(name, [self.family.tower_name, self.family.projector_name]) and not self.trains(name)

    @cached_property
    def cache(self) -> FeatureCache:
        tensors = chain(self._network.named_parameters(), self._network.named_buffers())  # `state_dict` would reshard.
        frozen = {name: tensor for name, tensor in tensors if self.is_frozen(name)}
        settings = self._network.config.vision_config.to_json_string(use_diff=False)
        computation = [transformers.__version__, self.device.type, str(self._dtype)]
        return FeatureCache(stable_hash(weights_digest(frozen), settings, self.processor.key, computation))

    def _autocast(self, *, trains: bool) -> torch.autocast:
        """Weights that train are cast once. Autograd would otherwise keep a copy of them for each picture."""
        return torch.autocast(self.device.type, self._dtype, enabled=self._dtype != torch.float32, cache_enabled=trains)

    def _pixels(self, digest: str) -> ProcessorOutput:
        return {name: torch.from_numpy(values) for name, values in self.processor.pixels(digest).items()}

    def _compute(self, pixels: ProcessorOutput) -> ImageFeatures:
        """Run the tower, and the projector too if it is frozen."""
        pixel_values = to_device(pixels["pixel_values"], self.device).to(self._dtype)
        if self.can_cache:
            self.family.tower.eval()
        trains = torch.is_grad_enabled() and not self.can_cache
        with self._autocast(trains=trains), torch.set_grad_enabled(trains):
            values = self.family.encode(pixel_values, pixels)
            if not self.trained_modules:
                values = self.family.project(values)
        return ImageFeatures(values.to(self._dtype), self.family.grid(pixels))

    def _compute_once(self, digest: str, pixels: ProcessorOutput) -> ImageFeatures:
        with self.cache.locked(digest):
            if features := self.cache.read(digest):  # Another rank has just computed them.
                return features
            features = self._compute(pixels)
            self.cache.write(digest, features)
            return features

    def _load_ahead(self, digests: Sequence[str]) -> Iterator[ImageFeatures | ProcessorOutput]:
        """Yield each picture's cached features, or else its pixels. Threads load only a few ahead, to bound memory."""
        cache = self.cache if self.uses_cache else None

        def load(digest: str) -> ImageFeatures | ProcessorOutput:
            return (cache and cache.read(digest)) or self._pixels(digest)

        workers = min(_LOADING_THREADS, os.cpu_count() or 1)
        with ThreadPoolExecutor(workers) as threads:
            pending = deque(threads.submit(load, digest) for digest in digests[:workers])
            for number in range(len(digests)):
                pending.extend(threads.submit(load, digest) for digest in digests[number + workers :][:1])
                yield pending.popleft().result()

    def features(self, digests: Sequence[str]) -> dict[str, ImageFeatures]:
        """Return what the text model gets for each of these pictures, as (rows, hidden size) on the device.

        The tower sees one picture at a time, so that a picture's features do not depend on the micro-batch.
        """
        unique = list(dict.fromkeys(digests))
        found = {}
        for digest, loaded in zip(unique, self._load_ahead(unique) if unique else (), strict=True):
            if isinstance(loaded, Mapping):
                loaded = self._compute_once(digest, loaded) if self.uses_cache else self._compute(loaded)
            values = to_device(loaded.values, self.device)
            if self.trained_modules:
                with self._autocast(trains=torch.is_grad_enabled()):
                    values = self.family.project(values).to(self._dtype)
            found[digest] = ImageFeatures(values, loaded.grid)
        return found

    def _trainable_weights(self) -> list[nn.Parameter]:
        modules = map(self._network.get_submodule, self.trained_modules)
        return [weight for module in modules for weight in module.parameters() if weight.requires_grad]

    def batch(
        self, sequences: Sequence[TokenSequence], token_indices: Sequence[np.ndarray], shape: tuple[int, int]
    ) -> ImageBatch:
        """Compute the features of one forward pass, whose `input_ids` have this shape.

        `token_indices` says where each sequence's first tokens are in the flattened `input_ids`.
        """
        features = self.features([span.digest for sequence in sequences for span in sequence.images])
        rows = {}
        start = 1
        for digest, each in features.items():
            rows[digest] = range(start, start + len(each.values))
            start = rows[digest].stop
        placed = []
        for sequence, indices in zip(sequences, token_indices, strict=True):
            images = []
            for span in sequence.images:
                is_placeholder = sequence.ids[: len(indices)][span.start : span.stop] == self.processor.image_token_id
                tokens = span.start + np.flatnonzero(is_placeholder)
                images.append(PlacedImage(tokens, rows[span.digest], features[span.digest].grid))
                self._require_matching_count(images[-1])
            placed.append(PlacedSequence(indices, images))
        hidden_size = self._network.config.get_text_config().hidden_size
        zeros = torch.zeros(1, hidden_size, dtype=self._dtype, device=self.device)
        if weights := self._trainable_weights():
            zeros = _ZerosFrom.apply(zeros, *weights)
        return ImageBatch(shape, placed, torch.cat([zeros, *(each.values for each in features.values())]))

    def _require_matching_count(self, image: PlacedImage) -> None:
        expected = 1 if self.family.has_cross_attention else len(image.rows)
        if len(image.tokens) != expected:
            raise Failure(
                f"A picture has {len(image.tokens)} placeholder tokens, and the model needs {expected}. Its "
                "processor's files do not match its config.json. Use those that the model was published with."
            )

    def embed(self, sequence: TokenSequence) -> tuple[torch.Tensor, np.ndarray]:
        """Return a sequence's input embeddings, (tokens, hidden size), and its `position_ids`, with tokens last.

        Gemma 4 and Llama 3.2 Vision need more than these. `batch` and `VisionFamily.with_features` serve all families.
        """
        length = len(sequence.ids)
        batch = self.batch([sequence], [np.arange(length)], (1, length))
        with self.family.with_features(batch, packed=False):
            embeddings = self._network.get_input_embeddings()(on_device(sequence.ids[None], self.device))
        return embeddings[0], self.family.positions(length, batch.sequences[0].images)
