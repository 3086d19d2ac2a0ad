"""One layout on given machines: what it needs of each kind of memory, and whether it has that."""

from dataclasses import dataclass, replace

from launcher.planning.machines import Machines
from launcher.planning.memory import GIB, Choices, Footprint, Task, Tensors
from launcher.planning.speed import TYPICAL, step_seconds
from launcher.planning.weights import FLOAT32, weights_of

HEADROOM = 0.9  # An `auto` leaves a tenth of the usable memory free. A fuller card is a tight fit.
# Allowances, not measurements: what lives on a GPU outside torch's tensors.
_CUDA_CONTEXT_GIB, _NCCL_GIB, ALLOCATOR_SLACK = 0.5, 0.5, 0.03
# Python with torch and transformers; on a GPU, with CUDA's libraries too.
_CPU_PROCESS_GIB, _GPU_PROCESS_GIB = 0.5, 2.0
_PINNED_ROUNDING = 1.4  # torch rounds each pinned tensor up to a power of two, which adds this much on average.
CHECKPOINT_BYTES = 3 * FLOAT32  # For each trained parameter: itself and two moments.


@dataclass(frozen=True)
class Estimate:
    choices: Choices
    tensors: Tensors
    overhead_gib: float
    host_gib: float  # Of one node.
    step_seconds: float
    device_load: float  # Need over usable memory; 0 where that is not known.
    host_load: float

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
        return self.load <= HEADROOM


def _load(needed: float, usable: float | None) -> float:
    return 0.0 if usable is None else needed / max(usable, 1e-3)


def estimate(task: Task, machines: Machines, choices: Choices) -> Estimate:
    footprint = Footprint(task, choices, machines.ranks, machines.on_gpu)
    tensors = footprint.peak()
    tensors_gib = sum(tensors) / GIB
    # Every process holds its part of a checkpoint on the host while it resumes, and the first replica while it saves.
    trained = weights_of(task.shape, task.method, choices.compute_bytes).total.trained
    staged = trained * CHECKPOINT_BYTES / choices.shard_size
    if machines.on_gpu:
        context = _CUDA_CONTEXT_GIB * (not machines.started) + _NCCL_GIB * (machines.ranks > 1)
        overhead, predicted = context + ALLOCATOR_SLACK * tensors_gib, tensors_gib
        state = footprint.state if choices.cpu_offload else Tensors()
        offloaded = (state.weights + state.gradients) * _PINNED_ROUNDING + state.optimizer
        process = _GPU_PROCESS_GIB + (offloaded + max(staged, footprint.largest_read)) / GIB
    else:
        overhead = _CPU_PROCESS_GIB
        predicted = tensors_gib + overhead
        process = predicted + staged / GIB
    host = process * machines.devices
    return Estimate(
        replace(choices, predicted_peak_memory_gib=round(predicted, 3)),
        tensors,
        overhead,
        host,
        step_seconds(task, machines, choices, TYPICAL),
        _load(tensors_gib + overhead, machines.usable_gib),
        _load(host, machines.usable_host_gib),
    )
