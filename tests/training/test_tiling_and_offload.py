"""Tiled MLPs and activation offload change no result, and save the memory that they should."""

import weakref
from functools import cache
from itertools import chain

import pytest
import torch
from torch._dynamo.utils import counters

from launcher.data.prepare import prepare
from launcher.recipe.compose import load
from launcher.recipe.schema.optimizations import Optimization
from launcher.support.errors import Refusal
from launcher.training.model import activation_offload, tiling
from launcher.training.self_check.check import SelfCheck
from tests.support.tiny import save_tiny_model
from tests.training import planted
from tests.training.architectures import NAMES, NEWER, save_architecture
from tests.training.harness import train
from tests.training.plain import gradients, load_plain, our_model, plain_loss, runner_as_built

pytestmark = pytest.mark.slow
TILE_TOKENS = 23
WIDE_LAYERS = (".up_proj", "dense_h_to_4h", ".experts")
BOTH = {"checkpointing": True, "tiled_mlp": True, "activation_offload": True}
BOTH_KEYS = [f"recipes.training.{key}=true" for key in ("activation_checkpointing", "tiled_mlp", "activation_offload")]


def use_small_sizes(replace):
    """Neither divides a micro-batch, so tiles are uneven and each input lies in several blocks."""
    replace(tiling, "MLP_TILE_TOKENS", TILE_TOKENS)
    replace(activation_offload, "OFFLOAD_BLOCK_BYTES", 5001)


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    use_small_sizes(monkeypatch.setattr)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: save_architecture(name, tmp_path_factory.mktemp(name)))


def step(runner, examples):
    """The loss and the gradients of three examples."""
    runner.model.zero_grad()
    torch.manual_seed(0)
    return runner.forward_backward(examples, range(3)), gradients(runner.model)


def record_rows(layer):
    """A list that gets the number of tokens in each call of a layer."""
    rows = []
    layer.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0].shape[:-1].numel()))
    return rows


def grid():
    default = {("llama", "dora"), ("llama", "qlora"), ("gpt_oss", "qlora"), ("llama4", "lora"), ("falcon", "full")}
    default |= {("gemma4_experts", "full"), ("gemma4_shared_kv", "lora"), ("nemotron_h", "lora"), ("qwen3", "full")}
    default |= {("unknown", "lora")}
    for name in (*NAMES, *NEWER):
        for tuning in ("full", "lora", "dora", "qlora"):
            yield pytest.param(name, tuning, marks=() if (name, tuning) in default else pytest.mark.full)


@pytest.mark.parametrize(("name", "tuning"), list(grid()))
def test_the_loss_and_gradients_are_those_without_any_optimization(tiny_job, folder_of, name, tuning):
    config = load([*tiny_job, f"tuning={tuning}", f"recipes.model.name_or_path={folder_of(name)}"])
    examples, (model, runner) = prepare(config).train, our_model(config, max_tokens=4096, **BOTH)
    assert {Optimization.TILED_MLP, Optimization.ACTIVATION_OFFLOAD} <= model.optimizations
    with model.using(()):
        expected = step(runner, examples)
    assert not runner.activation_offload.host_bytes
    with model.using({Optimization.TILED_MLP, Optimization.ACTIVATION_OFFLOAD}):
        torch.testing.assert_close(step(runner, examples), expected, atol=2e-5, rtol=1e-3)
    layers = {path: each for path, each in model.network.named_modules() if path.endswith(WIDE_LAYERS)}
    rows = [record_rows(layer) for path, layer in layers.items() if ".experts" not in path]
    experts = [each for path, each in layers.items() if path.endswith(".experts")]
    rows += [record_rows(each.base_layer) for each in experts if hasattr(each, "base_layer")]
    torch.testing.assert_close(step(runner, examples), expected, atol=2e-5, rtol=1e-3)
    assert all(isinstance(each.forward, tiling._TiledForward) for each in experts)
    assert layers and max(chain(*rows), default=0) <= TILE_TOKENS * (1 if model.packs else 3)
    assert runner.activation_offload.host_bytes
    assert runner.forward(examples, range(3)) == pytest.approx(expected[0], abs=1e-5)


@pytest.mark.oldest_torch
@pytest.mark.parametrize("options", [BOTH, BOTH | {"checkpointed_layers": 1}, {"tiled_mlp": True}])
def test_the_gradients_are_those_of_plain_transformers(tiny_job, tiny_model, options):
    config, plain = load([*tiny_job, "tuning=full"]), load_plain(tiny_model)
    examples, (model, runner) = prepare(config).train, our_model(config, max_tokens=100, **options)
    loss = plain_loss(plain, examples, range(3))
    loss.backward()
    assert step(runner, examples)[0] == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(gradients(model.network), gradients(plain), atol=1e-5, rtol=1e-3)


def test_a_model_whose_mlp_cannot_be_tiled_is_refused(tiny_job, folder_of):
    config = load([*tiny_job, "tuning=full", f"recipes.model.name_or_path={folder_of('gpt2')}"])
    with pytest.raises(Refusal, match="tiled_mlp: the MLP of"):
        runner_as_built(config, tiled_mlp=True)


def test_norms_and_layers_that_train_beside_adapters(tiny_job):
    config = load([*tiny_job, "tuning=qlora", "recipes.tuning.modules_to_save=[norm,input_layernorm,down_proj]"])
    examples = prepare(config).train
    results = [step(our_model(config, **options)[1], examples) for options in (BOTH, {})]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-3)


@pytest.mark.gpu
def test_offloaded_inputs_arrive_whole_on_a_gpu(tiny_job, tmp_path):
    """The blocks are small, so the copies are many, and take longer than the layers do."""
    folder = save_tiny_model(tmp_path, num_hidden_layers=8, hidden_size=512)
    config = load([*tiny_job, "tuning=full", f"recipes.model.name_or_path={folder}"])
    examples = prepare(config).train
    expected, runner = step(our_model(config, 4096)[1], examples), our_model(config, 4096, **BOTH)[1]
    for _ in range(10):
        torch.testing.assert_close(step(runner, examples), expected, atol=1e-4, rtol=1e-2)


def test_the_load_balancing_loss_sees_all_tokens_at_once(tiny_job, folder_of):
    settings = ["tuning=full", "recipes.training.router_aux_loss=true"]
    config = load([*tiny_job, *settings, f"recipes.model.name_or_path={folder_of('mixtral')}"])
    examples = prepare(config).train
    results = [step(our_model(config, max_tokens=4096, **options)[1], examples) for options in (BOTH, {})]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_backward_pass_repeats_each_tiles_dropout(tiny_job, monkeypatch, checkpointing):
    """The reference runs the same tiles in the same order, and keeps their graphs."""

    def keeping_graphs(self, inputs):
        return torch.cat([self.__wrapped__(tile) for tile in inputs.split(TILE_TOKENS, dim=1)], dim=1)

    config = load([*tiny_job, "tuning=lora", "recipes.tuning.dropout=0.3"])
    examples, (_, runner) = prepare(config).train, our_model(config, 100, checkpointing=checkpointing, tiled_mlp=True)
    found = step(runner, examples), torch.get_rng_state()
    monkeypatch.setattr(tiling._TiledForward, "__call__", keeping_graphs)
    torch.testing.assert_close(found, (step(runner, examples), torch.get_rng_state()), atol=1e-6, rtol=1e-4)


def test_a_checkpointed_mlp_sees_one_tile_at_a_time_and_runs_twice(tiny_job):
    config = load([*tiny_job, "tuning=full"])
    examples, (model, runner) = prepare(config).train, our_model(config, max_tokens=4096, **BOTH)
    rows = record_rows(model.network.model.layers[0].mlp.up_proj)
    runner.forward_backward(examples, [0])
    assert max(rows) == TILE_TOKENS and sum(rows) == 2 * (examples.lengths[0] - 1)


def test_a_weights_gradient_is_summed_over_tiles_in_float32(tiny_job):
    """A sum in bfloat16 would stop growing after 256 like terms."""
    model, _ = our_model(load([*tiny_job, "tuning=full"]), tiled_mlp=True)
    norm = model.network.model.norm.bfloat16()
    model.tiling.tile_tokens = 1
    norm(torch.ones(1, 512, len(norm.weight), dtype=torch.bfloat16)).sum().backward()
    assert norm.weight.grad.tolist() == [512] * len(norm.weight)


def test_mixed_precision_recomputes_a_tile_with_the_copies_of_its_weights(tiny_job):
    config = load([*tiny_job, "tuning=full"])
    examples, results = prepare(config).train, []
    for options in (BOTH, {"tiled_mlp": True}, {}):
        model, runner = our_model(config, 100, "bfloat16", **options)
        layer, dtypes = model.network.model.layers[0].mlp.up_proj, set()
        layer.register_forward_pre_hook(lambda layer, _, dtypes=dtypes: dtypes.add(layer.weight.dtype))
        results.append(step(runner, examples))
        assert dtypes == {torch.bfloat16} and layer.weight.dtype == layer.weight.grad.dtype == torch.float32
    for result in results[:2]:
        torch.testing.assert_close(result, results[2], atol=2e-3, rtol=2e-2)


def test_only_two_inputs_are_on_the_device_and_host_memory_is_reused(tiny_job, tmp_path):
    config = load([*tiny_job, f"recipes.model.name_or_path={save_tiny_model(tmp_path, num_hidden_layers=5)}"])
    examples, (model, runner) = prepare(config).train, our_model(config, max_tokens=4096, **BOTH)
    offload, storages, seen = runner.activation_offload, [], []

    def note(*_):
        seen.append([index for index, each in enumerate(offload._inputs) if each.on_device is not None])

    for block in model.network.model.layers:
        block.register_forward_pre_hook(lambda _, inputs: storages.append(weakref.ref(inputs[0].untyped_storage())))
        block.self_attn.register_forward_pre_hook(note)
    alive = []
    with model.network.lm_head.register_forward_hook(lambda *_: alive.extend(each() is not None for each in storages)):
        runner.forward_backward(examples, [0])
    assert alive == [False] * 4 + [True]
    assert seen == [[0], [1], [2], [3], [4], [3], [2], [1], [0], []]  # Going backward, it is the next to be needed.
    needed = 5 * (examples.lengths[0] - 1) * 32 * 4
    runner.forward_backward(examples, [0])
    assert needed <= offload.host_bytes < needed + activation_offload.OFFLOAD_BLOCK_BYTES


def test_memory_that_cannot_be_pinned_is_ordinary_memory(monkeypatch, caplog):
    empty = torch.empty

    def refusing_to_pin(*size, pin_memory=False, **options):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return empty(*size, **options)

    monkeypatch.setattr(torch, "empty", refusing_to_pin)
    assert [len(piece) for piece in activation_offload._HostMemory(pin=True).take(12_000)] == [5001, 5001, 1998]
    assert caplog.text.count("No more host memory can be pinned") == 1


@pytest.mark.parametrize("failing_call", [2, 3])
def test_a_retry_after_running_out_of_memory_reuses_the_host_memory(tiny_job, failing_call, caplog):
    """The second call is in the forward pass, and the third in the backward pass, with a prefetch under way."""
    config = load([*tiny_job, "tuning=full"])
    examples, (model, runner) = prepare(config).train, our_model(config, max_tokens=4096, **BOTH)
    expected, host_bytes, calls = step(runner, examples), runner.activation_offload.host_bytes, []

    def fail_once(*_):
        calls.append(None)
        if len(calls) == failing_call:
            raise torch.OutOfMemoryError("CUDA out of memory (injected)")

    for block in model.network.model.layers:
        block.self_attn.register_forward_pre_hook(fail_once)
    torch.testing.assert_close(step(runner, examples), expected, atol=1e-5, rtol=1e-3)
    assert "Out of memory" in caplog.text and runner.activation_offload.host_bytes == host_bytes


@pytest.mark.parametrize(
    ("fault", "blamed"),
    [(None, []), (planted.repeated_tile, ["tiled_mlp"]), (planted.lost_prefetch, ["activation_offload"])],
)
def test_the_self_check_covers_both(tiny_job, monkeypatch, fault, blamed):
    monkeypatch.setattr(tiling, "MLP_TILE_TOKENS", 8192)  # Its samples are far shorter than a real tile.
    if fault:
        fault(monkeypatch.setattr)
    config = load([*tiny_job, "tuning=lora"])
    runner = runner_as_built(config, **BOTH)
    result = SelfCheck(runner, prepare(config).train).run().to_json()
    assert (result["passed"], result["disabled"]) == (not blamed, blamed)
    assert runner.model.tiling.tile_tokens == 8192


def with_small_sizes(rank):
    use_small_sizes(setattr)


@pytest.mark.parametrize(
    ("tuning", "settings", "processes"),
    [
        ("full", ["trainer.strategy=fsdp"], 2),
        pytest.param("full", ["trainer.strategy=ddp"], 2, marks=pytest.mark.full),
        pytest.param("lora", ["trainer.strategy=ddp"], 2, marks=pytest.mark.full),
        pytest.param("qlora", ["trainer.strategy=fsdp"], 2, marks=pytest.mark.full),
        pytest.param("lora", ["trainer.strategy=hsdp", "trainer.shard_size=2"], 4, marks=pytest.mark.full),
        pytest.param("full", ["trainer.strategy=fsdp", "training.cpu_offload=true"], 2, marks=pytest.mark.full),
        pytest.param("full", ["trainer.strategy=fsdp", "training.compile=true"], 2, marks=pytest.mark.full),
    ],
)
def test_ranks_with_different_numbers_of_tiles_train_the_same(job, undisturbed, tmp_path, tuning, settings, processes):
    settings = [*job, *BOTH_KEYS, f"tuning={tuning}", *(f"recipes.{each}" for each in settings)]
    run = train(tmp_path / "run", settings, processes, with_small_sizes)
    run.assert_same_as(undisturbed(f"tuning={tuning}"))


@pytest.mark.full
def test_compiled_blocks_serve_every_number_of_tiles(tiny_job):
    examples, graphs = prepare(load(tiny_job)).train, []
    eager, eager_runner = our_model(load(tiny_job), 4096)
    compiled, runner = our_model(load([*tiny_job, "recipes.training.compile=true"]), 4096, **BOTH)
    for indices in ([0, 1], [2], [3, 4, 5, 6], [7]):
        expected = eager_runner.forward_backward(examples, indices)
        assert runner.forward_backward(examples, indices) == pytest.approx(expected, abs=1e-5)
        graphs.append(counters["stats"]["unique_graphs"])
    assert 0 < graphs[0] == graphs[-1]
    torch.testing.assert_close(gradients(compiled), gradients(eager), atol=1e-5, rtol=1e-5)
