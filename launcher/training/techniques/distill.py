"""Knowledge distillation: a frozen teacher scores each token of the data's answers, or of the student's own samples."""

import logging
import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from launcher.data.examples import Dataset, Example
from launcher.data.teacher import require_same_image_processor
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.recipe.schema.techniques.distill import DistillConfig
from launcher.recipe.teacher import naming_the_teacher, teacher_config
from launcher.training.context import TrainingContext
from launcher.training.generation.episodes import Episode
from launcher.training.generation.generator import SamplingParams
from launcher.training.model.source import ModelSource
from launcher.training.model_runner import ModelRunner
from launcher.training.objectives.base import ListDataset
from launcher.training.objectives.distill import DistillationLoss
from launcher.training.objectives.divergence import DivergenceSettings
from launcher.training.reference_models import FrozenModel
from launcher.training.rollouts.sampler import RolloutSampler, single_turn_runner
from launcher.training.techniques.base import Metrics, Technique

logger = logging.getLogger(__name__)
_VALIDATION_STEP = 0  # For the seeds. Every validation has the same ones.


def _vocabulary_size(source: ModelSource) -> int:
    return int(source.config.get_text_config().vocab_size)


def _scorable(episode: Episode, teacher_size: int) -> Example:
    """End an episode at the first token that the teacher has no embedding for: one of the student's spare rows."""
    example = episode.example()
    (sequence,) = example.sequences
    unknown = np.flatnonzero(sequence.loss_mask & (sequence.ids >= teacher_size))
    end = unknown[0] + 1 if len(unknown) else None  # The last token is only a label.
    return replace(example, sequences=(replace(sequence, ids=sequence.ids[:end], loss_mask=sequence.loss_mask[:end]),))


class Distill(Technique):
    def __init__(self, context: TrainingContext, runner: ModelRunner) -> None:
        super().__init__(context, runner)
        self._settings = settings = cast(DistillConfig, context.config.recipes.technique)
        config = teacher_config(context.config)
        assert config
        if context.data.has_images:
            require_same_image_processor(context.config)
        with naming_the_teacher():
            self._teacher = FrozenModel(config, runner, with_images=context.data.has_images)
        self._divergence = DivergenceSettings(
            settings.divergence,
            settings.temperature,
            settings.jsd_beta,
            cross_entropy_weight=settings.cross_entropy_weight,
            vocabulary=self._compared_vocabulary(),
        )
        self._sampler = None
        if settings.on_policy:
            self._sampler = RolloutSampler(context, runner, settings, single_turn_runner(runner, settings))

    def _compared_vocabulary(self) -> int | None:
        """Return how many tokens the divergence covers, or None if the two models have the very same rows."""
        teacher = self._teacher.runner.source
        if teacher.added_tokens and teacher.added_tokens.new_ids:
            if not self._settings.cross_entropy_weight:
                logger.warning(
                    "The teacher does not know recipes.model.special_tokens, so it cannot teach the student to write "
                    "them. Only recipes.technique.cross_entropy_weight can."
                )
            return teacher.added_tokens.new_ids[0]
        sizes = {_vocabulary_size(teacher), _vocabulary_size(self.runner.source)}
        if len(sizes) == 1:
            return None
        token_ids = TokenizerFiles.of(self.context.config).load().backend.get_vocab().values()
        return int(min(*sizes, max(token_ids) + 1))

    def _objective(self, settings: DivergenceSettings) -> DistillationLoss:
        self._teacher.prepare()
        return DistillationLoss(self._teacher, settings)

    def _examples(self, dataset: Dataset, indices: Sequence[int], step: int) -> tuple[Dataset, Sequence[int], Metrics]:
        """Return the examples to score: the data's own, or on policy the student's samples, with their metrics."""
        if not self._sampler:
            return dataset, indices, {}
        settings = self._settings
        sampling = SamplingParams(settings.temperature, settings.top_p, settings.top_k)
        groups = self._sampler.sample(dataset, indices, step, settings.group_size, sampling)
        episodes = [episode for group in groups for episode in group]
        metrics = {
            "completion_tokens": statistics.fmean(sum(episode.sampled) for episode in episodes),
            "truncated": statistics.fmean(episode.truncated for episode in episodes),
        }
        teacher_size = _vocabulary_size(self._teacher.runner.source)
        return ListDataset([_scorable(episode, teacher_size) for episode in episodes]), range(len(episodes)), metrics

    def probe_memory(self) -> None:
        count = self.context.config.recipes.training.global_batch_size
        dataset = self.context.data.train
        if self._sampler:
            count *= self._settings.group_size
            dataset = self._sampler.longest_episodes(count)
        self.runner.probe_memory(dataset, count, self._objective(self._divergence))

    def forward_backward(self, step: int, indices: list[int]) -> Iterator[Metrics]:
        started = time.perf_counter()
        dataset, chosen, metrics = self._examples(self.context.data.train, indices, step)
        if self._sampler:
            metrics["rollout_seconds"] = time.perf_counter() - started
        objective = self._objective(self._divergence)
        loss = self.runner.forward_backward(dataset, chosen, objective, reduce_gradients=True)
        if self._settings.cross_entropy_weight:
            _, metrics["sft_loss"] = objective.means(self.context.mesh, objective.denominator(dataset, chosen))
        yield {"loss": loss, **metrics, "tokens": int(dataset.lengths[list(chosen)].sum())}

    def validate(self, dataset: Dataset) -> Metrics:
        """Return the loss, and the forward KL at temperature 1, by which runs with other settings compare."""
        dataset, chosen, metrics = self._examples(dataset, range(len(dataset)), _VALIDATION_STEP)
        objective = self._objective(self._divergence)
        loss = self.runner.forward(dataset, chosen, objective)
        if (self._divergence.kind, self._divergence.temperature) != ("forward_kl", 1):
            objective = self._objective(DivergenceSettings(vocabulary=self._divergence.vocabulary))
            self.runner.forward(dataset, chosen, objective)
        kl, cross_entropy = objective.means(self.context.mesh, objective.denominator(dataset, chosen))
        return {"loss": loss, "kl": kl, **(metrics if self._sampler else {"sft_loss": cross_entropy})}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._teacher.reset()

    def close(self) -> None:
        if self._sampler:
            self._sampler.close()
