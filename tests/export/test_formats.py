"""`export`'s formats and options, its check, and the system prompt that a model carries."""

import json
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from launcher.api import Failure, Refusal, Run
from launcher.data.prepare import prepare
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.recipe.compose import load
from launcher.recipe.template_defaults import with_defaults
from launcher.training.outputs import export
from launcher.training.outputs.ollama import modelfile
from tests.export.support import HOSTILE, QUESTION, SYSTEM_PROMPT, chatml, prompt_of
from tests.support import tiny

pytestmark = [pytest.mark.slow, pytest.mark.integration]
IDS = torch.arange(3, 40)[None]


def copy_of(run, tmp_path):
    return Run.find(str(shutil.copytree(run.folder.path, tmp_path / "results/run")))


def test_an_adapter_from_a_checkpoint_is_the_merged_model_of_that_step(trained, tmp_path):
    run = trained()
    adapter = AutoPeftModelForCausalLM.from_pretrained(run.export(tmp_path / "adapter", step=2, format="adapter"))
    merged = AutoModelForCausalLM.from_pretrained(run.export(tmp_path / "merged", step=2))
    last = AutoPeftModelForCausalLM.from_pretrained(run.model_path())
    torch.testing.assert_close(adapter(IDS).logits, merged(IDS).logits, atol=1e-4, rtol=0)
    assert (adapter(IDS).logits - last(IDS).logits).abs().max() > 0.01


@pytest.mark.parametrize(("tuning", "format"), [((), "merged"), ((), "adapter"), (("tuning=full",), "merged")])
def test_dtype_rounds_the_weights(trained, tmp_path, caplog, tuning, format):
    run = trained(*tuning)
    exact, rounded = (
        load_file(next(run.export(tmp_path / dtype, format=format, dtype=dtype).glob("*.safetensors")))
        for dtype in ("float32", "bfloat16")
    )
    torch.testing.assert_close(rounded, {name: each.bfloat16() for name, each in exact.items()}, atol=0, rtol=0)
    assert caplog.text.count("Checked: the trained model's prompt tokens, and its logits") == 2
    assert "its logits within 0.01%." in caplog.text
    assert "Rounding" not in caplog.text


def test_rounding_away_a_small_adapter_is_warned_of(trained, tmp_path, caplog):
    run = copy_of(trained(), tmp_path)
    path = run.model_path() / "adapter_model.safetensors"
    save_file({name: each / 100 if "lora_B" in name else each for name, each in load_file(path).items()}, path)
    run.export(dtype="float16", check=False)
    assert "Rounding" not in caplog.text
    run.export(dtype="bfloat16", check=False)
    assert "Rounding the merged weights to bfloat16 loses much of this adapter" in caplog.text


@pytest.mark.parametrize(("broken", "problem"), [("_merge", "logits are off"), ("with_defaults", "other tokens")])
def test_an_export_that_differs_is_not_saved(trained, tmp_path, monkeypatch, broken, problem):
    faults = {"_merge": lambda *_: None, "with_defaults": lambda *_: tiny.CHAT_TEMPLATE}
    monkeypatch.setattr(export, broken, faults[broken])
    with pytest.raises(Failure, match=problem):
        trained().export(tmp_path / "merged")
    assert list(tmp_path.iterdir()) == []
    assert (trained().export(tmp_path / "merged", check=False) / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "adapter"}, "has no adapter"),
        ({"format": "onnx"}, "not one of merged, adapter, gguf"),
        ({"dtype": "bf16"}, "Did you mean bfloat16"),
        ({"quantization": "Q8_0"}, "Add --format gguf"),
        ({"format": "gguf"}, "git clone"),
        ({"public": True}, "Add --push-to-hub"),
        ({"push_to_hub": "a/b/c"}, "OWNER/NAME"),
        ({"push_to_hub": "mine"}, "OWNER/mine"),
    ],
)
def test_bad_options_are_refused(trained, tmp_path, monkeypatch, options, message):
    run = trained("tuning=full")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Refusal, match=message):
        run.export(tmp_path / "out", **options)
    assert list(tmp_path.iterdir()) == []


def test_the_commands_take_a_results_folder_and_an_unfinished_run(trained, tmp_path, cli):
    run = copy_of(trained(), tmp_path / "elsewhere")
    where = f"base_results_dir={run.folder.path.parent}"
    finished = cli("generate", "run", "1+2", where, "--max-new-tokens", 4)
    shutil.rmtree(run.folder.path / "model")
    assert cli("generate", "run", where, "1+2", "--max-new-tokens", 4).out == finished.out != ""
    assert str(run.folder.path / "export-adapter") in cli("export", "run", where, "--format", "adapter").out
    assert cli("export", "run", where, "recipes.run.seed=1").status == 2
    assert cli("generate", "run", where, "two", "words").status == 2
    assert (run.folder.set_aside() / "export-adapter/README.md").exists()


def test_a_default_system_prompt_stays_text_and_gives_way(tmp_path):
    tokenizer = tiny.byte_tokenizer()
    template = with_defaults(tiny.CHAT_TEMPLATE + "{{ opening }}", "Earlier", {"opening": "earlier"})
    tokenizer.chat_template = with_defaults(template, HOSTILE, {"opening": HOSTILE})
    tokenizer.save_pretrained(tmp_path)
    assert "Earlier" not in tokenizer.chat_template
    assert prompt_of(tmp_path) == chatml(HOSTILE) + HOSTILE
    assert prompt_of(tmp_path, [{"role": "system", "content": "Mine"}, *QUESTION], opening="") == chatml("Mine")
    text = modelfile("a.gguf", tokenizer, [2], is_chat=True)
    assert text.count('"""') == 2
    assert [line for line in text.splitlines() if not line.startswith("{{")][2:] == [
        'PARAMETER stop "<|im_end|>"',
        "PARAMETER repeat_penalty 1",
    ]


def test_a_model_from_an_earlier_release_gets_its_system_prompt_on_export(trained, tmp_path):
    run = copy_of(trained(), tmp_path)
    (run.model_path() / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE)
    assert SYSTEM_PROMPT not in prompt_of(run.model_path())
    assert prompt_of(run.export()) == chatml(SYSTEM_PROMPT)


@pytest.mark.parametrize("key", ["name_or_path", "adapter"])
def test_a_chained_run_keeps_the_system_prompt_unless_it_has_its_own(trained, tiny_job, tmp_path, key):
    first = trained().model_path() if key == "adapter" else trained().export(tmp_path / "merged")
    for own, expected in (([], SYSTEM_PROMPT), (["recipes.data.system_prompt=Other"], "Other")):
        config = load([*tiny_job, f"recipes.model.{key}={first}", *own])
        text = TokenizerFiles.of(config).load().decode(prepare(config).train[0].sequences[0].ids.tolist())
        assert text.startswith(f"<|im_start|>system\n{expected}<|im_end|>\n<|im_start|>user")
        export._write_tokenizer_files(config, export.ModelSource(config), tmp_path / "saved", with_images=False)
        assert prompt_of(tmp_path / "saved") == chatml(expected)
        assert expected in json.loads((tmp_path / "saved/tokenizer_config.json").read_text())["chat_template"]

    config = load([*tiny_job, f"recipes.model.{key}={first}", "recipes.data.inherit_system_prompt=false"])
    text = TokenizerFiles.of(config).load().decode(prepare(config).train[0].sequences[0].ids.tolist())
    assert text.startswith("<|im_start|>user")
    export._write_tokenizer_files(config, export.ModelSource(config), tmp_path / "saved", with_images=False)
    assert prompt_of(tmp_path / "saved").startswith("<|im_start|>user")
