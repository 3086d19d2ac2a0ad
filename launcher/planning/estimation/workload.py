"""Describes what a job feeds the model: from the data if it is accessible, and otherwise from the recipe's limits."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING

from launcher.data.model.adapter import was_trained_on_images
from launcher.planning.estimation.images import ImageWorkload, examples_per_picture, image_workload, shape_with_images
from launcher.planning.estimation.reference import ReferenceProfile, reference_profile
from launcher.planning.job_constants import MAX_SHARING_FACTOR, MAX_SHORT_TOKENS
from launcher.planning.model.lookup import micro_batch_settings, shape_for
from launcher.planning.model.shape import CannotEstimate, ModelShape
from launcher.planning.model.weights import TuningSpec, with_layers_apart
from launcher.recipe.schema import Config, Recipe
from launcher.recipe.schema.recipe import ResolvedEvaluation, replica_count
from launcher.recipe.schema.techniques.base import ExtraData, RolloutProfile
from launcher.recipe.schema.techniques.user_code import PERPLEXITY

if TYPE_CHECKING:  # It imports numpy, which a plan without data does not need.
    from launcher.data.examples import DataProfile

_EXAMPLES_IF_UNKNOWN = 2**16  # Enough to fill every batch of an evaluation.


@dataclass(frozen=True)
class Workload:
    """The examples of one step. Lengths are in tokens."""

    batch_size: int  # In reinforcement learning, each completion is an example.
    max_length: int
    mean_length: float
    label_share: float
    steps: int | None
    sequences_per_example: int = 1
    reference_forwards: float = 0.0  # Forward passes without gradients, per training pass.
    keeps_reference: bool = False  # The job holds a copy of the trainable weights on the host.
    rollouts: RolloutProfile | None = None
    new_tokens: float = 0  # The most that are generated after an average prompt. They are part of `mean_length`.
    trains: bool = True
    shared_tokens: float = 0.0  # Tokens of an average example that another sequence in its micro-batch computes.
    common_tokens: float = 0.0  # Those among them that all examples have, and that each micro-batch computes once.
    context_length: int = 0  # In RL, `data.max_length`. vLLM needs room for a sequence that long, whatever the data.
    length_quantiles: tuple[int, ...] = ()  # As in `DataProfile`. Only for long examples that are not generated.

    @property
    def max_sequence_length(self) -> int:
        return math.ceil(self.max_length / self.sequences_per_example)

    @property
    def is_long(self) -> bool:
        return self.trains and self.max_length > MAX_SHORT_TOKENS

    def longest_in_step(self) -> list[tuple[int, float]]:
        """Return each of `length_quantiles`, with the chance that it is the length of a step's longest example."""
        lengths = self.length_quantiles[::-1]
        shares = (self.mean_length / length / len(lengths) for length in lengths)  # Of the examples.
        none_so_long = [max(0, 1 - share) ** self.batch_size for share in accumulate(shares, initial=0.0)]
        return list(zip(lengths, (before - after for before, after in pairwise(none_so_long)), strict=True))

    def busiest_rank(self, ranks: int, max_tokens: int | None) -> tuple[int, float]:
        """Return its micro-batches in a step, and their tokens. With no `max_tokens`, nothing is packed or shared."""
        examples = math.ceil(self.batch_size / ranks)
        if max_tokens is None:
            return examples, examples * self.mean_length
        own = self.mean_length - self.shared_tokens
        space = examples * max(own, self.mean_length / MAX_SHARING_FACTOR)
        micro_batches = max(1, min(examples, math.ceil(space / max(1, max_tokens - self.common_tokens))))
        return micro_batches, examples * own + micro_batches * self.common_tokens

    def largest_micro_batch(self, ranks: int, max_tokens: int) -> int:
        """Return the most tokens that a rank gets at a time. The job probes its memory with that many."""
        step = self.batch_size * self.max_length
        return max(self.max_length, min(max_tokens, step // ranks + self.max_length, step))


@dataclass(frozen=True)
class JobProfile:
    """All that decides a job's memory and time, besides the hardware and the execution plan."""

    shape: ModelShape
    tuning: TuningSpec
    optimizer: str
    workload: Workload
    has_outer_optimizer: bool = False  # DiLoCo keeps the shared weights and their momentum on the host.
    fp8: bool = False
    images: ImageWorkload | None = None
    reference: ReferenceProfile | None = None  # A frozen model that runs on each micro-batch.


def _with_rollouts(recipe: Recipe, rollouts: RolloutProfile, prompts: Workload, *, has_data: bool) -> Workload:
    limit = recipe.data.max_length
    new_tokens = limit if rollouts.multi_turn else rollouts.max_new_tokens
    prompt = prompts.mean_length if has_data else max(0, limit - rollouts.max_new_tokens)
    mean_length = min(limit, prompt + new_tokens)
    return replace(
        prompts,
        batch_size=prompts.batch_size * rollouts.group_size,
        max_length=min(limit, prompts.max_length + new_tokens),
        mean_length=mean_length,
        label_share=(mean_length - prompt) / mean_length,
        reference_forwards=prompts.reference_forwards / rollouts.updates_per_step,
        rollouts=rollouts,
        context_length=limit,
        new_tokens=mean_length - prompt,
        shared_tokens=prompt - (prompt - prompts.common_tokens) / rollouts.group_size,
    )


def _with_extra_data(recipe: Recipe, extra: ExtraData, work: Workload) -> Workload:
    """Count the general text as part of each example. All of its tokens are labels."""
    length = min(extra.max_length, recipe.data.max_length)
    mean_length = work.mean_length + extra.pieces_per_example * length
    prompt = work.mean_length * (1 - work.label_share)
    max_length = max(work.max_length, length)
    return replace(work, max_length=max_length, mean_length=mean_length, label_share=1 - prompt / mean_length)


def training_workload(recipe: Recipe, data: "DataProfile | None") -> Workload:
    """Describe a training step with shared prefixes. All that it knows of the technique is its `compute_profile`."""
    profile = recipe.technique.compute_profile()
    steps = recipe.training.total_steps(data.examples) if data else recipe.training.max_steps
    batch_size = recipe.training.global_batch_size
    max_length = profile.sequences_per_example * recipe.data.max_length
    mean_length = float(max_length)
    label_share = 1.0
    if data and data.tokens:  # Saved answers are scored without tokenizing them.
        batch_size = min(batch_size, data.examples)
        max_length = min(max_length, data.longest)
        mean_length = min(max_length, data.tokens / data.examples)
        label_share = data.trained_tokens / data.tokens
    reference_forwards = 1.0 if profile.reference in ("precomputed", "each_step") else 0.0
    if profile.reference == "precomputed" and data and steps:  # Once per example, however many epochs there are.
        reference_forwards = min(1.0, data.examples / (batch_size * steps))
    work = Workload(
        batch_size=math.ceil(batch_size / replica_count(recipe)),
        max_length=max_length,
        mean_length=mean_length,
        label_share=label_share,
        steps=steps,
        sequences_per_example=profile.sequences_per_example,
        reference_forwards=reference_forwards,
        keeps_reference=profile.reference == "each_step",
        shared_tokens=mean_length * (data.shared_within + data.shared_between) if data else 0.0,
        common_tokens=mean_length * data.shared_between if data else 0.0,
    )
    if profile.extra_data:
        work = _with_extra_data(recipe, profile.extra_data, work)
    if data and data.images:  # Shuffling keeps a picture's examples together, which the data's sample does not show.
        shared = data.images.tokens / data.examples * (1 - 1 / examples_per_picture(recipe, data.images))
        work = replace(work, shared_tokens=work.shared_tokens + max(0.0, shared - work.common_tokens))
    if profile.rollouts:
        return _with_rollouts(recipe, profile.rollouts, work, has_data=bool(data))
    if data and work.is_long:
        return replace(work, length_quantiles=tuple(min(length, max_length) for length in data.length_quantiles))
    return work


def _evaluation_workload(recipe: Recipe, data: "DataProfile | None") -> Workload:
    """Describe an evaluation as rollouts with no update after them. A step is one model on all the examples."""
    evaluation = ResolvedEvaluation(recipe)
    settings = recipe.evaluation
    limit = recipe.data.max_length
    new_tokens = evaluation.max_new_tokens if evaluation.needs_answers or not data else 0
    prompt = data.tokens / data.examples if data else max(0, limit - new_tokens)
    mean_length = min(limit, prompt + new_tokens)
    batch_size = None if settings.batch_size == "auto" else settings.batch_size
    models = 2 if evaluation.base else 1
    return Workload(
        batch_size=min(data.examples, settings.sample or data.examples) if data else _EXAMPLES_IF_UNKNOWN,
        max_length=min(limit, data.longest + new_tokens) if data and not settings.benchmarks else limit,
        mean_length=mean_length,
        label_share=1.0,
        steps=models if data and not settings.benchmarks else None,
        reference_forwards=1.0 if evaluation.needs_answers and PERPLEXITY in evaluation.metrics else 0.0,
        rollouts=RolloutProfile(group_size=1, max_new_tokens=new_tokens, updates_per_step=0, batch_size=batch_size),
        new_tokens=mean_length - prompt,
        trains=False,
    )


def job_profile(config: Config, data: "DataProfile | None") -> JobProfile:
    """Describe a training or evaluation job. Raises CannotEstimate."""
    recipe = config.recipes
    tuning = TuningSpec.of(recipe.tuning, recipe.model)
    has_images = bool(data and data.images)
    # An adapter's keys may need the model with the tower.
    has_tower = has_images or bool(data and data.val_has_images) or was_trained_on_images(recipe.model.adapter)
    if recipe.technique.job_kind == "evaluate":
        if recipe.evaluation.answers:
            raise CannotEstimate("no model is loaded")
        if not recipe.model.adapter:  # A frozen model is like one with adapters on no layer.
            tuning = TuningSpec(
                "qlora" if tuning.method == "qlora" else "lora", tuning.rank, tuning.dropout, targets=()
            )
        shape = shape_with_images(config, shape_for(config), "none") if has_tower else shape_for(config)
        return JobProfile(shape, tuning, "adamw", _evaluation_workload(recipe, data))
    work = training_workload(recipe, data)
    has_dropout = recipe.tuning.uses_adapters and recipe.tuning.dropout
    depends_on_batching = has_dropout or recipe.training.router_aux_loss or micro_batch_settings(config)
    if depends_on_batching or not recipe.training.share_prefixes:
        work = replace(work, shared_tokens=0.0, common_tokens=0.0)
    is_diloco = recipe.trainer.strategy == "diloco"
    shape = shape_with_images(config, shape_for(config), recipe.tuning.train_vision) if has_tower else shape_for(config)
    shape = with_layers_apart(shape, tuning.named_layers)
    reference = reference_profile(config, tuning, work.mean_length, has_images=has_images)
    return JobProfile(
        shape,
        tuning,
        recipe.training.optimizer,
        work,
        has_outer_optimizer=is_diloco,
        fp8=recipe.training.fp8,
        reference=reference,
        images=image_workload(config, data, shape.hidden_size, work.steps) if data and has_images else None,
    )
