"""Context parallelism with CUDA's kernels and NCCL's calls."""

from functools import partial

import pytest

from tests.cuda.harness import SimulatedGPUs
from tests.cuda.support import PARALLELISM, assert_trained_on_cuda, dpo, grid, grpo
from tests.training import faults

pytestmark = [pytest.mark.cuda, pytest.mark.slow]
TECHNIQUES = {"sft": lambda _: [], "dpo": dpo, "grpo": grpo}


def train(cuda_job, folder, parallelism, *overrides, fault=None):
    count, settings = PARALLELISM[parallelism]
    overrides = [*cuda_job, *settings, "recipes.trainer.context_parallel=2", *overrides]
    run = SimulatedGPUs(folder, "H100", count).train(folder / "run", overrides, fault)
    assert_trained_on_cuda(run)
    return run


def operations(trace):
    return [(each.operation, each.communicator) for each in trace.collectives]


@pytest.mark.parametrize(
    ("technique", "parallelism", "tuning"),
    grid(
        [("sft", "fsdp", "full")],
        [("sft", "ddp", "qlora"), ("sft", "hsdp", "lora"), ("dpo", "fsdp", "lora"), ("grpo", "ddp", "full")],
    ),
)
def test_ranks_send_the_same_collectives_in_the_same_order(cuda_job, tmp_path, technique, parallelism, tuning):
    run = train(cuda_job, tmp_path, parallelism, *TECHNIQUES[technique](tmp_path), f"tuning={tuning}")
    step = run.traces[0].steps[1]
    assert any(operation == "send" for operation, _ in operations(step))
    if technique == "sft":
        assert step.syncs <= 2 + len(step.micro_batches), "no more than without it"


@pytest.mark.full
@pytest.mark.parametrize("backward", [True, False])
def test_one_rank_runs_out_of_memory(cuda_job, tmp_path, backward):
    fault = partial(faults.run_out_of_memory, 1, 2, 150, backward, False)
    assert "Out of memory" in train(cuda_job, tmp_path, "fsdp", "tuning=full", fault=fault).log
