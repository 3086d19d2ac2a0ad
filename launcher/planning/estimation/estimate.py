"""Estimates one execution plan on given machines: its device memory, its host memory and its step time."""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import inf

from launcher.planning.estimation.allocator import ALLOCATOR_SLACK, GIB
from launcher.planning.estimation.generation import GenerationEstimate, estimate_generation
from launcher.planning.estimation.memory import MemoryModel, Tensors
from launcher.planning.estimation.speed import TYPICAL, SpeedModel
from launcher.planning.estimation.vllm_memory import (
    between_steps,
    colocated_bytes,
    estimate_vllm_generation,
    gathered_bytes,
    offloaded_bytes,
    vllm_engine,
)
from launcher.planning.estimation.workload import JobProfile
from launcher.planning.execution_plan import ExecutionPlan
from launcher.planning.machines import Machines
from launcher.planning.model.weights import FLOAT32, weights_of

MAX_COMFORTABLE_LOAD = 0.9  # An `auto` leaves a tenth of the usable memory free. A fuller GPU is a tight fit.
CHECKPOINT_BYTES = 3 * FLOAT32  # Per trainable parameter: itself and two moments.
# Allowances, not measurements, for what lives outside torch's tensors.
_CUDA_CONTEXT_GIB = 0.5
_NCCL_COMMUNICATOR_GIB = 0.5
_CPU_PROCESS_GIB = 0.5  # Python with torch and transformers.
GPU_PROCESS_GIB = 2.0  # The same with CUDA's libraries, on the host.
_PINNED_ROUNDING = 1.4  # torch rounds each pinned tensor up to a power of two, which adds this much on average.


@dataclass(frozen=True)
class Estimate:
    """What one execution plan needs. A load is the needed over the usable memory, or 0 if that is not known."""

    plan: ExecutionPlan
    tensors: Tensors
    overhead_gib: float
    host_gib: float  # Per node.
    offloaded_activations_gib: float  # Their part of that.
    generation: GenerationEstimate | None
    step_seconds: float
    device_load: float
    host_load: float
    uncached_load: float  # The device's load once the allocator has released its cache.

    @property
    def peak_gib(self) -> float:
        return sum(self.tensors) / GIB + self.overhead_gib

    @property
    def load(self) -> float:
        return max(self.device_load, self.host_load)

    @property
    def fits(self) -> bool:
        return self.load <= 1

    @property
    def has_headroom(self) -> bool:
        return self.load <= MAX_COMFORTABLE_LOAD


def _load(needed: float, usable: float | None) -> float:
    return 0.0 if usable is None else needed / max(usable, 1e-3)


def _outside_torch_gib(machines: Machines, plan: ExecutionPlan) -> float:
    """Return the memory that is no part of torch's allocator, and that the usable memory still includes."""
    if not machines.on_gpu:
        return _CPU_PROCESS_GIB
    communicators = 0
    if machines.ranks > 1:
        communicators = 2 if 1 < plan.shard_size < machines.ranks else 1
    if plan.context_parallel > 1:
        communicators += 1
    if machines.started:  # The job measures its free memory once it has the context and one communicator.
        return _NCCL_COMMUNICATOR_GIB * max(0, communicators - 1)
    return _CUDA_CONTEXT_GIB + _NCCL_COMMUNICATOR_GIB * communicators


def _uncached_gib(tensors: Tensors, outside_gib: float) -> float:
    return sum(tensors) * (1 + ALLOCATOR_SLACK) / GIB + outside_gib


def _device_gib(job: JobProfile, machines: Machines, memory: MemoryModel, peak: Tensors, outside_gib: float) -> float:
    """Return what a process takes when its tensors reach `peak`. It exceeds a GPU only if the job cannot run."""
    if not machines.on_gpu:
        return sum(peak) / GIB + outside_gib
    uncached = _uncached_gib(peak, outside_gib)
    usable = machines.usable_gib or inf
    if not job.workload.trains or uncached > usable:
        return uncached
    cached = memory.reserved() - sum(memory.peak())
    # On a full GPU the allocator releases its cache, and the job goes on.
    return min((sum(peak) + cached) / GIB + outside_gib, usable)


def _host_gib(
    job: JobProfile, machines: Machines, plan: ExecutionPlan, memory: MemoryModel, device_gib: float
) -> float:
    trainable = weights_of(job.shape, job.tuning, plan.compute_bytes).total.trainable / plan.shard_size
    # Every process holds its part of a checkpoint on the host while it resumes, and the first replica while it saves.
    checkpoint = trainable * CHECKPOINT_BYTES
    copies = trainable * FLOAT32 if job.workload.keeps_reference else 0
    if job.has_outer_optimizer:
        copies += 2 * trainable * FLOAT32
    if not machines.on_gpu:
        return machines.devices * (device_gib + (checkpoint + copies) / GIB)
    state = memory.model_state if plan.cpu_offload else Tensors()
    offloaded = (state.weights + state.gradients) * _PINNED_ROUNDING + state.optimizer
    loading = machines.devices * max(checkpoint, memory.largest_read)
    # A checkpoint is copied from the GPU into pinned memory. Offloaded state is on the host already.
    saving = min(machines.devices, plan.shard_size) * checkpoint * (1 if plan.cpu_offload else _PINNED_ROUNDING)
    offloaded += offloaded_bytes(job, machines, plan) * _PINNED_ROUNDING
    offloaded += memory.offloaded_activations
    if job.reference:
        offloaded += job.reference.offloaded_bytes(plan) * _PINNED_ROUNDING
    return machines.devices * (GPU_PROCESS_GIB + (offloaded + copies) / GIB) + max(loading, saving) / GIB


@lru_cache(maxsize=64)
def _cached_memory_model(job: JobProfile, plan: ExecutionPlan, ranks: int, on_gpu: bool) -> MemoryModel:
    return MemoryModel(job, plan, ranks, on_gpu)


def _memory_model(job: JobProfile, machines: Machines, plan: ExecutionPlan) -> MemoryModel:
    """Return the trainer's memory. Plans that differ only in vLLM's settings share one model of it."""
    without_vllm = replace(plan, vllm="none", vllm_tensor_parallel=1, vllm_memory_share=0.0, vllm_sleep=False)
    without_vllm = replace(without_vllm, predicted_peak_memory_gib=None)
    return _cached_memory_model(job, without_vllm, machines.ranks, machines.on_gpu)


def memory_for_vllm(job: JobProfile, machines: Machines, plan: ExecutionPlan) -> float:
    """Return the bytes that a colocated vLLM can take while the GPU keeps its headroom. It may be negative."""
    assert machines.usable_gib
    memory = _memory_model(job, machines, plan)
    outside_gib = _outside_torch_gib(machines, plan)
    trainer_gib = _uncached_gib(between_steps(memory), outside_gib)
    if not plan.vllm_sleep:
        sending = between_steps(memory).plus(communication=gathered_bytes(job, plan))
        training_gib = _device_gib(job, machines, memory, memory.peak(), outside_gib)
        trainer_gib = max(training_gib, _uncached_gib(sending, outside_gib))
    return (MAX_COMFORTABLE_LOAD * machines.usable_gib - trainer_gib) * GIB / (1 + ALLOCATOR_SLACK)


def estimate(job: JobProfile, machines: Machines, plan: ExecutionPlan) -> Estimate:
    memory = _memory_model(job, machines, plan)
    required = expected = memory.peak() if job.workload.trains else Tensors()
    outside_gib = _outside_torch_gib(machines, plan)
    generation: GenerationEstimate | None
    if plan.vllm != "none":
        generation = estimate_vllm_generation(job, machines, plan, memory)
        beside_training = colocated_bytes(machines, plan)
        if plan.vllm_sleep and machines.on_gpu:
            beside_training = vllm_engine(job, machines, plan).kept_asleep
        required = expected = required.plus(generation=beside_training)
    elif generation := estimate_generation(job, machines, plan, memory):
        # Generation grows into the memory that it finds, so only its minimum decides whether the job fits.
        required = max(required, generation.required, key=sum)
        expected = max(expected, generation.expected, key=sum)
    overhead_gib = _device_gib(job, machines, memory, expected, outside_gib) - sum(expected) / GIB
    required_gib = _device_gib(job, machines, memory, required, outside_gib)
    uncached_gib = min(required_gib, _uncached_gib(required, outside_gib))
    if generation and plan.vllm != "none" and machines.on_gpu:
        # The allocator's cache is released before vLLM wakes.
        awake_gib = _uncached_gib(generation.required, outside_gib)
        uncached_gib = max(uncached_gib, awake_gib)
        if awake_gib > required_gib:
            expected = generation.required
            required_gib = awake_gib
            overhead_gib = awake_gib - sum(expected) / GIB
    host_gib = _host_gib(job, machines, plan, memory, required_gib)
    # In the measure that the job records: torch's allocations on a GPU, and the whole process on a CPU.
    predicted_gib = sum(expected) / GIB + (0 if machines.on_gpu else overhead_gib)
    if generation and machines.on_gpu:
        predicted_gib = max(predicted_gib, sum(generation.expected) / GIB)
    return Estimate(
        plan=replace(plan, predicted_peak_memory_gib=round(predicted_gib, 3)),
        tensors=expected,
        overhead_gib=overhead_gib,
        host_gib=host_gib,
        offloaded_activations_gib=machines.devices * memory.offloaded_activations / GIB,
        generation=generation,
        step_seconds=SpeedModel(job, machines, plan, TYPICAL).step_seconds(generation),
        device_load=_load(required_gib, machines.usable_gib),
        host_load=_load(host_gib, machines.usable_host_gib_for(plan)),
        uncached_load=_load(uncached_gib, machines.usable_gib),
    )
