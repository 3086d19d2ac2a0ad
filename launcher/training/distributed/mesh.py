"""A worker's device and process groups, and the collectives that the rest of the job sends through them."""

import math
import os
import resource
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from launcher.planning.job_constants import ALL_REDUCE_BUCKET_ELEMENTS
from launcher.training.distributed.parallel_dims import ParallelDims, RankInfo
from launcher.training.distributed.serialization import all_gather_values, broadcast_value

Value = TypeVar("Value")
# torch 2.13 renamed these.
ALL_GATHER = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def bucket_slices(tensors: Sequence[torch.Tensor]) -> Iterator[slice]:
    """Divide a list of tensors into the buckets that are all-reduced together."""
    start = size = 0
    for index, tensor in enumerate(tensors):
        if size and size + tensor.numel() > ALL_REDUCE_BUCKET_ELEMENTS:
            yield slice(start, index)
            start = index
            size = 0
        size += tensor.numel()
    if size:
        yield slice(start, len(tensors))


class Mesh:
    """The ranks of a job, on the axes `dp_replicate`, `dp_shard` and `cp`.

    All ranks call each collective together. Those on scalars and objects run on the host, so they wait for no GPU.
    """

    builds_together = True  # Whether the other ranks are sure to build their models while this one does.

    def __init__(self, rank_info: RankInfo, timeout: timedelta) -> None:
        self.rank_info = rank_info
        self.rank = rank_info.rank
        self.world_size = rank_info.world_size
        self._timeout = timeout
        self.device = torch.device("cuda", rank_info.local_rank) if torch.cuda.is_available() else torch.device("cpu")
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            # cuDNN builds an attention graph for each new shape, and nearly every example has its own length.
            torch.backends.cuda.enable_cudnn_sdp(False)
            # By default NCCL allocates an algorithm's buffers at its first use, when the GPU may be full.
            os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
        self.dims = ParallelDims.for_world(self.world_size)  # Until `create_groups` is called.
        self.fsdp_mesh: DeviceMesh | None = None  # The `dp_shard` axis, if FSDP is used.
        self.checkpoint_mesh: DeviceMesh | None = None  # The same ranks on the host, for saving in the background.
        self._replicate_group: Any = None
        self._cp_group: Any = None
        self._cp_host_group: Any = None
        self._world_group: Any = None  # For tensors on the device. The default group carries host tensors only.
        self._join()

    def _join(self) -> None:
        if self.world_size > 1:
            self._init_process_group()

    def _init_process_group(self, **options: Any) -> None:
        backend = "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo"
        options.setdefault("timeout", self._timeout)
        dist.init_process_group(backend, rank=self.rank, world_size=self.world_size, **options)

    def require_process_group(self) -> None:
        """Create torch's default process group in a job of one process, which otherwise has none."""
        if not dist.is_initialized():
            self._init_process_group(store=dist.HashStore())

    def _new_group(self, groups: list[list[int]], backend: str | None = None) -> Any:
        """Create a process group for each list of ranks, and return the one that this rank is in."""
        own, _ = dist.new_subgroups_by_enumeration(groups, timeout=self._timeout, backend=backend)
        return own

    def _warm_up(self, group: Any, *, all_to_all: bool = False) -> None:
        """Send each collective that training uses once. NCCL creates a group's communicator at its first use."""
        shard = torch.zeros(1, device=self.device)
        gathered = torch.zeros(group.size(), device=self.device)
        dist.all_reduce(gathered, group=group)
        ALL_GATHER(gathered, shard, group=group)
        REDUCE_SCATTER(shard, gathered, group=group)
        if all_to_all:  # NCCL connects each pair of ranks for it, with buffers of their own.
            dist.all_to_all_single(torch.empty_like(gathered), gathered, group=group)
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def _device_group(self, groups: list[list[int]]) -> Any:
        """Return this rank's process group, with its communicator's memory already allocated."""
        has_all_ranks = len(groups) == 1
        if has_all_ranks and self._world_group is not None:
            return self._world_group
        group = self._new_group(groups)
        if group.size() > 1:
            self._warm_up(group)
        if has_all_ranks:
            self._world_group = group
        return group

    def _destroy(self, group: Any) -> None:
        dist.destroy_process_group(group)

    def free_memory_mib(self) -> int:
        """Return the free memory of the fullest GPU, after the CUDA context and a communicator of all ranks.

        DDP and FSDP go on to train with that communicator. HSDP exchanges it for two others.
        """
        if self.world_size > 1:
            self._device_group([list(range(self.world_size))])
        return int(self.all_gather(torch.cuda.mem_get_info()[0] / 2**20).min())

    def create_groups(self, dp_shard: int, cpu_offload: bool, cp: int = 1) -> None:
        """Create the process groups of each axis. Call it before the model takes the GPU's memory."""
        dims = self.dims = ParallelDims.for_world(self.world_size, dp_shard, cp)
        uses_world_group = self.world_size in (dims.dp_shard, dims.dp_replicate, dims.cp)
        if not uses_world_group and self._world_group is not None:
            self._destroy(self._world_group)
            self._world_group = None
        if dims.dp_shard > 1 or cpu_offload:
            self.require_process_group()
            groups = dims.groups("dp_shard")
            names = ("dp_shard",)
            self.fsdp_mesh = DeviceMesh.from_group(self._device_group(groups), self.device.type, mesh_dim_names=names)
            self.checkpoint_mesh = DeviceMesh.from_group(self._new_group(groups, "gloo"), "cpu", mesh_dim_names=names)
        if dims.dp_replicate > 1:
            self._replicate_group = self._device_group(dims.groups("dp_replicate"))
        if dims.cp > 1:
            groups = dims.groups("cp")
            if self.fsdp_mesh and dims.cp == dims.dp_shard:
                self._cp_group = self.fsdp_mesh.get_group()
            else:
                self._cp_group = self._device_group(groups)
            self._warm_up(self._cp_group, all_to_all=True)
            self._cp_host_group = self._new_group(groups, "gloo")

    def close(self) -> None:
        if dist.is_initialized():
            self.barrier()
            dist.destroy_process_group()

    @property
    def is_first_replica(self) -> bool:
        """Whether this rank holds a shard of the first copy of the model."""
        return self.dims.coordinate(self.rank, "dp_replicate") == 0

    @property
    def checkpoint_group(self) -> dist.ProcessGroup | None:
        """The ranks that write a checkpoint together, or None if one rank writes all of it."""
        return self.checkpoint_mesh.get_group() if self.checkpoint_mesh else None

    def own_indices(self, count: int) -> range:
        """Return the indices that fall to this rank when `count` items are divided among all ranks."""
        return self.dims.indices_of(self.rank, count)

    def own_rows(self, count: int) -> range:
        """Return this rank's part of `count` rows, divided as FSDP divides them. The last ranks may have none."""
        per_rank = math.ceil(count / self.dims.dp_shard)
        start = self.dims.coordinate(self.rank, "dp_shard") * per_rank
        return range(count)[start : start + per_rank]

    def own_shard(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return this rank's rows of a full tensor."""
        rows = self.own_rows(len(tensor))
        return tensor[rows.start : rows.stop]

    def merge_shards(self, tensor: torch.Tensor) -> None:
        """Fill in the other ranks' rows of a full tensor, in which each rank has its own rows and zeros.

        It sums the bytes, which is exact. An all-gather would need padding, up to many times the size of a few experts.
        """
        assert self.fsdp_mesh
        dist.all_reduce(tensor.view(torch.uint8), group=self.fsdp_mesh.get_group())

    def barrier(self) -> None:
        self.all_gather(0)

    def all_gather(self, *values: float) -> torch.Tensor:
        """Return every rank's values, with shape (ranks, values)."""
        table = torch.zeros(self.world_size, len(values), dtype=torch.float64)
        table[self.rank] = torch.tensor(values, dtype=torch.float64)
        if self.world_size > 1:
            dist.all_reduce(table)
        return table

    def any(self, flag: bool) -> bool:
        """Return whether `flag` is set on any rank."""
        return bool(self.all_gather(flag).any())

    def sum_over_shards(self, *values: float) -> torch.Tensor:
        """Return each replica's sums of its ranks' values, with shape (dp_replicate, values)."""
        return self.dims.by_axis(self.all_gather(*values)).sum(dim=1)

    def broadcast_object(self, value: Value, source: int = 0) -> Value:
        """Return the value of rank `source`. It must be of a type that serialization.py can encode."""
        return broadcast_value(value, source) if self.world_size > 1 else value

    def all_gather_dict(self, own: dict[int, Value]) -> dict[int, Value]:
        """Merge all ranks' dicts. The result is sorted by key, so sums over it do not depend on the number of ranks."""
        merged: dict[int, Value] = {}
        for of_rank in all_gather_values(own) if self.world_size > 1 else [own]:
            merged |= of_rank
        return {key: merged[key] for key in sorted(merged)}

    def start_sum_over_replicas(self, tensors: list[torch.Tensor]) -> dist.Work | None:
        """Start one all-reduce of a bucket of tensors, in place, over the `dp_replicate` axis.

        NCCL copies nothing, and runs it on a stream of its own once the current stream's queued work is done.
        """
        return self._replicate_group.allreduce_coalesced(tensors)

    def sum_over_replicas(self, tensors: Iterable[torch.Tensor]) -> None:
        """All-reduce tensors in place over the `dp_replicate` axis, and wait for the sums."""
        if self._replicate_group is None:
            return
        not_empty = [tensor for tensor in tensors if tensor.numel()]
        works = [self.start_sum_over_replicas(not_empty[bucket]) for bucket in bucket_slices(not_empty)]
        for work in filter(None, works):
            work.wait()

    def fsdp_collective(self, collective: Callable[..., Any], *tensors: torch.Tensor, **options: Any) -> Any:
        """Send one of FSDP's collectives. `options` names the group that the model was sharded in."""
        return collective(*tensors, **options)

    def cp_collective(
        self, collective: Callable[..., Any], *tensors: torch.Tensor, on_host: bool = False, **options: Any
    ) -> None:
        """Send a collective on the `cp` axis. The first tensor gets its result."""
        collective(*tensors, group=self._cp_host_group if on_host else self._cp_group, **options)

    def peak_memory_gib(self) -> float:
        """Return the highest peak of any rank: allocated memory on a GPU, resident memory on a CPU."""
        if self.device.type == "cuda":
            own = torch.cuda.max_memory_allocated() / 2**30
        elif sys.platform == "darwin":
            own = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30
        else:  # On Linux, `ru_maxrss` starts at that of the parent, which may be a large notebook.
            own = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**20
        return float(self.all_gather(own).max())
