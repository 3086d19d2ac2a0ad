"""Predictions against the real loop. benchmarks/planner_memory.py has the wide grid."""

import json

import pytest

from tests.planning.cases import LLAMA_1B, LLAMA_70B, SMALL_CASES, Case

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", SMALL_CASES, ids=str)
def test_a_small_model_allocates_what_was_predicted(case, tmp_path):
    assert case.predicted(tmp_path) == pytest.approx(case.allocated(tmp_path), rel=0.05)


@pytest.mark.parametrize(
    "case",
    [
        Case(LLAMA_70B, "qlora", shards=2, overrides=("recipes.tuning.rank=8",)),
        pytest.param(Case(LLAMA_70B, "full", shards=16, replicas=2, length=4096), marks=pytest.mark.full),
        Case(LLAMA_1B, "lora", length=8192, sequences=2, checkpointing=False),
    ],
    ids=str,
)
def test_a_dense_model_at_full_size(case, tmp_path):
    assert case.predicted(tmp_path) == pytest.approx(case.extrapolated(tmp_path, 3, 4), rel=0.05)


@pytest.mark.parametrize(
    "case",
    [
        Case("openai/gpt-oss-20b", "lora", shards=8, length=4096).with_layers(2),
        Case("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "full", shards=8, length=8192).with_layers(6),
    ],
    ids=str,
)
def test_experts_and_recurrent_layers_at_full_width(case, tmp_path):
    assert case.predicted(tmp_path) == pytest.approx(max(case.traced(tmp_path).values()), rel=0.1)


def test_a_run_records_its_predicted_peak_beside_the_measured_one(cli, smollm, tmp_path):
    """On a CPU both are of the whole process, in which the interpreter's part is only an allowance."""
    result = cli("recipes.training.max_steps=1", "recipes.exp_manager.show_sample=false", "recipes.run.name=run")
    assert result.status == 0, result.err
    state = json.loads((tmp_path / "results/run/state.json").read_text())
    assert state["predicted_peak_memory_gib"] == pytest.approx(state["measured_peak_memory_gib"], rel=0.3)
