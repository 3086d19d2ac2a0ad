"""The planner against torch's real CUDA allocator, at real model sizes."""

import json
import math

import pytest
import torch

from launcher.planning.estimation.allocator import ALLOCATOR_SLACK, MIB
from launcher.planning.model.lookup import model_catalog
from tests.cuda.harness import SimulatedGPUs
from tests.planning.cases import (
    HELD_OUT_GPU_CASES,
    HELD_OUT_LONG_GPU_CASES,
    LLAMA_1B,
    LONG_GPU_CASES,
    MORE_GPU_CASES,
    QUICK_GPU_CASES,
    Case,
)
from tests.planning.measuring import WithoutFiles, cuda_peaks, save_config
from tests.support.helpers import write_jsonl
from tests.support.tiny import byte_tokenizer

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

TOLERANCE = 0.03
LONG_TOLERANCE = 0.05
CONTEXT_MIB = 500  # Of the simulated GPU.
WIDE_GRID = [pytest.param(case, marks=pytest.mark.full) for case in [*MORE_GPU_CASES, *HELD_OUT_GPU_CASES]]


@pytest.mark.parametrize("case", [*QUICK_GPU_CASES, *WIDE_GRID], ids=str)
def test_allocated_and_reserved_memory_are_as_predicted(case, tmp_path):
    config = case.config(tmp_path / "model")
    measured = SimulatedGPUs(tmp_path).call(cuda_peaks, config, case.plan, case.ranks)
    memory = case.memory_model(config, on_gpu=True)
    assert sum(memory.peak()) == pytest.approx(measured.allocated, rel=TOLERANCE)
    assert memory.reserved() == pytest.approx(measured.reserved, rel=TOLERANCE)


@pytest.mark.parametrize(
    "case",
    [
        LONG_GPU_CASES[0],
        *(pytest.param(case, marks=pytest.mark.full) for case in [*LONG_GPU_CASES[1:], *HELD_OUT_LONG_GPU_CASES]),
    ],
    ids=str,
)
def test_long_examples_allocate_what_is_predicted(case, tmp_path):
    config = case.config(tmp_path / "model")
    measured = SimulatedGPUs(tmp_path).call(cuda_peaks, config, case.plan, case.ranks)
    assert sum(case.memory_model(config, on_gpu=True).peak()) == pytest.approx(measured.allocated, rel=LONG_TOLERANCE)


def test_a_job_runs_on_the_smallest_card_that_the_planner_accepts(tmp_path):
    """That card is too small for what the job would like to reserve, so the allocator has to give up its cache."""
    case = Case(LLAMA_1B, "full", shards=4, length=1024)
    config = case.config(tmp_path / "model")
    memory = case.memory_model(config, on_gpu=True)
    least = sum(memory.peak()) * (1 + ALLOCATOR_SLACK)
    assert memory.reserved() > 1.1 * least
    gpus = SimulatedGPUs(tmp_path, memory_mib=CONTEXT_MIB + math.ceil(least / MIB))
    measured = gpus.call(cuda_peaks, config, case.plan, case.ranks)
    assert sum(memory.peak()) == pytest.approx(measured.allocated, rel=TOLERANCE)


def save_sparse_model(name, folder):
    """A catalog model whose weights are a hole in a file, so that they take no disk."""
    save_config(model_catalog()[name] | {"bos_token_id": 1, "eos_token_id": 2}, folder)
    byte_tokenizer().save_pretrained(folder)
    model = WithoutFiles(Case(name, "lora").config(folder.with_name("shape"))).meta_model(torch.bfloat16)
    header, end = {}, 0
    for key, weight in model.named_parameters():
        header[key] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": [end, end + weight.nbytes]}
        end += weight.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return folder


def test_a_whole_job_allocates_what_it_predicted_for_its_own_plan(tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", [{"text": f"{number} " * 8000} for number in range(4)])
    overrides = [
        f"recipes.model.name_or_path={save_sparse_model(LLAMA_1B, tmp_path / 'model')}",
        f"recipes.data.train={text}",
        "technique=pretrain",
        "recipes.training.global_batch_size=8",
        "recipes.training.max_steps=1",
    ]
    run_state = SimulatedGPUs(tmp_path, "A10G").train(tmp_path / "run", overrides).succeeded().outputs.read_state()
    assert run_state.measured_peak_memory_gib > 5
    assert run_state.predicted_peak_memory_gib == pytest.approx(run_state.measured_peak_memory_gib, rel=TOLERANCE)


@pytest.mark.full
def test_a_whole_job_chooses_the_options_that_its_long_examples_need(tmp_path):
    text = write_jsonl(tmp_path / "text.jsonl", [{"text": f"{number} " * 50_000} for number in range(2)])
    overrides = [
        f"recipes.model.name_or_path={save_sparse_model(LLAMA_1B, tmp_path / 'model')}",
        f"recipes.data.train={text}",
        "technique=pretrain",
        "recipes.data.max_length=100000",
        "recipes.training.max_steps=1",
    ]
    run = SimulatedGPUs(tmp_path, count=2, memory_mib=9000).train(tmp_path / "run", overrides).succeeded()
    log = (run.folder.logs_dir / "workers.log").read_text()
    assert all(option in log for option in ("context parallelism over 2", "tiled MLP", "activation offload"))
    assert "Out of memory" not in log
    run_state = run.outputs.read_state()
    assert run_state.predicted_peak_memory_gib == pytest.approx(run_state.measured_peak_memory_gib, rel=LONG_TOLERANCE)
