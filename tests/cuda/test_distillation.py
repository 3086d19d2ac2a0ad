"""Distillation and the guard on the simulated GPU: devices, collectives, and memory at real sizes."""

import pytest

from tests.cuda.harness import SimulatedGPUs
from tests.cuda.support import assert_trained_on_cuda
from tests.cuda.test_planner import save_sparse_model
from tests.planning.cases import LLAMA_1B
from tests.support import tiny
from tests.support.helpers import write_jsonl
from tests.training.marks import full

pytestmark = [pytest.mark.cuda, pytest.mark.slow]
LLAMA_3B = "meta-llama/Llama-3.2-3B-Instruct"
FSDP = "recipes.trainer.strategy=fsdp"
DISTILL = ["technique=distill", "recipes.technique.teacher={teacher}"]
GUARD = ["recipes.technique.kl_weight=1"]


@pytest.mark.parametrize(
    "settings",
    [
        [*DISTILL, "recipes.technique.teacher_load_in_4bit=true", "recipes.technique.cross_entropy_weight=1", FSDP],
        full([*DISTILL, "recipes.technique.on_policy=true", "recipes.technique.max_new_tokens=4", FSDP]),
        full([*DISTILL, "tuning=full", "recipes.trainer.strategy=ddp", "recipes.technique.divergence=jsd"]),
        full([*GUARD, FSDP, "recipes.training.cpu_offload=true", "recipes.tuning.modules_to_save=[lm_head]"]),
        full([*GUARD, "tuning=full", FSDP, "recipes.trainer.context_parallel=2"]),
    ],
)
def test_two_gpus_send_the_same_collectives(cuda_job, tmp_path, settings):
    teacher = tiny.save_tiny_model(tmp_path / "teacher", hidden_size=256, intermediate_size=256)
    overrides = [*cuda_job, *(each.format(teacher=teacher) for each in settings)]
    assert_trained_on_cuda(SimulatedGPUs(tmp_path, count=2).train(tmp_path / "run", overrides))


@pytest.mark.full
@pytest.mark.parametrize(("settings", "gpus"), [(DISTILL, 1), ([*DISTILL, FSDP], 2), (GUARD, 1)])
def test_a_real_size_job_allocates_what_it_predicted(tmp_path, settings, gpus):
    """All logits of one model alone would take 2 GiB in bfloat16, which is over a tenth of the whole."""
    teacher = save_sparse_model(LLAMA_3B, tmp_path / "teacher")
    text = write_jsonl(tmp_path / "text.jsonl", [{"text": f"{number} " * 16000} for number in range(2)])
    overrides = [
        f"recipes.model.name_or_path={save_sparse_model(LLAMA_1B, tmp_path / 'model')}",
        f"recipes.data.train={text}",
        "recipes.data.max_length=8192",
        "recipes.training.micro_batch_tokens=8192",
        "recipes.training.activation_checkpointing=true",
        "recipes.training.global_batch_size=2",
        "recipes.training.max_steps=1",
        "recipes.training.self_check=false",
        "recipes.exp_manager.show_sample=false",
        *(each.format(teacher=teacher) for each in settings),
    ]
    state = SimulatedGPUs(tmp_path, count=gpus).train(tmp_path / "run", overrides).succeeded().outputs.read_state()
    assert state.predicted_peak_memory_gib == pytest.approx(state.measured_peak_memory_gib, rel=0.05)
