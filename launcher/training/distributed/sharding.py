"""FSDP2, and how a rank gets back in step with the others after it runs out of memory within a micro-batch."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.tensor import DTensor

from launcher.planning.execution_plan import ExecutionPlan
from launcher.training.distributed.mesh import ALL_GATHER, REDUCE_SCATTER, Mesh


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a tensor, or all of a plain one. It is detached, and shares the memory."""
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class _CountedCollectives:
    """FSDP's all-gather and reduce-scatter, counted within a micro-batch. The first `skip` of them are not sent."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.count = self.skip = 0

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any) -> Any:
        work = None
        if self.count < self.skip:
            output_tensor.zero_()
        else:
            collective = REDUCE_SCATTER if "op" in options else ALL_GATHER
            work = self._mesh.fsdp_collective(collective, output_tensor, input_tensor, **options)
        self.count += 1
        return work


class Sharding:
    """Applies FSDP to a model, and controls it between micro-batches. It does nothing if the model is not sharded."""

    def __init__(self, root: nn.Module, mesh: Mesh, plan: ExecutionPlan) -> None:
        self._root = root
        self._device_mesh = mesh.fsdp_mesh
        self._collectives = _CountedCollectives(mesh)
        self._precision = MixedPrecisionPolicy(getattr(torch, plan.dtype), torch.float32, cast_forward_inputs=False)
        self._offload = CPUOffloadPolicy(pin_memory=mesh.device.type == "cuda") if plan.cpu_offload else OffloadPolicy()
        self.active = mesh.fsdp_mesh is not None
        self.reduces_once = plan.reduce_once and self.active  # Only in a step's last backward pass.
        self.has_unreduced_gradients = False

    def shard(self, module: nn.Module, ignored: Collection[nn.Parameter] = (), *, keep_dtypes: bool = False) -> None:
        """Apply FSDP to a module. With `keep_dtypes`, weights are gathered as they are stored, byte for byte."""
        if not self.active:
            return
        precision = replace(self._precision, param_dtype=None) if keep_dtypes else self._precision
        options = {"mp_policy": precision, "offload_policy": self._offload, "ignored_params": set(ignored)}
        sharded = fully_shard(module, mesh=self._device_mesh, **cast(Any, options))
        # The loss is normalized over the whole step, so gradients are summed and not averaged.
        sharded.set_force_sum_reduction_for_comms(True)
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_custom_all_gather(cast(Any, self._collectives))
        sharded.set_custom_reduce_scatter(cast(Any, self._collectives))

    def prefetch_in_order(self, blocks: Iterable[nn.Module]) -> None:
        """Queue each block's all-gather before the kernels of the block below it, as FSDP does going backward.

        By default it is queued after them, and overlaps with them only as far as the host is ahead of the GPU.
        """
        for block, following in pairwise(block for block in blocks if isinstance(block, FSDPModule)):
            block.set_modules_to_forward_prefetch([following])

    def count_with(self, other: "Sharding") -> None:
        """Count this model's all-gathers with those of another, in whose micro-batches it runs."""
        self._collectives = other._collectives
        for module in self._root.modules():
            if isinstance(module, FSDPModule):
                module.set_custom_all_gather(cast(Any, self._collectives))

    def begin_micro_batch(self) -> None:
        self._collectives.count = self._collectives.skip = 0

    def enter_root_forward(self) -> None:
        """Make FSDP take all forward passes of blocks, until `reset`, for parts of one forward pass of the root.

        A block that runs by itself makes the all-gather streams wait for the current one. That draws them into a CUDA
        graph's capture, which then fails because nothing waits for them.
        """
        if isinstance(self._root, FSDPModule):
            root_state: Any = self._root._get_fsdp_state()
            root_state._state_ctx.iter_forward_root = root_state

    def prepare_backward(self, *, last: bool) -> None:
        """Tell FSDP whether the next backward pass is the step's last, and so must reduce the gradients."""
        if self.reduces_once and isinstance(self._root, FSDPModule):
            self._root.set_requires_gradient_sync(last)
            self.has_unreduced_gradients |= not last

    def reset(self) -> None:
        """Reshard all modules after a micro-batch that failed or had no backward pass, and keep the gradients.

        It sends no collective. Without it, the next micro-batch would not send the same collectives as all others.
        """
        if not isinstance(self._root, FSDPModule):
            return
        root_state: Any = self._root._get_fsdp_state()
        if root_state._is_root is None:  # No forward pass has begun yet.
            return
        if hasattr(self._root, "reset_iter_state"):
            self._root.reset_iter_state()
        else:
            _reset_before_torch_2_13(root_state)

    def send_missed_collectives(self, run_dummy_batch: Callable[[], object]) -> None:
        """Send the collectives that a failed micro-batch did not reach, because the other ranks wait for them.

        Every micro-batch sends the same ones, whatever its size. The gradients are invalid afterwards.
        """
        if self.active:
            self.reset()
            self._collectives.skip = self._collectives.count
            self._collectives.count = 0
            run_dummy_batch()


def _reset_before_torch_2_13(root_state: Any) -> None:
    """Do what FSDP does at the end of a backward pass, without the gradient reduction.

    This reads FSDP's private state, which no longer changes in these versions. The buffers of the last all-gather and
    reduce-scatter stay: the next micro-batch waits for them and frees them, as it always does.
    """
    for state in root_state._state_ctx.all_states:
        state._training_state = TrainingState.IDLE
        if group := state._fsdp_param_group:
            group.finalize_backward()  # Waits for reductions in flight, and drops a prefetched all-gather.
            group._training_state = TrainingState.IDLE
            group.reshard()
    root_state._comm_ctx.post_forward_order.clear()  # The order in which a backward pass would prefetch.
    root_state._state_ctx.iter_forward_root = None
    root_state._state_ctx.post_backward_final_callback_queued = False
