"""A saved adapter or model carries the `chat_template_kwargs` that it was trained with."""

import json

import pytest

from launcher.api import load
from launcher.api.server_commands import VLLM, ServerProgram
from launcher.data.prepare import prepare
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.recipe.template_defaults import saved_template_kwargs, with_defaults
from tests.inputs.support import LOCAL
from tests.support import tiny

TEMPLATE = "{{ tone }} {{ effort }} " + tiny.CHAT_TEMPLATE


def save_template(folder, template):
    folder.mkdir()
    (folder / "chat_template.jinja").write_text(template)
    return folder


def test_the_variables_are_read_back_as_the_template_uses_them(tmp_path):
    own_default = "{{ a }}{{ b }}{{ c }}{{ d }}\n" + with_defaults("{{ own }}", None, {"own": 1})
    first = with_defaults(own_default, "Be brief.", {"a": False, "b": 1, "c": -1e-05})
    second = with_defaults(first, None, {"b": 2, "d": 'a "text" %}\n'})
    expected = {"a": False, "b": 2, "c": -1e-05, "d": 'a "text" %}\n'}
    assert saved_template_kwargs(save_template(tmp_path / "model", second)) == expected
    assert saved_template_kwargs(tmp_path) == {}


@pytest.mark.slow
def test_a_run_from_an_adapter_trains_and_saves_its_variables_unless_it_has_its_own(project):
    from launcher.training.outputs import export

    (project / "base/chat_template.jinja").write_text(TEMPLATE)
    adapter = save_template(project / "adapter", with_defaults(TEMPLATE, None, {"tone": "dry", "effort": "low"}))
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 32}))
    config = load([*LOCAL, f"recipes.model.adapter={adapter}", "+recipes.model.chat_template_kwargs.effort=high"])
    text = TokenizerFiles.of(config).load().decode(prepare(config).train[0].sequences[0].ids.tolist())
    assert text.startswith("dry high <|im_start|>")
    export._write_tokenizer_files(config, export.ModelSource(config), project / "saved", with_images=False)
    assert saved_template_kwargs(project / "saved") == {"tone": "dry", "effort": "high"}


def test_a_server_is_given_the_variables_of_a_merged_model(tmp_path):
    merged = save_template(tmp_path / "merged", with_defaults(TEMPLATE, None, {"tone": "dry"}))
    command = ServerProgram(VLLM, ["vllm"]).command(load([]), merged, "run", "127.0.0.1", 8000)
    assert command[-2:] == ["--default-chat-template-kwargs", '{"tone": "dry"}']
