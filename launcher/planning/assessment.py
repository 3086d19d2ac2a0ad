"""Assesses one config on one set of machines: the execution plan that it would use, and whether it would run."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from launcher.planning.context_parallel import context_parallel_problem
from launcher.planning.device_split import split_devices
from launcher.planning.estimation.estimate import Estimate, estimate
from launcher.planning.estimation.kernels import forward_cost
from launcher.planning.estimation.speed import FAST, SLOW, SpeedModel, peak_tflops
from launcher.planning.estimation.workload import JobProfile, job_profile
from launcher.planning.execution_plan import ExecutionPlan
from launcher.planning.hardware import Instance, gpu_specs, instance_for
from launcher.planning.job_constants import MIN_FP8_CAPABILITY
from launcher.planning.long_context import elastic_degree_problem
from launcher.planning.machines import Machines, machines_for
from launcher.planning.model.shape import CannotEstimate, Recurrent
from launcher.planning.model.weights import CONVOLUTION, ROUTERS, is_norm
from launcher.planning.search import fallback_plan, search
from launcher.planning.vllm_choice import vllm_problems
from launcher.recipe.schema import Config
from launcher.recipe.schema.config import spare_nodes
from launcher.recipe.schema.model import ALL_LINEAR, VOCABULARY_LAYERS, usual_name
from launcher.recipe.schema.recipe import replica_count
from launcher.support.errors import did_you_mean

if TYPE_CHECKING:
    from launcher.data.examples import DataProfile

Range = tuple[float, float]  # The least and the most.


def target_module_problems(job: JobProfile) -> list[str]:
    """Return a message for each entry of `target_modules` that names no layer of the model."""
    linears = {linear.name for block in job.shape.block_counts for linear in block.linears if not linear.skipped}
    names = sorted(linears | VOCABULARY_LAYERS)
    return [
        f"recipes.tuning.target_modules: no layer {target!r} takes an adapter.{did_you_mean(target, names, limit=1)} "
        f"This model has {', '.join(names)}."
        for target in job.tuning.targets
        if not job.tuning.full and usual_name(target) not in (ALL_LINEAR, *names)
    ]


def saved_module_problems(job: JobProfile) -> list[str]:
    """Return a message for each entry of `modules_to_save` that cannot be trained. The job checks norms' names."""
    paths = {linear.path for block in job.shape.block_counts for linear in block.linears}
    in_blocks = {part for path in paths for part in path.split(".")}
    names = sorted(in_blocks | VOCABULARY_LAYERS | job.shape.root_modules.keys())
    if any(isinstance(layer, Recurrent) for block in job.shape.block_counts for layer in block.sublayers):
        names.append(CONVOLUTION)
    problems = []
    for name in map(usual_name, () if job.tuning.full else job.tuning.modules_to_save):
        if job.shape.quantization and name in in_blocks:
            problems.append(f"recipes.tuning.modules_to_save: {name} is quantized, so it cannot be trained. Remove it.")
        elif name not in (*names, *ROUTERS) and not is_norm(name):
            problems.append(
                f"recipes.tuning.modules_to_save: there is no module {name!r} to train."
                f"{did_you_mean(name, names, limit=1)} This model has {', '.join(names)}, and its norms."
            )
    return problems


@dataclass(frozen=True)
class Assessment:
    """The planner's verdict on a job. It has no `job` and no `estimate` if the planner cannot model the job."""

    config: Config
    data: "DataProfile | None"
    machines: Machines
    plan: ExecutionPlan
    job: JobProfile | None = None
    estimate: Estimate | None = None
    candidates: tuple[Estimate, ...] = ()
    unchecked_reason: str | None = None  # Why memory could not be checked.
    vocabulary_problems: tuple[str, ...] = ()  # No other hardware changes them, so `assess` does not look for them.
    built_in_reason: str | None = None  # Why `vllm=auto` did not choose vLLM.

    @property
    def device_name(self) -> str:
        return (self.machines.node.gpu or "GPU") if self.machines.on_gpu else "process"

    @property
    def replicas(self) -> int:
        """The copies of the model: DiLoCo's jobs, or else the groups of ranks that each hold all of it."""
        if self.config.recipes.trainer.strategy == "diloco":
            return self.config.recipes.diloco.replicas
        return self.machines.ranks // self.plan.shard_size

    @property
    def tuning_problems(self) -> list[str]:
        """The reasons why the job would not run on any hardware."""
        of_modules = [*target_module_problems(self.job), *saved_module_problems(self.job)] if self.job else []
        return [*of_modules, *self.vocabulary_problems]

    def _setting_problems(self) -> Iterator[str]:
        machines = self.machines
        yield from self.tuning_problems
        split = split_devices(self.config.recipes, machines.node.gpu_count)
        if 0 < machines.node.gpu_count < split.devices:
            yield f"recipes.trainer.devices is {split.devices}, but a node has {machines.node.gpu_count} GPUs."
        if split.has_servers:
            yield from split.problems(self.plan.vllm_tensor_parallel)
        if machines.ranks % self.plan.shard_size:
            yield f"recipes.trainer.shard_size: {self.plan.shard_size} does not divide the {machines.ranks} processes."
        shape = self.job.shape if self.job else None
        problem = context_parallel_problem(self.config, shape, machines.ranks, self.plan.context_parallel)
        if problem := problem or elastic_degree_problem(self.config, machines):
            yield problem
        recipe = self.config.recipes
        uses_fp8 = recipe.training.fp8 and recipe.technique.job_kind == "train"
        if uses_fp8 and machines.on_gpu and gpu_specs(machines.node.gpu).is_older_than(MIN_FP8_CAPABILITY):
            needs = "recipes.training.fp8 needs a GPU of compute capability 9.0, such as the H100"
            yield f"{needs}, and the {machines.node.gpu} is not one. Remove the key, or use another instance type."
        if self.job is None:
            return
        if uses_fp8 and self.job.shape.quantization:
            yield f"recipes.training.fp8 does not apply to weights in {self.job.shape.quantization.method}. Remove it."
        elif uses_fp8 and not forward_cost(self.job.shape, self.job.tuning, length=1, fp8=True).fp8_flops:
            yield "recipes.training.fp8: this model has no linear layer large enough for it. Remove it."
        if (quantization := self.job.shape.quantization) and self.config.recipes.tuning.method != "lora":
            yield f"The model is already quantized ({quantization.method}), so it trains with tuning=lora only."
        yield from vllm_problems(self.job, machines, self.plan)

    @property
    def problems(self) -> list[str]:
        """The reasons why the job would not run."""
        found = list(self._setting_problems())
        available = "free now" if self.machines.free else "usable"
        if self.estimate and self.estimate.device_load > 1:
            found.append(
                f"The job does not fit: it needs {self.estimate.peak_gib:,.1f} GiB per {self.device_name}, and "
                f"{self.machines.usable_gib:,.1f} GiB is {available}."
            )
        elif self.estimate and self.estimate.host_load > 1:
            offload = " with CPU offload" if self.plan.cpu_offload else ""
            if self.plan.activation_offload:
                offload += f" ({self.estimate.offloaded_activations_gib:,.0f} of them for offloaded activations)"
            found.append(
                f"The job does not fit in host memory: it needs {self.estimate.host_gib:,.0f} GiB per node{offload}, "
                f"and {self.machines.usable_host_gib_for(self.plan):,.0f} GiB is {available}."
            )
        return found

    @property
    def fits(self) -> bool | None:
        """Whether the job would run, or None if the planner cannot tell."""
        if self.problems:
            return False
        return None if self.unchecked_reason else True

    @property
    def needs_offload(self) -> bool:
        """Whether the plan uses CPU offload that the user did not ask for."""
        return self.plan.cpu_offload and self.config.recipes.training.cpu_offload == "auto"

    @property
    def is_comfortable(self) -> bool:
        return bool(self.fits and self.estimate and self.estimate.has_headroom and not self.needs_offload)

    def _speed_models(self) -> tuple[SpeedModel, SpeedModel] | None:
        """Return the fast and the slow scenario, or None if the job does not fit or the hardware's speed is unknown."""
        if not (self.job and peak_tflops(self.machines, self.plan)) or self.fits is False:
            return None
        return SpeedModel(self.job, self.machines, self.plan, FAST), SpeedModel(
            self.job, self.machines, self.plan, SLOW
        )

    @property
    def hours(self) -> Range | None:
        """The job's duration. It is None without the data's size or the hardware's speed."""
        steps = self.job.workload.steps if self.job else None
        if steps is None or not (self.estimate and (models := self._speed_models())):
            return None
        fast, slow = models
        return fast.hours(steps, self.estimate.generation), slow.hours(steps, self.estimate.generation)

    @property
    def tokens_per_second(self) -> Range | None:
        """The speed of training, per process."""
        if not (self.job and self.job.workload.trains and self.estimate and (models := self._speed_models())):
            return None
        fast, slow = models
        return slow.tokens_per_second(self.estimate.generation), fast.tokens_per_second(self.estimate.generation)

    @property
    def longest_micro_batch_minutes(self) -> Range | None:
        """The time of the longest example on GPUs. It is None if the examples are short, or the speed is unknown."""
        if not (self.job and self.job.workload.is_long and self.machines.on_gpu and (models := self._speed_models())):
            return None
        fast, slow = (model.example_seconds(self.job.workload.max_length) / 60 for model in models)
        return fast, slow

    @property
    def usd_per_hour(self) -> float | None:
        price = self.machines.node.usd_per_hour
        jobs = 1 if self.machines.free else replica_count(self.config.recipes)  # Local replicas share one machine.
        return None if price is None else price * (self.machines.split.nodes + spare_nodes(self.config)) * jobs

    @property
    def usd(self) -> Range | None:
        hours = self.hours
        price = self.usd_per_hour
        return None if hours is None or price is None else (hours[0] * price, hours[1] * price)


def assess(config: Config, data: "DataProfile | None", here: Instance | None = None) -> Assessment:
    """Assess a job on `here`, a machine with its free memory, or else on the config's instance type."""
    recipe = config.recipes
    node = here or instance_for(config)
    machines = machines_for(config, node, free=here is not None)
    fallback = Assessment(config, data, machines, fallback_plan(config, machines))
    if recipe.technique.job_kind == "script":
        return replace(fallback, unchecked_reason="the job is your own script")
    try:
        job = job_profile(config, data)
    except CannotEstimate as reason:
        return replace(fallback, unchecked_reason=f"the planner cannot model {recipe.model.name_or_path}, as {reason}")
    if machines.usable_gib is None:
        chosen = estimate(job, machines, fallback.plan)
        key = "hardware.gpu_memory_mib" if machines.on_gpu else "hardware.host_ram_gib"
        return Assessment(config, data, machines, chosen.plan, job, chosen, unchecked_reason=f"{key} is not known")
    found = search(config, job, machines)
    chosen = found.best
    candidates = tuple(found.candidates)
    return Assessment(
        config, data, machines, chosen.plan, job, chosen, candidates, built_in_reason=found.built_in_reason
    )
