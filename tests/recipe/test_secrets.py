import uuid

import pytest

from launcher.recipe.compose import load
from launcher.recipe.saved import read_saved, saved_text
from launcher.recipe.secrets import hub_token, plain_variables, resolve_secrets
from launcher.support.errors import Refusal


@pytest.fixture
def token():
    """A new one for each test, since a secret that was once seen stays masked in this process."""
    return f"hf_{uuid.uuid4().hex}"


@pytest.mark.parametrize(
    "key",
    [
        "recipes.model.hf_access_token",
        "recipes.run.hf_access_token",
        "env_vars.HF_TOKEN",
        "env_vars.WANDB_API_KEY",
        "env_vars.PGPASSWORD",
    ],
)
def test_a_typed_secret_reaches_the_job_and_nothing_else(cli, tmp_path, key):
    secret = f"s3cr${{et}}-{uuid.uuid4().hex}"
    overrides = [f"{key}={secret}", "recipes.run.name=first"]
    config = load(overrides)
    assert secret in resolve_secrets(config).values()
    results = [
        cli("show", *overrides),
        cli("show", "--json", *overrides),
        cli(*overrides, "--cfg", "job"),
        cli(*overrides, "technique=script", "dry_run=true"),
    ]
    assert [result.status for result in results] == [0] * 4
    written = [path.read_text() for path in tmp_path.rglob("*") if path.is_file()]
    assert written
    assert secret[-32:] not in repr([results, written, config, plain_variables(config)])


@pytest.mark.parametrize(
    "arguments",
    [
        ["recipes.model.hf_acess_token=TOKEN"],
        ["+hf_token=TOKEN"],
        ["recipes.model.hf_access_token=", "TOKEN"],
        ["recipes.model.hf_access_token:TOKEN"],
        ["recipes.model.hf_access_token=TOKEN", "recipes.tuning.rank=0"],
        ["recipes.model.dtype=TOKEN"],
        ["recipes.model={hf_access_token: TOKEN"],
        ["env_vars={HF_TOKEN:TOKEN,(}"],
        ["-m", "recipes.model.hf_access_token=range(TOKEN)"],
    ],
)
def test_a_slip_on_the_command_line_shows_no_token(cli, monkeypatch, token, arguments):
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    result = cli(*(argument.replace("TOKEN", token) for argument in arguments))
    assert result.status == 2 and token not in result.out + result.err


@pytest.mark.parametrize("place", ["recipes/mine.yaml", "site.yaml", "tuning/lora.yaml"])
@pytest.mark.parametrize(
    "text",
    [
        "model:\n  hf_acess_token: SECRET",
        "model:\n  hf_access_token:SECRET",
        "model: {hf_access_token:SECRET}",
        "model:\n  hf_access_token: SECRET: x",
        'model:\n  hf_access_token: "SECRET',
        "env_vars:\n  DB_PASSWORD: *SECRET",
        "env_vars:\n  DB_PASSWORD: !SECRET",
        "env_vars:\n  - DB_PASSWORD=SECRET",
        "env_vars:\n  DB_PASSWORD: ${SECRET\ntraining: {epochs: 0}",
    ],
)
def test_a_slip_in_a_file_shows_no_secret(cli, own, monkeypatch, place, text):
    secret = uuid.uuid4().hex
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    own("recipes/mine.yaml", "tuning: lora")
    own(place, text.replace("SECRET", secret))
    result = cli("recipes=mine")
    assert result.status == 2 and secret not in result.out + result.err


def test_a_saved_recipe_refers_to_the_variable(write, monkeypatch, token):
    saved = write("recipe.yaml", saved_text(load([f"recipes.model.hf_access_token={token}"])))
    with pytest.raises(Refusal, match="HF_TOKEN, which is not set"):
        resolve_secrets(read_saved(saved))
    monkeypatch.setenv("HF_TOKEN", token)
    assert hub_token(read_saved(saved)) == token
    assert resolve_secrets(load([f"recipes={saved}"])) == {"HF_TOKEN": token}


def test_a_reference_to_a_secret_stays_a_reference_under_any_name(write, monkeypatch, token):
    monkeypatch.setenv("MY_TOKEN", token)
    text = "model.hf_access_token: ${oc.env:MY_TOKEN}\nenv_vars:\n  AUTH: ${oc.env:MY_TOKEN}\n  MAX_TOKENS: 5"
    config = load([f"recipes={write('a.yaml', text)}"])
    assert token not in saved_text(config)
    assert resolve_secrets(config) == {"HF_TOKEN": token, "AUTH": token}
    assert plain_variables(config) == {"MAX_TOKENS": "5"}


def test_an_optional_reference_asks_for_nothing(write):
    assert resolve_secrets(load([f"recipes={write('a.yaml', 'model.hf_access_token: ${oc.env:HF_TOKEN,null}')}"])) == {}


@pytest.mark.parametrize("reference", ["${oc.env:HF_TOKEN}", "${recipes.model.hf_access_token}", "${env_vars}"])
def test_no_other_key_can_pick_a_secret_up(write, cli, monkeypatch, token, reference):
    monkeypatch.setenv("HF_TOKEN", token)
    text = f"model.hf_access_token: {token}\nenv_vars.HF_TOKEN: {token}\ndata.system_prompt: Use {reference}"
    result = cli("show", f"recipes={write('a.yaml', text)}")
    assert token not in result.out + result.err


def test_a_saved_file_with_a_token_typed_into_it_is_masked_in_a_diff(write, cli, token):
    write("run/recipe.yaml", saved_text(load([])).replace("hf_access_token: null", f"hf_access_token: {token}"))
    result = cli("diff", "demo", "run")
    assert "hf_access_token" in result.out and token not in result.out
