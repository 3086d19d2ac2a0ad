"""How a job's ranks are arranged on the axes of its mesh. All arithmetic on ranks is here."""

import os
from dataclasses import asdict, dataclass, fields
from typing import Literal

import torch

from launcher.support.errors import Refusal

Axis = Literal["dp_replicate", "dp_shard", "cp"]
AXES: tuple[Axis, ...] = ("dp_replicate", "dp_shard")  # Neighbouring ranks differ on the last one.


@dataclass(frozen=True)
class RankInfo:
    """A worker's rank and the job's size, as torchrun's variables of the same names give them."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1

    @classmethod
    def from_environment(cls) -> "RankInfo":
        return cls(**{field.name: int(os.environ[field.name.upper()]) for field in fields(cls)})

    def to_environment(self) -> dict[str, str]:
        return {name.upper(): str(value) for name, value in asdict(self).items()}

    @classmethod
    def of_node(cls, node_rank: int, num_nodes: int, devices: int) -> list["RankInfo"]:
        """Return the workers of one node, numbered as torchrun numbers them."""
        return [cls(node_rank * devices + local, num_nodes * devices, local, devices) for local in range(devices)]

    @property
    def num_nodes(self) -> int:
        return self.world_size // self.local_world_size

    @property
    def first_rank_of_node(self) -> int:
        return self.rank - self.local_rank


@dataclass(frozen=True)
class ParallelDims:
    """The size of each mesh axis. DDP has `dp_shard` 1, FSDP has `dp_replicate` 1, and HSDP is anything between.

    The first two axes say where the weights are. `cp` says where the tokens are, and lies over the same ranks: 8 ranks
    with `dp_shard` 8 and `cp` 8 each hold an eighth of the weights, and an eighth of one micro-batch.
    """

    dp_replicate: int  # Copies of the model.
    dp_shard: int  # Ranks over which each copy is sharded.
    cp: int = 1  # Neighbouring ranks that divide each micro-batch's tokens.

    @classmethod
    def for_world(cls, world_size: int, dp_shard: int = 1, cp: int = 1) -> "ParallelDims":
        for key, size in (("shard_size", dp_shard), ("context_parallel", cp)):
            if world_size % size:
                raise Refusal(f"recipes.trainer.{key}: {size} does not divide the {world_size} processes.")
        return cls(dp_replicate=world_size // dp_shard, dp_shard=dp_shard, cp=cp)

    @property
    def world_size(self) -> int:
        return self.dp_replicate * self.dp_shard

    @property
    def dp_size(self) -> int:
        """The number of different micro-batches that run at one time."""
        return self.world_size // self.cp

    def dp_rank(self, rank: int) -> int:
        """Return which of those micro-batches a rank works on."""
        return rank // self.cp

    @property
    def cp_spans_replicas(self) -> bool:
        """Whether some micro-batch's tokens are divided among ranks of several copies of the model."""
        return self.dp_shard % self.cp != 0

    def by_axis(self, per_rank: torch.Tensor) -> torch.Tensor:
        """Reshape a tensor of shape (ranks, ...) to (dp_replicate, dp_shard, ...)."""
        return per_rank.unflatten(0, [getattr(self, axis) for axis in AXES])

    def groups(self, axis: Axis) -> list[list[int]]:
        """Return the ranks of each process group on an axis. A group's ranks differ on that axis only."""
        if axis == "cp":
            return torch.arange(self.world_size).view(-1, self.cp).tolist()
        ranks = self.by_axis(torch.arange(self.world_size))
        return ranks.movedim(AXES.index(axis), -1).reshape(-1, getattr(self, axis)).tolist()

    def coordinate(self, rank: int, axis: Axis) -> int:
        """Return a rank's index within its group on an axis."""
        (group,) = (group for group in self.groups(axis) if rank in group)
        return group.index(rank)

    def indices_of(self, rank: int, count: int) -> range:
        """Return the indices that fall to a rank when `count` items are divided among all ranks, as in generation."""
        return range(rank, count, self.world_size)
