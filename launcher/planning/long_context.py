"""The three options that let longer examples fit: those that the user has set, and those that `auto` may add."""

from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from launcher.planning.context_parallel import context_parallel_problem, usable_degrees
from launcher.planning.machines import Machines
from launcher.planning.model.shape import ModelShape
from launcher.recipe.schema import Config
from launcher.recipe.schema.optimizations import Optimization


class MemoryOptions(NamedTuple):
    """The fields of `ExecutionPlan` of these names. As tuples, they sort from the cheapest to the dearest."""

    activation_offload: bool = False
    context_parallel: int = 1
    tiled_mlp: bool = False


def _may_tile(config: Config) -> bool:
    return Optimization.TILED_MLP not in config.recipes.training.disabled_optimizations


def _may_offload(config: Config) -> bool:
    training = config.recipes.training
    is_disabled = Optimization.ACTIVATION_OFFLOAD in training.disabled_optimizations
    return training.activation_checkpointing is not False and not is_disabled


def dropped_degree_problem(config: Config, shape: ModelShape | None, ranks: int) -> str | None:
    """Return why the recipe's degree gives way to `auto`, under `context_parallel_fallback`. None if it does not."""
    trainer = config.recipes.trainer
    if trainer.context_parallel == "auto" or not trainer.context_parallel_fallback:
        return None
    return context_parallel_problem(config, shape, ranks, trainer.context_parallel)


def elastic_degree_problem(config: Config, machines: Machines) -> str | None:
    """Return why an elastic job could not keep the recipe's degree as it grows, or None if it can."""
    trainer = config.recipes.trainer
    degree = trainer.context_parallel
    if degree == "auto" or trainer.context_parallel_fallback or config.recipes.technique.job_kind != "train":
        return None
    fewest, most = config.recipes.node_range
    for nodes in range(fewest + 1, most + 1):
        if (nodes - machines.server_nodes) * machines.devices % degree:
            return (
                f"recipes.trainer.context_parallel={degree} does not divide the processes of {nodes} nodes, which "
                f"this elastic job may get. Choose a divisor of {machines.devices}, or auto."
            )
    return None


def _given_degree(config: Config, shape: ModelShape | None, ranks: int) -> int | None:
    degree = config.recipes.trainer.context_parallel
    return None if degree == "auto" or dropped_degree_problem(config, shape, ranks) else degree


def given_options(config: Config, shape: ModelShape | None, ranks: int) -> MemoryOptions:
    """Return the options with each `auto` off."""
    recipe = config.recipes
    if recipe.technique.job_kind != "train":
        return MemoryOptions()
    return MemoryOptions(
        activation_offload=recipe.training.activation_offload is True and _may_offload(config),
        context_parallel=_given_degree(config, shape, ranks) or 1,
        tiled_mlp=recipe.training.tiled_mlp is True and _may_tile(config),
    )


def further_options(config: Config, shape: ModelShape, ranks: int) -> Iterator[MemoryOptions]:
    """Yield each way to turn on options that a training job has left at `auto`, the cheapest first."""
    training = config.recipes.training
    given = given_options(config, shape, ranks)
    offloads = (
        [False, True] if training.activation_offload == "auto" and _may_offload(config) else [given.activation_offload]
    )
    degrees = [given.context_parallel] if _given_degree(config, shape, ranks) else usable_degrees(config, shape, ranks)
    tilings = [False, True] if training.tiled_mlp == "auto" and _may_tile(config) else [given.tiled_mlp]
    for options in map(MemoryOptions._make, product(offloads, degrees, tilings)):
        if options != given:
            yield options
