"""SFT's guard against forgetting: a KL divergence to the model as it started, on the data or on general text."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from launcher.data.examples import Dataset
from launcher.recipe.schema.techniques.sft import SftConfig
from launcher.recipe.teacher import starting_copy_config
from launcher.training.context import TrainingContext
from launcher.training.model_runner import ModelRunner
from launcher.training.objectives.distill import DistillationLoss, ReferenceModel
from launcher.training.objectives.divergence import DivergenceSettings
from launcher.training.reference_models import FrozenModel, StartingAdapters
from launcher.training.techniques.base import Metrics

logger = logging.getLogger(__name__)
_HELD_OUT_SHARE = 0.1
_MAX_HELD_OUT_PIECES = 32


class ForgettingGuard:
    """Computes SFT's steps and validations with the KL term. `loss` stays the cross-entropy alone, beside `kl`."""

    def __init__(self, context: TrainingContext, runner: ModelRunner, settings: SftConfig) -> None:
        self._context = context
        self._runner = runner
        self._settings = settings
        copy = starting_copy_config(context.config)
        self.reference: ReferenceModel = (
            FrozenModel(copy, runner, with_images=context.data.has_images) if copy else StartingAdapters(runner)
        )
        self._general_text = context.data.extra
        count = 0 if self._general_text is None else len(self._general_text)
        held_out_count = min(_MAX_HELD_OUT_PIECES, math.ceil(count * _HELD_OUT_SHARE))
        # Evenly spread, and not drawn by the seed, so that all runs on this text measure the same pieces.
        self._held_out = [number * count // held_out_count for number in range(held_out_count)]
        self._trained_pieces = np.delete(np.arange(count), self._held_out)
        if context.data.val is None:
            logger.warning("There is no validation data, so val_kl is not reported. Set recipes.data.val_fraction.")

    def _objective(self, *, with_labels: bool) -> DistillationLoss:
        self.reference.prepare()
        settings = DivergenceSettings(weight=self._settings.kl_weight or 0.0)
        return DistillationLoss(self.reference, replace(settings, cross_entropy_weight=1) if with_labels else settings)

    def _means(self, objective: DistillationLoss, dataset: Dataset, indices: Sequence[int]) -> tuple[float, float]:
        return objective.means(self._context.mesh, objective.denominator(dataset, indices))

    def _piece_count(self, examples: int) -> int:
        return min(math.ceil(examples * self._settings.kl_data_ratio), len(self._trained_pieces))

    def _pieces_of(self, step: int, indices: list[int]) -> list[int]:
        """Draw a step's general text. DiLoCo's replicas have different examples, and so draw different pieces."""
        random = np.random.RandomState([self._context.config.recipes.run.seed, step, indices[0]])
        count = self._piece_count(len(indices))
        return self._trained_pieces[random.choice(len(self._trained_pieces), count, replace=False)].tolist()

    def probe_memory(self) -> None:
        batch_size = self._context.config.recipes.training.global_batch_size
        train = self._context.data.train
        objective = self._objective(with_labels=self._general_text is None)
        is_on_train = self._settings.kl_weight and self._general_text is None
        self._runner.probe_memory(train, batch_size, objective if is_on_train else None)
        if self._settings.kl_weight and self._general_text is not None:
            self._runner.probe_memory(self._general_text, self._piece_count(batch_size), objective)

    def forward_backward(self, step: int, indices: list[int]) -> Metrics:
        train = self._context.data.train
        if not self._settings.kl_weight:
            return {"loss": self._runner.forward_backward(train, indices, reduce_gradients=True)}
        if self._general_text is None:
            objective = self._objective(with_labels=True)
            self._runner.forward_backward(train, indices, objective, reduce_gradients=True)
            kl, loss = self._means(objective, train, indices)
            return {"loss": loss, "kl": kl}
        pieces = self._pieces_of(step, indices)
        while True:
            objective = self._objective(with_labels=False)
            loss = self._runner.forward_backward(train, indices)
            self._runner.forward_backward(self._general_text, pieces, objective, reduce_gradients=True)
            if objective.attempts == 1:
                return {"loss": loss, "kl": self._means(objective, self._general_text, pieces)[0]}
            self._runner.model.zero_grad()  # Memory ran out, and the training examples' gradients were dropped.

    def validate(self, dataset: Dataset) -> Metrics:
        indices = range(len(dataset))
        objective = self._objective(with_labels=False)
        if self._general_text is None:
            self._runner.forward(dataset, indices, objective)
            kl, loss = self._means(objective, dataset, indices)
            return {"loss": loss, "kl": kl}
        loss = self._runner.forward(dataset, indices)
        self._runner.forward(self._general_text, self._held_out, objective)
        return {"loss": loss, "kl": self._means(objective, self._general_text, self._held_out)[0]}
