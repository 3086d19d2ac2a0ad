"""The part of plan.json that is about long examples, and the warnings on their options."""

from collections.abc import Iterator
from typing import Any

from launcher.planning.assessment import Assessment
from launcher.planning.estimation.estimate import MAX_COMFORTABLE_LOAD
from launcher.planning.estimation.speed import TYPICAL, SpeedModel
from launcher.planning.job_constants import MLP_TILE_TOKENS
from launcher.planning.long_context import dropped_degree_problem
from launcher.planning.timeout import signal_delay_warning, timeout_warning
from launcher.recipe.schema.clusters import Slurm


def long_context_json(assessment: Assessment) -> dict[str, Any] | None:
    """Return what long examples cost in host memory and time. It is None for short ones that use no option."""
    job = assessment.job
    plan = assessment.plan
    uses_option = plan.tiled_mlp or plan.activation_offload or plan.context_parallel > 1
    if not (job and assessment.estimate and (job.workload.is_long or uses_option)):
        return None
    shares = None
    if assessment.machines.on_gpu and assessment.tokens_per_second:
        parts = SpeedModel(job, assessment.machines, plan, TYPICAL).long_context_shares()
        shares = {name: round(share, 4) for name, share in parts._asdict().items()}
    minutes = assessment.longest_micro_batch_minutes
    return {
        "offloaded_activations_gib": round(assessment.estimate.offloaded_activations_gib, 2),
        "time_shares": shares,
        "longest_example_minutes": minutes and [float(f"{end:.3g}") for end in minutes],
    }


def _options_without_effect(assessment: Assessment) -> Iterator[str]:
    training = assessment.config.recipes.training
    plan = assessment.plan
    for name in ("tiled_mlp", "activation_offload"):
        if getattr(training, name) is True and name in training.disabled_optimizations:
            yield f"recipes.training.{name} has no effect: recipes.training.disabled_optimizations has it."
    if plan.activation_offload and not assessment.machines.on_gpu:
        yield "recipes.training.activation_offload saves no memory on a CPU."
    if plan.tiled_mlp and assessment.job and assessment.machines.on_gpu and plan.checkpointed_layers is None:
        tokens = max(plan.micro_batch_tokens, assessment.job.workload.max_length) / plan.context_parallel
        if tokens <= MLP_TILE_TOKENS and plan.activation_checkpointing:
            yield f"recipes.training.tiled_mlp saves little: a GPU's tokens fit in one tile of {MLP_TILE_TOKENS:,}."


def long_context_warnings(assessment: Assessment) -> Iterator[str]:
    config = assessment.config
    yield from _options_without_effect(assessment)
    shape = assessment.job.shape if assessment.job else None
    if problem := dropped_degree_problem(config, shape, assessment.machines.ranks):
        yield f"The planner chose the context-parallel degree itself, since {problem}"
    yield from filter(None, (timeout_warning(assessment), signal_delay_warning(assessment)))
    cluster = config.cluster
    has_default_memory = isinstance(cluster, Slurm) and not (cluster.exclusive or cluster.mem)
    if has_default_memory and assessment.estimate and assessment.estimate.offloaded_activations_gib:
        needed = round(assessment.estimate.host_gib / MAX_COMFORTABLE_LOAD) + 1
        yield f"Offloaded activations may exceed Slurm's default memory for a job. Set cluster.mem={needed}G."
