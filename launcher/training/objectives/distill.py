"""The objective of distillation and of SFT's guard: a divergence from a reference model on each micro-batch."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Protocol

import torch

from launcher.training.batching.micro_batch import MicroBatch
from launcher.training.distributed.mesh import Mesh
from launcher.training.model.context_parallel import ShardedHeadOutput
from launcher.training.model.lm_head import HeadOutput
from launcher.training.objectives.base import NextTokenLoss, ObjectiveHooks
from launcher.training.objectives.divergence import DivergenceSettings, divergence_loss


class ReferenceModel(Protocol):
    """It is built in `Technique.__init__`, from the model's files alone, so every start of a run has the same one."""

    def prepare(self) -> None:
        """Get ready for micro-batches. All ranks call it together, before each run of the model runner."""

    def reset(self) -> None:
        """Make the next `prepare` do all of its work again, as that of a replacement worker will."""

    def running_on(self, batch: MicroBatch) -> AbstractContextManager[HeadOutput]:
        """Run a forward pass. The LM head's output is valid within the block, where the trained model runs."""


def _own_labels(output: HeadOutput) -> HeadOutput:
    """Under context parallelism, a rank has the same range of the labels in both models."""
    return output.own if isinstance(output, ShardedHeadOutput) else output


class DistillationLoss(NextTokenLoss, ObjectiveHooks):
    """The mean over the labels of a divergence and a cross-entropy, each with its weight."""

    def __init__(self, reference: ReferenceModel, settings: DivergenceSettings) -> None:
        self._reference = reference
        self._settings = settings
        self._reference_output: HeadOutput | None = None
        self._sums: list[torch.Tensor] = []
        self.attempts = 0  # Above 1, the runner has run out of memory, and dropped all gradients.

    def begin_attempt(self) -> None:
        self._sums = []
        self.attempts += 1

    @contextmanager
    def around_forward(self, batch: MicroBatch) -> Iterator[None]:
        try:
            with self._reference.running_on(batch) as self._reference_output:
                yield
        finally:
            self._reference_output = None

    def loss(self, output: HeadOutput, batch: MicroBatch) -> torch.Tensor:
        assert self._reference_output
        loss, sums = divergence_loss(_own_labels(output), _own_labels(self._reference_output), self._settings)
        self._sums.append(sums)
        return output.group.sum(loss) if isinstance(output, ShardedHeadOutput) else loss

    def means(self, mesh: Mesh, label_count: float) -> tuple[float, float]:
        """Return the unweighted divergence and cross-entropy per label. All ranks call it together."""
        own = torch.stack(self._sums).double().sum(dim=0).tolist() if self._sums else [0.0, 0.0]
        divergence, cross_entropy = (mesh.all_gather(*own).sum(dim=0) / label_count).tolist()
        return divergence, cross_entropy
