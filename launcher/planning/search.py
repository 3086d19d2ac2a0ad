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
from launcher.planning.long_context import MemoryOptions, further_options, given_options
from launcher.planning.machines import Machines, free_host_gib, scheduler_limit_gib
from launcher.planning.model.shape import CannotEstimate
from launcher.planning.vllm_choice import chose_vllm_before_seeing_images, reason_for_built_in, vllm_obstacle
from launcher.planning.vllm_sizing import server_tensor_parallel, size_vllm
from launcher.recipe.schema import Config, Recipe
from launcher.recipe.schema.recipe import recovers_in_memory
from launcher.recipe.schema.techniques.base import RolloutProfile
from launcher.recipe.schema.techniques.rollouts import DEFAULT_VLLM_MEMORY_SHARE
from launcher.support.errors import Refusal

if TYPE_CHECKING:
    from launcher.data.examples import DataProfile

_GPU_MICRO_BATCH_TOKENS = (1024, 2048, 4096, 8192, 16384)
_CPU_MICRO_BATCH_TOKENS = (1024, 512, 256)
_FALLBACK_MICRO_BATCH_TOKENS = 4096
_SPEED_TOLERANCE = 1.02  # The speed model cannot tell closer plans apart, so the simpler one wins.
_MIN_CHECKPOINTING_SPEEDUP = 1.1
_MIN_OPTION_SPEEDUP = 1.1  # For dearer long-context options to replace cheaper ones that have room too.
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


def _candidates(
    recipe: Recipe, machines: Machines, gpu_tokens: Sequence[int], options: MemoryOptions
) -> Iterator[ExecutionPlan]:
    """Yield every plan with these options that keeps the user's own settings, the simplest first."""
    training = recipe.training
    on_gpu = machines.on_gpu

    def values(setting: Any, if_auto: Sequence[Any]) -> Sequence[Any]:
        return if_auto if setting == "auto" else [setting]

    for cpu_offload, (strategy, shard_size), checkpointing, tokens, dtype in product(
        values(training.cpu_offload, [False, True] if on_gpu else [False]),
        _parallelisms(recipe, machines),
        values(training.activation_checkpointing, [True] if options.activation_offload else [False, True]),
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
                tiled_mlp=options.tiled_mlp,
                activation_offload=options.activation_offload,
                context_parallel=options.context_parallel,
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
    groups = plan.data_parallel(machines.ranks)
    micro_batches, _ = job.workload.busiest_rank(groups, plan.micro_batch_tokens if job.shape.packs else None)
    may_help = option.has_headroom and plan.shard_size > 1 and not plan.cpu_offload and micro_batches > 1
    if may_help and (once := estimate(job, machines, replace(plan, reduce_once=True))).has_headroom:
        yield once


def _plans(recipe: Recipe, job: JobProfile, machines: Machines, options: MemoryOptions) -> list[ExecutionPlan]:
    # A limit below the longest example would save nothing.
    limits = (limit * options.context_parallel for limit in _GPU_MICRO_BATCH_TOKENS)
    return list(
        _candidates(recipe, machines, sorted({max(limit, job.workload.max_length) for limit in limits}), options)
    )


def _estimates(job: JobProfile, machines: Machines, plans: Sequence[ExecutionPlan]) -> dict[ExecutionPlan, Estimate]:
    return {
        plan: estimate(job, machines, size_vllm(job, machines, plan))
        for training_plan in plans
        for plan in _with_vllm(training_plan, job.workload.rollouts, on_gpu=machines.on_gpu)
    }


def estimate_candidates(recipe: Recipe, job: JobProfile, machines: Machines, options: MemoryOptions) -> list[Estimate]:
    estimates = _estimates(job, machines, _plans(recipe, job, machines, options))
    found: list[Estimate] = []
    for plan, option in estimates.items():
        found += _variants(job, machines, option, estimates.get(replace(plan, activation_checkpointing=False)))
    return found


def _smallest(options: Sequence[Estimate]) -> Estimate:
    return min(options, key=lambda option: (option.load, sum(option.tensors)))


def _lacks_only_cache(option: Estimate) -> bool:
    """Tell whether there is headroom once the allocator has released its cache, as it does on a full GPU."""
    return max(option.uncached_load, option.host_load) <= MAX_COMFORTABLE_LOAD


def best_of(options: Sequence[Estimate]) -> Estimate:
    """Return the fastest option with headroom, or else the one that comes closest to having it."""
    roomy = [option for option in options if option.has_headroom]
    if not roomy:
        return _smallest(options)
    # Offload has costs that the speed model does not see, so it is used only where nothing else has room.
    on_device = [option for option in options if not option.plan.cpu_offload]
    if roomy_on_device := [option for option in on_device if option.has_headroom]:
        roomy = roomy_on_device
    elif tight := [each for each in on_device if _lacks_only_cache(each)]:
        return _smallest(tight)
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


def _leanest(
    recipe: Recipe, job: JobProfile, machines: Machines, options: MemoryOptions, *, cpu_offload: bool
) -> Estimate:
    """Estimate the plan with these options that shards and recomputes the most, on the smallest micro-batches."""
    plan = max(
        _plans(recipe, job, machines, options),
        key=lambda plan: (
            plan.cpu_offload == cpu_offload,
            plan.shard_size,
            plan.activation_checkpointing,
            -plan.micro_batch_tokens,
        ),
    )
    return best_of(list(_estimates(job, machines, [plan]).values()))


def _cheapest_with_room(estimates: dict[MemoryOptions, Estimate]) -> MemoryOptions:
    """Return the first options that leave headroom, unless later ones are clearly faster; or else the nearest to it."""
    roomy = [options for options, each in estimates.items() if each.has_headroom]
    roomy = roomy or [options for options, each in estimates.items() if _lacks_only_cache(each)]
    if not roomy:
        return min(estimates, key=lambda options: estimates[options].load)
    chosen = roomy[0]
    for options in roomy:
        if estimates[options].step_seconds * _MIN_OPTION_SPEEDUP < estimates[chosen].step_seconds:
            chosen = options
    return chosen


def _with_further_options(config: Config, job: JobProfile, machines: Machines, plain: Search) -> Search:
    """Add tiling, context parallelism or activation offload where the job needs them. They come before CPU offload."""
    recipe = config.recipes
    is_long = job.workload.is_long
    may_avoid_offload = plain.best.plan.cpu_offload and recipe.training.cpu_offload == "auto"
    has_room = plain.best.has_headroom and not may_avoid_offload if is_long else plain.best.fits
    if has_room or not (machines.on_gpu and job.workload.trains):
        return plain
    further = list(further_options(config, job.shape, machines.ranks))
    found = plain
    for cpu_offload in dict.fromkeys(each.plan.cpu_offload for each in plain.candidates) if further else ():
        if cpu_offload and may_avoid_offload and found.best.has_headroom:
            break
        tried = further
        if _leanest(recipe, job, machines, further[-1], cpu_offload=cpu_offload).uncached_load > 1:
            tried = further[-1:] if is_long else []  # None can fit. A long job's refusal shows the nearest.
        estimates = {each: _leanest(recipe, job, machines, each, cpu_offload=cpu_offload) for each in tried}
        if not estimates:
            continue
        candidates = estimate_candidates(recipe, job, machines, _cheapest_with_room(estimates))
        best = best_of([found.best, *(each for each in candidates if each.plan.cpu_offload == cpu_offload)])
        if best is not found.best and (is_long or best.has_headroom):
            found = Search(best, candidates)
        if not found.best.plan.cpu_offload and _lacks_only_cache(found.best):
            break
    return found


def _search_with(config: Config, job: JobProfile, machines: Machines, **rollout_settings: Any) -> Search:
    if job.workload.rollouts and rollout_settings:
        job = replace(job, workload=replace(job.workload, rollouts=replace(job.workload.rollouts, **rollout_settings)))
    options = given_options(config, job.shape, machines.ranks)
    candidates = estimate_candidates(config.recipes, job, machines, options)
    return _with_further_options(config, job, machines, Search(best_of(candidates), candidates))


def _server_size(config: Config, machines: Machines) -> int:
    """Return the tensor-parallel size that the job's nodes will find for their servers."""
    gpu_count = machines.split.devices if machines.on_gpu else 0
    gpu_mib = machines.gpu_capacity_mib or machines.node.gpu_memory_mib
    return server_tensor_parallel(config, replace(machines.node, gpu_count=gpu_count, gpu_memory_mib=gpu_mib))


def search(config: Config, job: JobProfile, machines: Machines) -> Search:
    """Find the best plan. Under `vllm=auto`, the best one with each generator is found first."""
    rollouts = job.workload.rollouts
    if rollouts and rollouts.starts_servers:
        return _search_with(config, job, machines, vllm_tensor_parallel=_server_size(config, machines))
    if not (rollouts and (rollouts.vllm == "auto" or chose_vllm_before_seeing_images(config, job.shape))):
        return _search_with(config, job, machines)
    built_in = _search_with(config, job, machines, vllm="none")
    if reason := vllm_obstacle(config, job, machines):
        return replace(built_in, built_in_reason=reason)
    colocated = _search_with(config, job, machines, vllm="colocate")
    if reason := reason_for_built_in(job, machines, built_in.best, colocated.best):
        return replace(built_in, built_in_reason=reason)
    return colocated


def fallback_plan(config: Config, machines: Machines) -> ExecutionPlan:
    """Return the plan for a job whose memory cannot be predicted. On GPUs, it shards and checkpoints activations."""
    given = given_options(config, None, machines.ranks)
    options = list(_candidates(config.recipes, machines, [_FALLBACK_MICRO_BATCH_TOKENS], given))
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
    host_gib = node.host_ram_gib or free_host_gib() + devices * GPU_PROCESS_GIB
    machines = Machines(
        node,
        nodes,
        devices,
        free=True,
        started=True,
        server_nodes=split.server_nodes,
        server_gpus=split.server_gpus,
        gpu_capacity_mib=gpu_capacity_mib,
        host_limit_gib=min(host_gib, scheduler_limit_gib(config) or host_gib),
    )
    try:
        job = job_profile(config, data)
    except CannotEstimate:
        return fallback_plan(config, machines)
    best = search(config, job, machines).best
    if not best.fits:  # The job may have been forced. It then has a chance with too little host memory, and none else.
        best = search(config, job, replace(machines, host_limit_gib=None)).best
    return best.plan
