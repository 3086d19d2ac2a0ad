import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh

from launcher.support.errors import Refusal
from launcher.training.distributed.parallel_dims import AXES, ParallelDims, RankInfo


@pytest.mark.parametrize(("world_size", "dp_shard"), [(1, 1), (4, 1), (4, 4), (6, 2), (6, 3)])
def test_groups_and_coordinates_are_those_of_a_torch_mesh(world_size, dp_shard):
    dims = ParallelDims.for_world(world_size, dp_shard)
    ranks = torch.arange(world_size).view(-1, dp_shard)
    assert dims.groups("dp_shard") == ranks.tolist()
    assert dims.groups("dp_replicate") == ranks.T.tolist()
    for rank in range(world_size):
        theirs = DeviceMesh("cpu", ranks, mesh_dim_names=AXES, _init_backend=False, _rank=rank).get_coordinate()
        assert [dims.coordinate(rank, axis) for axis in AXES] == list(theirs)


def test_the_workers_of_a_node_get_the_variables_that_torchrun_would_set(monkeypatch):
    workers = RankInfo.of_node(node_rank=2, num_nodes=3, devices=2)
    assert [worker.rank for worker in workers] == [4, 5]
    variables = workers[1].to_environment()
    assert variables == {"RANK": "5", "WORLD_SIZE": "6", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert RankInfo.from_environment() == workers[1]


def test_each_item_falls_to_one_rank():
    dims = ParallelDims.for_world(4, 2)
    assert [list(dims.indices_of(rank, 6)) for rank in range(4)] == [[0, 4], [1, 5], [2], [3]]


def test_a_shard_size_must_divide_the_world():
    with pytest.raises(Refusal, match="4 does not divide the 6 processes"):
        ParallelDims.for_world(6, 4)


@pytest.mark.parametrize("dp_shard", [1, 2, 8])
def test_neighbours_divide_a_micro_batch_however_the_weights_are_sharded(dp_shard):
    dims = ParallelDims.for_world(8, dp_shard, cp=4)
    assert dims.groups("cp") == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert dims.groups("dp_shard") == ParallelDims.for_world(8, dp_shard).groups("dp_shard")
    assert (dims.dp_size, dims.dp_rank(6), dims.coordinate(6, "cp")) == (2, 1, 2)
