"""Supervised fine-tuning and continued pretraining: the next-token loss on the data's own examples."""

from collections.abc import Iterator
from typing import Any

from launcher.data.examples import Dataset
from launcher.recipe.schema.techniques.sft import SftConfig
from launcher.training.context import TrainingContext
from launcher.training.model_runner import ModelRunner
from launcher.training.techniques.base import Metrics, Technique
from launcher.training.techniques.forgetting_guard import ForgettingGuard


class Sft(Technique):
    def __init__(self, context: TrainingContext, runner: ModelRunner) -> None:
        super().__init__(context, runner)
        settings = context.config.recipes.technique
        self._guard = None
        if isinstance(settings, SftConfig) and settings.kl_weight is not None:
            self._guard = ForgettingGuard(context, runner, settings)

    def probe_memory(self) -> None:
        if self._guard:
            self._guard.probe_memory()
        else:
            super().probe_memory()

    def forward_backward(self, step: int, indices: list[int]) -> Iterator[Metrics]:
        dataset = self.context.data.train
        if self._guard:
            metrics = self._guard.forward_backward(step, indices)
        else:
            metrics = {"loss": self.runner.forward_backward(dataset, indices, reduce_gradients=True)}
        yield metrics | {"tokens": int(dataset.lengths[indices].sum())}

    def validate(self, dataset: Dataset) -> Metrics:
        if self._guard:
            return self._guard.validate(dataset)
        return {"loss": self.runner.forward(dataset, range(len(dataset)))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._guard:
            self._guard.reference.reset()
