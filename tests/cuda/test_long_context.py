"""Tiled MLPs and activation offload on torch's CUDA allocator and streams, and the longest examples at real size."""

import pytest
import torch
from torch.utils.checkpoint import set_checkpoint_early_stop

from benchmarks.long_context import TARGETS, measure, planned_gib
from launcher.data.prepare import prepare
from launcher.planning.estimation.allocator import MIB
from launcher.recipe.compose import load
from launcher.training.model.activation_offload import ActivationOffload
from tests.cuda.harness import SimulatedGPUs
from tests.cuda.support import PARALLELISM, assert_trained_on_cuda, dpo, grid, grpo
from tests.planning.cases import LLAMA_1B, Case
from tests.planning.measuring import cuda_peaks
from tests.training.plain import runner_as_built

pytestmark = [pytest.mark.cuda, pytest.mark.slow]
BOTH_KEYS = [f"recipes.training.{key}=true" for key in ("activation_checkpointing", "tiled_mlp", "activation_offload")]
NARROW = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 2}
NARROW |= {"num_hidden_layers": 3, "vocab_size": 1024}
TOKENS = 2**17
HIDDEN_STATES_BYTES = TOKENS * NARROW["hidden_size"] * 2


def peak(folder, **shape):
    both = {"tiled_mlp": True, "activation_offload": True}
    case = Case(LLAMA_1B, "lora", length=TOKENS, plan_fields=both, shape=NARROW | shape)
    return SimulatedGPUs(folder).call(cuda_peaks, case.config(folder / "model"), case.plan, 1).allocated


def test_the_peak_grows_neither_with_the_intermediate_size_nor_with_the_depth(tmp_path):
    """Only the weights grow. Without the options, each of the two changes would add several hidden states."""
    larger = peak(tmp_path, intermediate_size=2048, num_hidden_layers=5)
    assert larger - peak(tmp_path) < HIDDEN_STATES_BYTES / 2
    assert larger < 15 * HIDDEN_STATES_BYTES


@pytest.mark.parametrize(
    ("parallelism", "tuning", "technique"),
    grid(
        [("fsdp", "full", None)],
        [("ddp", "full", None), ("hsdp", "qlora", None), ("offload", "full", dpo), ("single", "lora", grpo)],
    ),
)
def test_a_job_with_both_options(cuda_job, tmp_path, parallelism, tuning, technique):
    count, settings = PARALLELISM[parallelism]
    overrides = [*cuda_job, *settings, *BOTH_KEYS, f"tuning={tuning}", *(technique(tmp_path) if technique else [])]
    run = SimulatedGPUs(tmp_path, count=count).train(tmp_path / "run", overrides)
    assert_trained_on_cuda(run)
    step = run.traces[0].steps[1]
    assert all("launch copy_to_host" in each.lines for each in step.micro_batches[-1:])
    if not technique:
        assert step.syncs <= 2 + len(step.micro_batches)


def _races(overrides, waits):
    """Count the races that torch's stream sanitizer finds in two steps. It follows the host's calls, not the GPU."""
    from torch.cuda._sanitizer import CUDASanitizerDispatchMode, CUDASanitizerErrors

    if not waits:
        ActivationOffload._wait_for_copies = lambda _: None
    sanitizer, config = CUDASanitizerDispatchMode(), load(overrides)
    runner = runner_as_built(config, 4096, "bfloat16", checkpointing=True, activation_offload=True)
    examples = prepare(config).train
    try:
        with sanitizer, set_checkpoint_early_stop(False):  # Its exception cannot pass through a dispatch mode.
            for indices in ([0, 1], [2]):
                runner.forward_backward(examples, indices)
    except CUDASanitizerErrors as found:
        return len(found.errors)
    assert torch.cuda.host_memory_stats()["allocated_bytes.peak"] >= runner.activation_offload.host_bytes > MIB
    return 0


def test_no_input_is_used_before_the_stream_has_waited_for_its_copy(cuda_job, tmp_path):
    gpus = SimulatedGPUs(tmp_path)
    assert gpus.call(_races, cuda_job, True) == 0
    assert gpus.call(_races, cuda_job, False) > 0


@pytest.mark.full
@pytest.mark.parametrize("target", TARGETS, ids=lambda each: f"{each.name}, {each.length}")
def test_a_launch_accepts_each_target_and_its_step_takes_the_planned_memory(target, tmp_path):
    assessment, measured = measure(target, tmp_path)
    assert assessment.fits
    assert planned_gib(assessment) == pytest.approx(measured.allocated, rel=0.05)
