"""GRPO: sample a group of completions for each prompt, score them, and move towards the better ones of each group."""

import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, cast

import numpy as np

from launcher.data.examples import Dataset
from launcher.recipe.schema.techniques.grpo import GrpoConfig
from launcher.training.context import TrainingContext
from launcher.training.distributed.sharding import local_shard
from launcher.training.failures import Halt
from launcher.training.generation.episodes import Group
from launcher.training.generation.generator import SamplingParams
from launcher.training.model.wrapper import ModelWrapper
from launcher.training.model_runner import ModelRunner
from launcher.training.objectives.base import ListDataset
from launcher.training.objectives.grpo import GrpoLoss, group_advantages
from launcher.training.objectives.log_probs import LogProbCollector, PerLabel
from launcher.training.rollouts import reporting
from launcher.training.rollouts.collector import RolloutCollector
from launcher.training.rollouts.saved_groups import decode_groups, encode_groups
from launcher.training.techniques.base import Metrics, Technique

logger = logging.getLogger(__name__)
_FLAT_STEPS_BETWEEN_WARNINGS = 10


class _StartingWeights:
    """The reference for a KL term: this rank's shards of the trainable weights as they started, in host memory.

    New adapters change nothing, so with them it is the base model.
    """

    def __init__(self, model: ModelWrapper) -> None:
        self._weights = list(model.trainable_parameters().values())
        self._on_host = [local_shard(weight).to("cpu", copy=True) for weight in self._weights]

    def _swap(self) -> None:
        for index, weight in enumerate(self._weights):
            current = local_shard(weight).to("cpu", copy=True)
            local_shard(weight).copy_(self._on_host[index])
            self._on_host[index] = current

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Give the model its starting weights within the block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()


class Grpo(Technique):
    """The runtime of rlvr, rlaif and mtrl, which differ only in their rollouts and rewards."""

    def __init__(self, context: TrainingContext, runner: ModelRunner) -> None:
        super().__init__(context, runner)
        self._settings = settings = cast(GrpoConfig, context.config.recipes.technique)
        self._rollouts = RolloutCollector(context, runner, settings)
        self._sampling = SamplingParams(settings.temperature, settings.top_p, settings.top_k)
        self._starting_weights = _StartingWeights(runner.model) if settings.beta else None
        uses_vllm = runner.plan.vllm != "none"
        self._correction = settings.resolved_importance_correction(uses_vllm=uses_vllm)
        self._compares_with_sampler = uses_vllm or settings.max_staleness > 0 or self._correction != "none"
        self._sampled_ahead: dict[int, list[Group]] = {}  # By the step that trains on them, under `max_staleness`.
        # The latest steps in a row with no reward, or with no reward that differs within a group. These are sets, so
        # that a step that is redone after a fault counts once.
        self._unscored_steps: set[int] = set()
        self._flat_steps: set[int] = set()

    def probe_memory(self) -> None:
        count = self.context.config.recipes.training.global_batch_size * self._settings.group_size
        self.runner.probe_memory(self._rollouts.longest_episodes(count), count)

    def forward_backward(self, step: int, indices: list[int]) -> Iterator[Metrics]:
        settings = self._settings
        started = time.perf_counter()
        groups = self._sampled_ahead.get(step, [])
        # Groups with no reward at all are sampled again: a checkpoint may hold them from before a reward was fixed.
        if not any(reporting.group_rewards(group) for group in groups):
            groups = self._rollouts.collect(self.context.data.train, indices, step, settings.group_size, self._sampling)
        metrics = reporting.rollout_metrics(groups, self._rollouts.rewards.weights, multi_turn=settings.multi_turn)
        metrics["tokens"] = sum(len(episode.ids) for group in groups for episode in group)
        self._check_rewards(step, groups, metrics)
        updates = self._policy_updates(groups)
        # This ends before the weights move, so that a stop signal or a fault leaves a step that can be redone.
        with self._sampling_ahead(step + 1):
            training_started = time.perf_counter()
            first_update = next(updates)
            training_seconds = time.perf_counter() - training_started
        metrics["rollout_seconds"] = time.perf_counter() - started - training_seconds
        for update_metrics in chain([first_update], updates):
            yield update_metrics | metrics

    @contextmanager
    def _sampling_ahead(self, next_step: int) -> Iterator[None]:
        """Under `max_staleness`, collect the next step's groups with the current weights while the block runs."""
        context = self.context
        if not self._settings.max_staleness or next_step > context.schedule.total_steps:
            yield
            return
        indices = context.schedule.examples(next_step)
        size = self._settings.group_size
        with self._rollouts.collecting(context.data.train, indices, next_step, size, self._sampling) as groups:
            yield
        self._sampled_ahead[next_step] = groups
        self._sampled_ahead.pop(next_step - 2, None)

    def _check_rewards(self, step: int, groups: list[Group], metrics: Metrics) -> None:
        """Save samples, warn of rewards that failed or never differ, and stop a run that gets no reward at all."""
        context = self.context
        folder = context.outputs.completions_dir
        if context.mesh.rank == 0 and self._settings.saved_groups:
            reporting.save_samples(groups[: self._settings.saved_groups], folder / f"step-{step:06}.jsonl")
        failures = reporting.warn_of_failures(groups, f"Step {step}")
        if any(reporting.group_rewards(group) for group in groups):
            self._unscored_steps = set()
        else:
            self._unscored_steps = self._unscored_steps | {step}
        unscored = len(self._unscored_steps)
        if unscored >= min(context.config.recipes.training.max_skipped_steps, context.schedule.total_steps):
            raise Halt(
                f"No completion got a reward in {unscored} step(s) in a row: "
                f"{'; '.join(failures).rstrip('.') or 'every reward returned None'}. Fix that, and run it again."
            )
        if metrics["flat_groups"] == 1 and not unscored:
            self._flat_steps = self._flat_steps | {step}
        else:
            self._flat_steps = set()
        flat = len(self._flat_steps)
        if flat and (step == 1 or flat % _FLAT_STEPS_BETWEEN_WARNINGS == 3):
            logger.warning(
                "In the last %d step(s) no group's rewards differ (their mean is %.3g), so nothing is learned. %s "
                "Samples are in %s.",
                flat,
                metrics["reward"],
                reporting.advice_on_flat_rewards(metrics),
                folder,
            )

    def _reference_log_probs(self, completions: Dataset) -> PerLabel:
        """Return the starting model's log-probabilities, or nothing if the loss has no KL term."""
        collector = LogProbCollector(self._settings.temperature)
        if self._starting_weights:
            with self._starting_weights.swapped_in():
                self.runner.forward(completions, range(len(completions)), collector)
        return self.context.mesh.all_gather_dict(collector.log_probs)

    def _policy_updates(self, groups: list[Group]) -> Iterator[Metrics]:
        """Compute the gradients of each of the step's updates, all on the same completions."""
        settings = self._settings
        mesh = self.context.mesh
        episodes = [episode for group in groups for episode in group if episode.reward is not None]
        completions = ListDataset([episode.example() for episode in episodes])
        rewards = [reporting.group_rewards(group) for group in groups]
        advantages = [value for of_group in rewards for value in group_advantages(of_group, settings)]
        # With no advantage, only the KL term could give a completion a gradient.
        indices = [index for index, advantage in enumerate(advantages) if advantage or settings.beta]
        sampler: PerLabel = {}
        if self._compares_with_sampler:
            sampler = {index: np.array(episodes[index].sampler_log_probs, np.float32) for index in indices}
        objective = GrpoLoss(settings, advantages, self._reference_log_probs(completions), sampler, self._correction)
        for update in range(settings.updates_per_step):
            if update == 1:
                objective.old_log_probs = mesh.all_gather_dict(objective.log_probs)
            objective.sums = {}
            # Once the weights have moved, the step has to be finished.
            loss = self.runner.forward_backward(
                completions, indices, objective, interruptible=update == 0, reduce_gradients=True
            )
            sums: Metrics = defaultdict(float)
            for of_completion in mesh.all_gather_dict(objective.sums).values():
                for name, value in of_completion.items():
                    sums[name] += value
            all_tokens = max(1, int(completions.label_counts.sum()))
            kl = sums.pop("kl", 0.0) / all_tokens
            clipped = sums.pop("clipped", 0.0) / all_tokens
            metrics = {"loss": loss}
            if settings.beta:
                metrics["kl"] = kl
            if update > 0:
                metrics["clipped"] = clipped
            trained_tokens = int(completions.label_counts[indices].sum())  # Only those are compared with the sampler.
            yield metrics | {name: value / trained_tokens for name, value in sums.items()}

    def validate(self, dataset: Dataset) -> Metrics:
        """Score one greedy completion for each prompt."""
        step = self.context.phase.step or 0  # After a restart, a validation may come before any step.
        groups = self._rollouts.collect(dataset, range(len(dataset)), step, 1, SamplingParams(temperature=0))
        reporting.warn_of_failures(groups, "Validation")
        return reporting.rollout_metrics(groups, self._rollouts.rewards.weights, multi_turn=self._settings.multi_turn)

    def state_dict(self) -> dict[str, Any]:
        return {"unscored_steps": self._unscored_steps, "flat_steps": self._flat_steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._unscored_steps = state["unscored_steps"]
        self._flat_steps = state["flat_steps"]

    def checkpoint_state(self, step: int) -> bytes | None:
        """Return the next step's groups, if earlier weights than the checkpoint's have sampled them."""
        groups = self._sampled_ahead.get(step + 1)
        return encode_groups(groups) if groups else None

    def load_checkpoint_state(self, step: int, state: bytes | None) -> None:
        self._sampled_ahead = {step + 1: decode_groups(state)} if state else {}

    def close(self) -> None:
        self._rollouts.close()
