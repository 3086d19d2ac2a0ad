"""RoPE scaling against plain transformers: in training, in what is exported, and in runs that start from that."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from launcher.data.examples import Example, TokenSequence
from launcher.data.model.config import context_window
from launcher.data.model.rope_scaling import rope_settings
from launcher.data.prepare import examine, prepare
from launcher.planning.plan import make_plan
from launcher.recipe.compose import load
from launcher.recipe.identity import identity, require_same_identity
from launcher.runs.inference import ModelInput, Sampling
from launcher.support.errors import Refusal
from launcher.training.inference import AnsweringModel
from launcher.training.model.source import ModelSource
from launcher.training.outputs.formats import trained_model
from launcher.training.outputs.sample import ExportedModel, show_before_and_after
from tests.support.tiny import save_tiny_model
from tests.training.architectures import NAMES, NEWER, save_architecture
from tests.training.harness import train
from tests.training.plain import gradients, load_plain, our_model, plain_loss

KEY = "recipes.model.rope_scaling"
QWEN = {"model_type": "qwen3", "max_position_embeddings": 40960, "rope_theta": 1e6}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 8192}
LLAMA = {"model_type": "llama", "max_position_embeddings": 131072, "rope_scaling": LLAMA3_ROPE}
GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
GPT_OSS = {"model_type": "gpt_oss", "max_position_embeddings": 131072, "rope_scaling": GPT_OSS_ROPE}
GEMMA_ROPE = {"full_attention": {"rope_type": "linear", "factor": 8.0}, "sliding_attention": {"rope_type": "default"}}
GEMMA3 = {"model_type": "gemma3_text", "max_position_embeddings": 131072, "rope_parameters": GEMMA_ROPE}
QWEN_VL = QWEN | {"rope_parameters": {"rope_type": "default", "mrope_section": [11, 11, 10]}}
CARD = "{type: yarn, factor: 4.0, original_max_position_embeddings: 32768}"
LLAMA_CARD = "{rope_type: llama3, factor: 16, original_max_position_embeddings: 8192}"


def yarn(factor, original):
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}


@pytest.mark.parametrize(
    ("model", "scaling", "max_length", "positions", "rope"),
    [
        (QWEN, "auto", 40961, 81920, yarn(2, 40960)),
        (QWEN, "auto", 131072, 163840, yarn(4, 40960)),
        (QWEN, CARD, 1024, 131072, yarn(4, 32768)),
        (QWEN, "linear", 81920, 40960, {"rope_type": "linear", "factor": 2}),
        (QWEN, "llama3", 81920, 81920, LLAMA3_ROPE | {"factor": 2, "original_max_position_embeddings": 40960}),
        (LLAMA, "auto", 2_000_000, 2**21, LLAMA3_ROPE | {"factor": 128}),
        (LLAMA, "{factor: 32}", 1024, 2**19, LLAMA3_ROPE | {"factor": 32}),
        (LLAMA, LLAMA_CARD, 1024, 2**18, LLAMA3_ROPE | {"factor": 16}),
        (GPT_OSS, "auto", 2**18, 2**18, GPT_OSS_ROPE | {"factor": 64}),
        (GEMMA3, "auto", 2**18, 2**18, GEMMA_ROPE | {"full_attention": {"rope_type": "linear", "factor": 16}}),
        (QWEN_VL, "auto", 81920, 81920, yarn(2, 40960) | {"mrope_section": [11, 11, 10]}),
    ],
)
def test_the_scaling_covers_max_length_and_is_not_applied_twice(model, scaling, max_length, positions, rope):
    config = load([f"{KEY}={scaling}", f"recipes.data.max_length={max_length}"])
    scaled = model | rope_settings(config, model)
    assert (scaled["max_position_embeddings"], scaled["rope_parameters"]) == (positions, rope)
    assert context_window(scaled) >= max_length
    assert rope_settings(config, scaled) == {}


@pytest.mark.parametrize("overrides", [["recipes.data.max_length=100000"], [f"{KEY}=auto"], [f"{KEY}=yarn"]])
def test_nothing_is_scaled_unasked_or_without_need(overrides):
    assert rope_settings(load(overrides), QWEN) == {}


@pytest.mark.parametrize(
    ("model", "scaling", "problem"),
    [
        (LLAMA, "yarn", "trained with llama3 scaling, which yarn would undo"),
        (LLAMA, "{factor: 4}", "a factor of 8 already"),
        (QWEN_VL, "linear", "multimodal RoPE"),
        (QWEN | {"rope_scaling": {"type": "longrope"}}, "auto", "cannot be scaled further"),
        ({"model_type": "gpt2", "n_positions": 1024}, "auto", "no rotary position embeddings"),
        (QWEN | {"model_type": "nemotron_h"}, "auto", "no rotary position embeddings"),
        (QWEN, "{rope_type: llama3, low_freq_factor: 4}", "less than high_freq_factor"),
        (QWEN, "{rope_type: linear, beta_fast: 4}", "beta_fast belongs to rope_type=yarn"),
        (QWEN, "dynamic", "'yarn', 'linear' or 'llama3'"),
    ],
)
def test_a_scaling_that_cannot_work_is_refused(model, scaling, problem):
    with pytest.raises(Refusal, match=problem):
        rope_settings(load([f"{KEY}={scaling}", "recipes.data.max_length=1000000"]), model)


def test_restating_a_models_own_scaling_keeps_its_window():
    assert context_window(LLAMA | rope_settings(load([f"{KEY}={LLAMA_CARD.replace('16', '8')}"]), LLAMA)) == 131072


def test_a_scaled_run_does_not_continue_an_unscaled_one():
    unscaled, scaled = (identity(load(overrides).recipes, None) for overrides in ([], [f"{KEY}=auto"]))
    with pytest.raises(Refusal, match="rope_scaling"):
        require_same_identity(unscaled, scaled, "The run", "recipes.run.name")


@pytest.mark.parametrize("role", ["model", "teacher"])
def test_a_launch_that_cannot_read_the_data_still_refuses_a_scaling(tmp_path, role):
    for name, config in {"good": QWEN, "bad": QWEN | {"rope_scaling": {"type": "longrope"}}}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(config))
    job = [f"{KEY}=auto", "recipes.data.max_length=100000", "instance_type=p5.48xlarge"]
    good = [*job, f"recipes.model.name_or_path={tmp_path / 'good'}"]
    make_plan(load(good), None)
    with_teacher = [*good, "technique=distill", f"recipes.technique.teacher={tmp_path / 'bad'}"]
    bad = with_teacher if role == "teacher" else [*job, f"recipes.model.name_or_path={tmp_path / 'bad'}"]
    with pytest.raises(Refusal, match="bad has RoPE of type longrope"):
        make_plan(load(bad), None)


def test_the_users_vllm_server_is_refused_since_it_has_the_published_rope():
    server = ["technique=rlvr", "recipes.technique.vllm=server", "recipes.technique.vllm_url=http://127.0.0.1:1"]
    with pytest.raises(Refusal, match="without its RoPE scaling"):
        rope_settings(load([*server, f"{KEY}={CARD}"]), QWEN)


@pytest.mark.parametrize(
    "text",
    [
        "model_name_or_path: a/b\nstage: sft\nrope_scaling: yarn\n",
        "base_model: a/b\noverrides_of_model_config:\n  rope_scaling: {type: yarn, factor: 2}\n",
    ],
)
def test_other_trainers_files_bring_their_scaling(tmp_path, text):
    (tmp_path / "peer.yaml").write_text(text)
    scaling = load([f"recipes={tmp_path / 'peer.yaml'}"]).recipes.model.rope_scaling
    assert (scaling.rope_type, scaling.factor) == ("yarn", 2 if "factor" in text else None)


@pytest.fixture(scope="module")
def short_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("short"), max_position_embeddings=64)


@pytest.fixture(scope="module")
def short_job(tiny_job, short_model):
    return [*tiny_job, f"recipes.model.name_or_path={short_model}", "recipes.data.max_length=256"]


@pytest.mark.slow
def test_the_data_report_says_what_was_scaled(short_job):
    def notes(*more):
        return " ".join(note.message for note in examine(load([*short_job, *more])).train.notes)

    assert "rope_scaling=auto extends it" in notes()
    assert "yarn with a factor of 4, for 256 tokens" in notes(f"{KEY}=auto")
    assert "past the context window" in notes(f"{KEY}={{factor: 2}}")
    assert "has no effect" in notes(f"{KEY}=auto", "recipes.data.max_length=64", "recipes.data.max_lost=1")


def assert_gradients_match(job, folder, rope):
    config = load([*job, "tuning=full", "recipes.data.limit=4"])
    examples = prepare(config).train
    plain_config = AutoConfig.from_pretrained(folder)
    plain_config.get_text_config().rope_parameters |= rope
    if plain_config.model_type == "mixtral":  # transformers cannot scale it with its default, None.
        plain_config.head_dim = 8
    plain = load_plain(folder, config=plain_config)
    plain_loss(plain, examples).backward()
    unscaled = load_plain(folder)
    plain_loss(unscaled, examples).backward()
    model, runner = our_model(config)
    runner.forward_backward(examples, range(len(examples)))
    torch.testing.assert_close(gradients(model.network), gradients(plain), atol=1e-5, rtol=1e-3)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(gradients(model.network), gradients(unscaled), atol=1e-5, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "rope",
    [
        yarn(4.0, 64),
        {"rope_type": "linear", "factor": 4.0},
        LLAMA3_ROPE | {"factor": 4.0, "original_max_position_embeddings": 64},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_gradients_are_those_of_plain_transformers_with_that_scaling(short_job, short_model, rope):
    assert_gradients_match([*short_job, f"{KEY}={rope['rope_type']}"], short_model, rope)


@pytest.mark.full
@pytest.mark.parametrize("name", [*NAMES, *NEWER])
def test_every_architecture_is_scaled_or_refused(tiny_job, tmp_path, name):
    folder = save_architecture(name, tmp_path)
    scaling = "{rope_type: yarn, factor: 64, original_max_position_embeddings: 8}"
    job = [*tiny_job, f"recipes.model.name_or_path={folder}", f"{KEY}={scaling}"]
    if name.startswith(("gemma4", "nemotron")):
        with pytest.raises(Refusal, match=KEY):
            examine(load(job))
    else:
        assert_gradients_match(job, folder, yarn(64.0, 8))


@pytest.mark.slow
@pytest.mark.parametrize("tuning", ["lora", "full"])
def test_the_saved_model_and_later_runs_keep_the_scaling(short_job, short_model, chats_file, tmp_path, tuning):
    job = [*short_job, f"tuning={tuning}", f"{KEY}=auto", "recipes.data.val_fraction=0.2"]
    run = train(tmp_path / "run", [*job, f"recipes.exp_manager.merge={tuning == 'lora'}"]).succeeded()
    validation = prepare(load(job)).val
    outputs = run.outputs
    full_model = outputs.merged_dir if tuning == "lora" else outputs.model_dir
    saved = json.loads((full_model / "config.json").read_text())
    assert (saved["max_position_embeddings"], saved["rope_scaling"]) == (256, yarn(4, 64))  # For transformers 4.

    code = re.search(r"```python\n(.*?)\ninputs = ", (outputs.model_dir / "README.md").read_text(), re.DOTALL)[1]
    code = code.replace("path/to/this/folder", str(outputs.model_dir))
    from_card = {}
    exec(code.replace("path/to/the/base/model", str(short_model)), from_card)
    for model in (load_plain(full_model), from_card["model"], ExportedModel(load(job), outputs.model_dir).network):
        assert plain_loss(model, validation).item() == pytest.approx(run.column("val_loss")[-1], abs=1e-4)

    for more in ([f"recipes.data.train={chats_file}"], ["technique=evaluate", f"recipes.data.val={chats_file}"]):
        later = load([f"model={run.folder.path}", "recipes.data.max_length=200", *more])
        assert ModelSource(later).config.rope_parameters.items() >= yarn(4, 64).items()
    longer = load([f"model={run.folder.path}", "recipes.data.max_length=500", f"{KEY}=auto"])
    assert ModelSource(longer).config.rope_parameters.items() >= yarn(8, 64).items()


@pytest.fixture(scope="module")
def linear_run(short_job, tmp_path_factory):
    job = [*short_job, "tuning=lora", f"{KEY}=linear", "recipes.training.max_steps=1"]
    return train(tmp_path_factory.mktemp("linear") / "run", job).succeeded()


@pytest.mark.slow
def test_chat_and_predict_take_all_of_a_linearly_scaled_window(linear_run):
    model = AnsweringModel(linear_run.folder, linear_run.outputs.model_dir)
    inputs = [ModelInput("x" * 200, 0), ModelInput("x" * 300, 1)]
    with model.generating():
        within, past = model.answer(inputs, Sampling(2, 0, 1, 0), lambda _: False)
    assert not within.problem
    assert "context of 256" in past.problem


@pytest.mark.slow
def test_a_checkpoint_keeps_the_scaling_of_a_starting_adapter_that_is_gone(linear_run, short_job, tmp_path):
    start = shutil.copytree(linear_run.outputs.model_dir, tmp_path / "start")
    job = [*short_job, "tuning=lora", f"recipes.model.adapter={start}", "recipes.training.max_steps=1"]
    run = train(tmp_path / "run", job).succeeded()
    shutil.rmtree(start)
    with trained_model(run.folder, 1, "float32", beside=tmp_path / "export") as (adapter, _):
        assert ModelSource(run.folder.config(), adapter).config.rope_parameters["factor"] == 4


@pytest.mark.slow
def test_no_sample_is_generated_from_a_huge_prompt(linear_run, caplog):
    example = Example((TokenSequence(np.full(40_001, 5, np.int32), np.arange(40_001) == 40_000),), "line 1")
    show_before_and_after(linear_run.folder.config(), linear_run.outputs, example)
    assert "No sample is shown for a prompt of 40,000 tokens" in caplog.text
    assert not linear_run.outputs.sample_file.exists()
