"""The interface of a loss, the next-token loss, and a dataset of examples that are made during the job."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import numpy as np
import torch

from launcher.data.examples import Dataset, Example
from launcher.training.batching.micro_batch import MicroBatch
from launcher.training.model.lm_head import HeadOutput


class Objective(Protocol):
    """A step's loss: the sum of `loss` over its micro-batches, divided by a `denominator` that no packing changes."""

    def loss(self, output: HeadOutput, batch: MicroBatch) -> torch.Tensor: ...

    def denominator(self, dataset: Dataset, indices: Sequence[int]) -> float: ...


class ObjectiveHooks:
    """What the runner calls besides `loss`, on an objective that is a subclass of this. All ranks call them alike."""

    def begin_attempt(self) -> None:
        """Run before the first micro-batch, and again whenever the runner starts over after running out of memory."""

    def around_forward(self, batch: MicroBatch) -> AbstractContextManager[object]:
        """Return the context of each forward pass and its loss. A dummy batch gets one too, so FSDP may be used."""
        return nullcontext()


class NextTokenLoss:
    """The objective of SFT and pretraining: the mean cross-entropy of the labels."""

    def loss(self, output: HeadOutput, batch: MicroBatch) -> torch.Tensor:
        return output.loss(lambda log_probs, _: -log_probs)

    def denominator(self, dataset: Dataset, indices: Sequence[int]) -> float:
        return float(dataset.label_counts[list(indices)].sum())


class ListDataset:
    """A `Dataset` over a list of examples, such as a step's completions."""

    def __init__(self, examples: list[Example]) -> None:
        self._examples = examples
        sequences = [example.sequences for example in examples]
        self.lengths = np.array([sum(len(each.ids) for each in own) for own in sequences], np.int64)
        self.label_counts = np.array([sum(each.loss_mask.sum() for each in own) for own in sequences], np.int64)

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Example:
        return self._examples[index]
