"""`training.fp8`: its values in torchao's emulation on the CPU, and its kernels on the simulated GPU."""

import copy
import json
import multiprocessing
import tomllib
from dataclasses import replace

import pytest
import torch

from benchmarks.speed.cost_model import counting
from launcher.api import launch, load
from launcher.data.prepare import prepare
from launcher.support.errors import Failure, Refusal
from launcher.training.model import fp8
from launcher.training.model.fused import lora
from launcher.training.self_check.check import SelfCheck
from tests.cuda.harness import SimulatedGPUs
from tests.cuda.simulator import use_kernel_libraries
from tests.support.environment import ROOT
from tests.support.tiny import save_tiny_model
from tests.training.harness import train
from tests.training.plain import gradients, our_model

pytestmark = [pytest.mark.cuda, pytest.mark.slow]
FP8 = "recipes.training.fp8=true"


def with_torchao(*_):
    use_kernel_libraries()


def in_a_fork(function):
    """Run a test in a process of its own, which no other test then shares with torchao."""

    def run(*arguments):
        process = multiprocessing.get_context("fork").Process(target=lambda: (with_torchao(), function(*arguments)))
        process.start()
        process.join()
        assert process.exitcode == 0

    return run


@in_a_fork
def compare_with_torchao():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    torch.manual_seed(0)
    ours = torch.nn.Linear(128, 256)
    config = replace(Float8LinearConfig.from_recipe_name("rowwise"), emulate=True)
    exact, theirs = copy.deepcopy(ours), convert_to_float8_training(copy.deepcopy(ours), config=config)
    ours.__class__ = fp8.Fp8Linear
    inputs, output_grad = torch.randn(2, 9, 128, requires_grad=True), torch.randn(2, 9, 256)
    found = []
    for layer in (ours, theirs, exact):
        output = layer(inputs)
        found.append((output, *torch.autograd.grad(output, [inputs, layer.weight, layer.bias], output_grad)))
    torch.testing.assert_close(found[0][:2], found[1][:2])
    torch.testing.assert_close(found[0][2:], found[2][2:])  # The weights' gradients are not in FP8.
    assert 0.01 < (found[0][0] - found[2][0]).norm() / found[2][0].norm() < 0.1


def test_a_layer_gives_the_values_of_torchaos_own():
    compare_with_torchao()


@in_a_fork
def compare_joined_with_peft(config):
    examples, (model, runner), results = prepare(config).train, our_model(config), []
    fp8.convert_to_fp8(model.network)
    for optimizations in (["lora_layers"], []):
        with model.using(optimizations):
            results.append((runner.forward_backward(examples, [0]), gradients(model)))
        model.zero_grad()
    for name, expected in results[1][1].items():  # A difference in the last bit can round to another FP8 value.
        assert (results[0][1][name] - expected).norm() < 0.03 * expected.norm(), name
    assert results[0][0] == pytest.approx(results[1][0], abs=1e-3)
    assert SelfCheck(runner, examples).run().passed
    gradient = lora.fp8_input_gradient
    lora.fp8_input_gradient = lambda *arguments: 16 * gradient(*arguments)
    with pytest.raises(Failure, match="In FP8, the gradient is off"):
        SelfCheck(runner, examples).run()


def test_adapters_on_fp8_layers_are_pefts_and_the_self_check_finds_a_wrong_scale(cuda_job, tmp_path):
    folder = save_tiny_model(tmp_path, hidden_size=128, intermediate_size=256, attention_bias=True)
    compare_joined_with_peft(load([*cuda_job, "tuning=lora", f"recipes.model.name_or_path={folder}"]))


@in_a_fork
def compare_tiled_with_whole(config):
    examples, results = prepare(config).train, []
    for tiled in (True, False):
        model, runner = our_model(config, checkpointing=True, tiled_mlp=tiled)
        model.tiling.tile_tokens = 23
        fp8.convert_to_fp8(model.network)
        results.append((runner.forward_backward(examples, [0]), gradients(model)))
    for name, expected in results[1][1].items():
        assert (results[0][1][name] - expected).norm() < 0.03 * expected.norm(), name
    assert results[0][0] == pytest.approx(results[1][0], abs=1e-3)


@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_tiles_change_no_scale(cuda_job, tmp_path, tuning):
    folder = save_tiny_model(tmp_path, hidden_size=128, intermediate_size=256)
    compare_tiled_with_whole(load([*cuda_job, f"tuning={tuning}", f"recipes.model.name_or_path={folder}"]))


def test_falcons_own_linear_layers_take_it(cuda_job, tmp_path):
    folder = save_tiny_model(tmp_path, "falcon", hidden_size=128)
    model, _ = our_model(load([*cuda_job, f"recipes.model.name_or_path={folder}"]))
    fp8.convert_to_fp8(model.network)
    assert len(fp8.fp8_layers(model)) == 2 * 4


@pytest.mark.parametrize("tuning", ["lora", pytest.param("full", marks=pytest.mark.full)])
def test_the_result_differs_from_that_without_it_and_not_with_the_ranks(cuda_job, tmp_path, tuning):
    job = [*cuda_job, f"tuning={tuning}", "recipes.training.max_steps=2"]
    exact = train(tmp_path / "exact", job).succeeded().column("loss")
    alone = train(tmp_path / "alone", [*job, FP8], fault=with_torchao).succeeded().column("loss")
    sharded = train(tmp_path / "two", [*job, FP8, "recipes.trainer.strategy=fsdp"], 2, with_torchao).succeeded()
    assert sharded.column("loss") == pytest.approx(alone, abs=5e-4)
    assert alone == pytest.approx(exact, rel=0.01) and alone[0] != pytest.approx(exact[0], abs=1e-5)
    assert "started with other settings" in train(tmp_path / "exact", [*job, FP8], fault=with_torchao).log


def count_after_a_call_with_few_rows():
    with_torchao()
    weight = torch.nn.Parameter(torch.empty(1024, 14336, dtype=torch.bfloat16, device="cuda"))
    fp8.fp8_outputs(weight.new_empty(100, 14336), weight)
    with counting() as costs:
        fp8.fp8_outputs(weight.new_empty(4096, 14336), weight)
    return costs.by_kind["pointwise"].bytes / (14336 * (4096 + 1024))


@pytest.mark.full
def test_the_self_checks_few_rows_do_not_make_a_cast_read_its_input_twice(tmp_path):
    bytes_per_value = SimulatedGPUs(tmp_path).call(count_after_a_call_with_few_rows)
    assert bytes_per_value == pytest.approx(2 + 1, abs=0.1)


def test_it_runs_on_an_h100_and_is_refused_on_an_a100(cuda_job, tmp_path):
    job = [*cuda_job, FP8, "recipes.training.max_steps=1"]
    run = SimulatedGPUs(tmp_path).train(tmp_path / "h100", job, with_torchao).succeeded()
    assert any("e4m3" in kernel for kernel in run.traces[0].steps[0].launches)
    refused = SimulatedGPUs(tmp_path, "A100").train(tmp_path / "a100", job, with_torchao)
    assert "needs an H100 or a later GPU" in refused.outputs.failure()["message"]


def test_what_cannot_run_is_refused_at_launch(cuda_job, tiny_model, tmp_path):
    job = [*cuda_job, FP8, "cluster=slurm", "dry_run=true", f"base_results_dir={tmp_path}"]
    with pytest.raises(Refusal, match="4-bit weights"):
        load([*job, "tuning=qlora"])
    with pytest.raises(Refusal, match="the A100 is not one"):
        launch(load([*job, "instance_type=p4d.24xlarge"]))
    with pytest.raises(Refusal, match="no linear layer large enough"):
        launch(load([*job, "instance_type=p5.48xlarge", f"recipes.model.name_or_path={tiny_model}"]))
    with pytest.raises(Refusal, match="needs torchao"):
        launch(load([*cuda_job, FP8, f"base_results_dir={tmp_path / 'local'}"]))
    assert not (tmp_path / "local").exists()
    (start,) = launch(load([*job, "instance_type=p5.48xlarge"])).folder.path.rglob("start.json")
    (extra,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["fp8"]
    assert extra in json.loads(start.read_text())["requirements"]
