"""Searches for the best execution plan. This is the one place where each `auto` becomes a value."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import TYPE_CHECKING, Any, Literal

from launcher.planning.device_split import split_devices
from launcher.planning.estimation.estimate import GPU_PROCESS_GIB, MAX_COMFORTABLE_LOAD, Estimate, estimate
from launcher.planning.estimation.workload import JobProfile, job_profile
from launcher.planning.execution_plan import ExecutionPlan
from launcher.planning.hardware import Instance, instance_for
from launcher.planning.machines import Machines, free_host_gib
from launcher.planning.model.shape import CannotEstimate
from launcher.planning.vllm_choice import reason_for_built_in, vllm_obstacle
from launcher.planning.vllm_sizing import server_tensor_parallel, size_vllm
from launcher.recipe.schema import Config, Recipe
from launcher.recipe.schema.recipe import recovers_in_memory
from launcher.recipe.schema.techniques.base import RolloutProfile
from launcher.recipe.schema.techniques.grpo import DEFAULT_VLLM_MEMORY_SHARE
from launcher.support.errors import Refusal

if TYPE_CHECKING:
    from launcher.data.examples import DataProfile

_GPU_MICRO_BATCH_TOKENS = (1024, 2048, 4096, 8192, 16384)
_CPU_MICRO_BATCH_TOKENS = (1024, 512, 256)
_FALLBACK_MICRO_BATCH_TOKENS = 4096
_SPEED_TOLERANCE = 1.02  # The speed model cannot tell closer plans apart, so the simpler one wins.
_MIN_CHECKPOINTING_SPEEDUP = 1.1
_Parallelism = tuple[Literal["ddp", "fsdp", "hsdp"], int]  # A strategy and its shard size.


def _replicated_parallelisms(recipe: Recipe, machines: Machines) -> list[_Parallelism]:
    """List those that keep two copies of the model, as checkpointless recovery needs.

    The list is empty if recovery is off, or if the user's settings or a single process rule them out.
    """
    trainer = recipe.trainer
    ranks = machines.ranks
    size_is_fixed = trainer.strategy == "hsdp" and trainer.shard_size != "auto"
    if not recovers_in_memory(recipe) or ranks == 1 or trainer.strategy not in ("auto", "hsdp") or size_is_fixed:
        return []
    # Whole nodes, so that the loss of one touches one replica; or parts of the only node.
    unit = machines.devices if machines.nodes > 1 else 1
    sizes = [size for size in range(unit, ranks // 2 + 1, unit) if ranks % size == 0]
    if trainer.strategy == "hsdp":
        return [("hsdp", size) for size in sizes if size > 1 or sizes == [1]]
    # HSDP in groups of one is DDP, except that it allows CPU offload, which goes through FSDP.
    return [("ddp", 1), *(("hsdp", size) for size in sizes)]


def _parallelisms(recipe: Recipe, machines: Machines) -> list[_Parallelism]:
    if replicated := _replicated_parallelisms(recipe, machines):
        return replicated
    trainer = recipe.trainer
    if trainer.strategy == "hsdp":
        return [("hsdp", machines.devices if trainer.shard_size == "auto" else trainer.shard_size)]
    sizes = [nodes * machines.devices for nodes in range(1, machines.nodes) if machines.nodes % nodes == 0]
    every: list[_Parallelism] = [("ddp", 1), *(("hsdp", size) for size in sizes if size > 1), ("fsdp", machines.ranks)]
    return [(strategy, size) for strategy, size in every if trainer.strategy in ("auto", "diloco", strategy)]


def _candidates(recipe: Recipe, machines: Machines, gpu_tokens: Sequence[int]) -> Iterator[ExecutionPlan]:
    """Yield every plan that keeps the user's own settings, the simplest first."""
    training = recipe.training
    on_gpu = machines.on_gpu

    def values(setting: Any, if_auto: Sequence[Any]) -> Sequence[Any]:
        return if_auto if setting == "auto" else [setting]

    for cpu_offload, (strategy, shard_size), checkpointing, tokens, dtype in product(
        values(training.cpu_offload, [False, True] if on_gpu else [False]),
        _parallelisms(recipe, machines),
        values(training.activation_checkpointing, [False, True]),
        values(training.micro_batch_tokens, gpu_tokens if on_gpu else _CPU_MICRO_BATCH_TOKENS),
        values(recipe.model.dtype, ["bfloat16" if on_gpu else "float32"]),
    ):
        if not (cpu_offload and strategy == "ddp"):
            yield ExecutionPlan(
                strategy=strategy,
                shard_size=shard_size,
                dtype=dtype,
                micro_batch_tokens=tokens,
                activation_checkpointing=checkpointing,
                cpu_offload=cpu_offload,
                logit_chunk_tokens=1024 if on_gpu else 256,
                share_prefixes=training.share_prefixes,
                tiled_mlp=training.tiled_mlp is True,
                activation_offload=training.activation_offload is True and checkpointing,
                context_parallel=1 if recipe.trainer.context_parallel == "auto" else recipe.trainer.context_parallel,
            )


def _with_vllm(plan: ExecutionPlan, rollouts: RolloutProfile | None, *, on_gpu: bool) -> list[ExecutionPlan]:
    """Return the plan with the user's settings for vLLM: awake and then asleep, if that is left to the planner."""
    if not (rollouts and rollouts.requires_vllm):
        return [plan]
    plan = replace(plan, vllm_tensor_parallel=rollouts.vllm_tensor_parallel or 1)
    if rollouts.vllm == "server":
        return [replace(plan, vllm="server")]
    plan = replace(plan, vllm="colocate", vllm_memory_share=rollouts.vllm_memory_share or DEFAULT_VLLM_MEMORY_SHARE)
    if rollouts.vllm_sleep is not None:
        return [replace(plan, vllm_sleep=rollouts.vllm_sleep)]
    return [plan, replace(plan, vllm_sleep=True)] if on_gpu else [plan]


def _fewest_checkpointed_layers(job: JobProfile, machines: Machines, all_layers: Estimate) -> Estimate:
    """Checkpoint only as many layers as headroom needs. Memory falls with each layer, so bisection finds them."""
    layers = len(job.shape.blocks)

    @cache
    def with_layers(count: int) -> Estimate:
        return estimate(job, machines, replace(all_layers.plan, checkpointed_layers=count))

    fewest = bisect_left(range(layers), True, lo=1, key=lambda count: with_layers(count).has_headroom)
    return with_layers(fewest) if fewest < layers else all_layers


def _variants(job: JobProfile, machines: Machines, option: Estimate, unchecked: Estimate | None) -> Iterator[Estimate]:
    """Yield what a plan's spare memory buys: fewer checkpointed layers, and one reduce-scatter per step.

    `unchecked` is the same plan without activation checkpointing, if the user allows that.
    """
    plan = option.plan
    if option.has_headroom and unchecked and not unchecked.has_headroom:
        yield _fewest_checkpointed_layers(job, machines, option)
    else:
        yield option
    micro_batches, _ = job.workload.busiest_rank(machines.ranks, plan.micro_batch_tokens if job.shape.packs else None)
    may_help = option.has_headroom and plan.shard_size > 1 and not plan.cpu_offload and micro_batches > 1
    if may_help and (once := estimate(job, machines, replace(plan, reduce_once=True))).has_headroom:
        yield once


def estimate_candidates(recipe: Recipe, job: JobProfile, machines: Machines) -> list[Estimate]:
    # A limit below the longest example would save nothing.
    tokens = sorted({max(limit, job.workload.max_length) for limit in _GPU_MICRO_BATCH_TOKENS})
    plans = _candidates(recipe, machines, tokens)
    estimates = {
        plan: estimate(job, machines, size_vllm(job, machines, plan))
        for training_plan in plans
        for plan in _with_vllm(training_plan, job.workload.rollouts, on_gpu=machines.on_gpu)
    }
    found: list[Estimate] = []
    for plan, option in estimates.items():
        found += _variants(job, machines, option, estimates.get(replace(plan, activation_checkpointing=False)))
    return found


def _smallest(options: Sequence[Estimate]) -> Estimate:
    return min(options, key=lambda option: (option.load, sum(option.tensors)))


def best_of(options: Sequence[Estimate]) -> Estimate:
    """Return the fastest option with headroom, or else the one that comes closest to having it."""
    roomy = [option for option in options if option.has_headroom]
    if not roomy:
        return _smallest(options)
    # Offload has costs that the speed model does not see, so it is used only where nothing else has room.
    on_device = [option for option in options if not option.plan.cpu_offload]
    if roomy_on_device := [option for option in on_device if option.has_headroom]:
        roomy = roomy_on_device
    elif tight := [each for each in on_device if max(each.uncached_load, each.host_load) <= MAX_COMFORTABLE_LOAD]:
        return _smallest(tight)  # Only the allocator's cache lacks room, and a full GPU releases that.
    fastest = min(option.step_seconds for option in roomy)
    # The cost of recomputing is certain, while the gain from the larger micro-batches that it allows is assumed.
    plain = [option for option in roomy if not option.plan.activation_checkpointing]
    if any(option.step_seconds <= fastest * _MIN_CHECKPOINTING_SPEEDUP for option in plain):
        roomy = plain
        fastest = min(option.step_seconds for option in plain)
    return next(option for option in roomy if option.step_seconds <= fastest * _SPEED_TOLERANCE)


@dataclass(frozen=True)
class Search:
    """The plan that the planner chose, and the others with the same generator."""

    best: Estimate
    candidates: list[Estimate]
    built_in_reason: str | None = None  # Why `vllm=auto` did not choose vLLM.


def _search_with(recipe: Recipe, job: JobProfile, machines: Machines, **rollout_settings: Any) -> Search:
    if job.workload.rollouts and rollout_settings:
        job = replace(job, workload=replace(job.workload, rollouts=replace(job.workload.rollouts, **rollout_settings)))
    candidates = estimate_candidates(recipe, job, machines)
    return Search(best_of(candidates), candidates)


def _server_size(config: Config, machines: Machines) -> int:
    """Return the tensor-parallel size that the job's nodes will find for their servers."""
    gpu_count = machines.split.devices if machines.on_gpu else 0
    gpu_mib = machines.gpu_capacity_mib or machines.node.gpu_memory_mib
    return server_tensor_parallel(config, replace(machines.node, gpu_count=gpu_count, gpu_memory_mib=gpu_mib))


def search(config: Config, job: JobProfile, machines: Machines) -> Search:
    """Find the best plan. Under `vllm=auto`, the best one with each generator is found first."""
    recipe = config.recipes
    rollouts = job.workload.rollouts
    if rollouts and rollouts.starts_servers:
        return _search_with(recipe, job, machines, vllm_tensor_parallel=_server_size(config, machines))
    if not (rollouts and rollouts.vllm == "auto"):
        return _search_with(recipe, job, machines)
    built_in = _search_with(recipe, job, machines, vllm="none")
    if reason := vllm_obstacle(config, job, machines):
        return replace(built_in, built_in_reason=reason)
    colocated = _search_with(recipe, job, machines, vllm="colocate")
    if reason := reason_for_built_in(job, machines, built_in.best, colocated.best):
        return replace(built_in, built_in_reason=reason)
    return colocated


def fallback_plan(config: Config, machines: Machines) -> ExecutionPlan:
    """Return the plan for a job whose memory cannot be predicted. On GPUs, it shards and checkpoints activations."""
    options = list(_candidates(config.recipes, machines, [_FALLBACK_MICRO_BATCH_TOKENS]))
    plan = options[0]
    if machines.on_gpu:
        plan = max(options, key=lambda plan: (not plan.cpu_offload, plan.shard_size, plan.activation_checkpointing))
    rollouts = config.recipes.technique.compute_profile().rollouts
    if rollouts and rollouts.starts_servers:
        rollouts = replace(rollouts, vllm_tensor_parallel=_server_size(config, machines))
    return _with_vllm(plan, rollouts, on_gpu=machines.on_gpu)[0]


def choose_plan(
    config: Config,
    node: Instance,
    nodes: int,
    devices: int,
    data: "DataProfile | None",
    gpu_capacity_mib: int | None = None,
) -> ExecutionPlan:
    """Choose a running job's plan. `node` has the GPU memory that is free beside the context and one communicator.

    `nodes` and `devices` are those that train.
    """
    rollouts = config.recipes.technique.compute_profile().rollouts
    # Every worker is running by now, so the host's free memory says little about a node with GPUs.
    node = replace(node, host_ram_gib=node.host_ram_gib or (None if node.gpu_count else free_host_gib()))
    if node.host_ram_gib is None and rollouts and rollouts.vllm in ("auto", "colocate"):  # vLLM may sleep there.
        node = replace(node, host_ram_gib=free_host_gib() + devices * GPU_PROCESS_GIB)
    with suppress(Refusal):  # The instance type may be unknown.
        node = replace(node, efa_interfaces=node.efa_interfaces or instance_for(config).efa_interfaces)
    split = split_devices(config.recipes, node.gpu_count)
    machines = Machines(
        node,
        nodes,
        devices,
        free=True,
        started=True,
        server_nodes=split.server_nodes,
        server_gpus=split.server_gpus,
        gpu_capacity_mib=gpu_capacity_mib,
    )
    try:
        job = job_profile(config, data)
    except CannotEstimate:
        return fallback_plan(config, machines)
    return search(config, job, machines).best.plan
