import json

import pytest
import yaml

from launcher.recipe.compose import load
from launcher.recipe.saved import saved_text

RECIPE = """\
# @package _global_
# Mon modèle.
defaults:
  - override /model: qwen3_8b
  - override /tuning: qlora
recipes:
  run:
    name: 007
  data:
    system_prompt: Café
  training:
    learning_rate: 1e-4
"""
SAME_RECIPE = {
    "crlf": RECIPE.replace("\n", "\r\n").encode(),
    "bom": RECIPE.encode("utf-8-sig"),
    "utf-16": RECIPE.encode("utf-16"),
    "windows-1252": RECIPE.encode("cp1252"),
    "no-break spaces": RECIPE.replace("  ", "\xa0\xa0").replace("name: ", "name:\xa0"),
    "no package line": RECIPE.partition("\n")[2],
    "document marks": f"---\n{RECIPE}...\n",
    "blank sections": f"{RECIPE}  trainer:\n  exp_manager: {{exp_dir: ''}}\nenv_vars:\n",
    "groups as keys, sections at the top, dotted keys": (
        "model: qwen3_8b\ntuning: qlora\nrun.name: 007\ndata: {system_prompt: Café}\ntraining.learning_rate: 0.0001"
    ),
    "json": json.dumps(
        {
            "model": {"name_or_path": "Qwen/Qwen3-8B"},
            "recipes": {"run": {"name": "007"}, "tuning": {"method": "qlora"}, "training": {"learning_rate": 1e-4}},
            "data": {"system_prompt": "Café"},
        }
    ),
}


def test_a_recipe_file_by_its_path(write):
    recipe = load([f"recipes={write('my recipes/v2 (final).yml', RECIPE)}"]).recipes
    assert (recipe.model.name_or_path, recipe.tuning.method) == ("Qwen/Qwen3-8B", "qlora")
    assert (recipe.run.name, recipe.data.system_prompt, recipe.training.learning_rate) == ("007", "Café", 1e-4)


@pytest.mark.parametrize("form", SAME_RECIPE)
def test_a_recipe_reads_the_same_however_it_was_saved(write, form):
    assert load([f"recipes={write('a.yaml', SAME_RECIPE[form])}"]) == load([f"recipes={write('b.yaml', RECIPE)}"])


def _doubling(line):
    return "env_vars:\n  A0: &a0 x\n" + "".join(line.format(n=n, last=n - 1) for n in range(1, 60))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("training:\n\tepochs: 2", "line 2: not valid YAML: it is indented with a tab"),
        ("training:\n  epochs: 2\n  epochs: 3", "line 3: not valid YAML: epochs is given twice"),
        ('data:\n  train: "C:\\data\\x.jsonl"', "single quotes"),
        ("# Nothing yet.", "holds no settings"),
        ("- a\n- b", "must hold keys and values"),
        ("training:\n  epocs: 2", "Did you mean recipes.training.epochs?"),
        ("training:\n  epochs:2", "a space follows each colon"),
        ("training:\n  learning_rate: 0,001", "recipes.training.learning_rate: should be a valid number"),
        ("data:\n  train: ???", "recipes.data.train: required"),
        ("defaults:\n  - override /model: qwen3_8", "Did you mean qwen3_8b"),
        ("defaults:\n  - override /modle: qwen3_8b", "modle: there is no"),
        ("defaults: [[1]]", "entry 1 under `defaults`"),
        ("defaults: [_self_, demo]", "put `_self_` after"),
        ("run:\n  name: ${nowhere}", "recipes.run.name: cannot resolve"),
        ("run:\n  name: ${recipes.run.name}", "recipes.run.name: cannot resolve"),
        ("run:\n  name: a${", "recipes.run.name: its ${...} is not valid"),
        ("format_version: 99", "newer Hyperlaunch"),
        ("a: " + "[" * 50 + "]" * 50, "32 levels"),
        ("# " + "x" * 300_000, "too large for a recipe"),
        (_doubling("  A{n}: &a{n} [*a{last}, *a{last}]\n"), "counting its aliases"),
        (_doubling("  A{n}: ${{.A{last}}}${{.A{last}}}\n"), "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_faulty_file_gets_one_plain_error(write, refused, text, expected):
    (problem,) = refused(f"recipes={write('faulty.yaml', text)}")
    assert expected in problem


def test_a_recipe_extends_ours_and_the_file_beside_it(write, refused):
    write("team/base.yaml", "defaults: [fine-tuning/qwen/qwen3_8b_qlora_fsdp]\ntraining: {epochs: 3, max_grad_norm: 2}")
    recipe = load(
        [f"recipes={write('team/mine.yaml', 'defaults: [base, _self_]' + chr(10) + 'training.epochs: 4')}"]
    ).recipes
    assert (recipe.model.name_or_path, recipe.trainer.strategy) == ("Qwen/Qwen3-8B", "fsdp")
    assert (recipe.training.epochs, recipe.training.max_grad_norm) == (4, 2)
    write("team/base.yaml", "defaults: [mine]")
    assert "extends itself" in refused("recipes=team/mine.yaml")[0]


def test_an_override_changes_one_of_two_keys_that_share_an_alias(write):
    path = write("a.yaml", "cluster: {type: slurm, srun_args: &args [--a], sbatch_args: *args}")
    cluster = load([f"recipes={path}", "cluster.srun_args.0=--b"]).cluster
    assert (list(cluster.srun_args), list(cluster.sbatch_args)) == (["--b"], ["--a"])


def test_interpolation_sees_overrides_defaults_and_the_environment(write, cli, monkeypatch):
    monkeypatch.setenv("TEAM", "blue")
    name = "${oc.env:TEAM}-r${recipes.tuning.rank}-s${.seed}"
    arguments = [f"recipes={write('a.yaml', f'run: {{name: {name!r}}}')}", "recipes.tuning.rank=8", "--cfg", "job"]
    assert yaml.safe_load(cli(*arguments).out)["recipes"]["run"]["name"] == name
    assert yaml.safe_load(cli(*arguments, "--resolve").out)["recipes"]["run"]["name"] == "blue-r8-s0"


def test_what_show_prints_is_a_recipe(write, cli):
    overrides = ["recipes=fine-tuning/llama/llama3_3_70b_full", "cluster=k8s", "cluster.namespace=007"]
    assert load([f"recipes={write('copy.yaml', cli('show', *overrides).out)}"]) == load(overrides)


def test_groups_on_the_command_line_win_over_a_saved_recipe(write):
    saved = write("run/recipe.yaml", saved_text(load(["cluster=slurm", "cluster.partition=gpu", "technique=script"])))
    assert load([f"recipes={saved.parent}"]).cluster.partition == "gpu"
    assert load([f"recipes={saved}", "cluster=slurm"]).cluster.partition == "gpu"
    config = load([f"recipes={saved}", "cluster=k8s", "technique=sft", "tuning=dora", "model=qwen3_8b"])
    recipe = config.recipes
    assert (config.cluster.type, recipe.technique.name, recipe.tuning.method) == ("k8s", "sft", "dora")
    assert recipe.model.name_or_path == "Qwen/Qwen3-8B"


def test_diff_of_a_recipe_and_a_run_folder(write, cli):
    write("results/first/recipe.yaml", saved_text(load(["recipes.tuning.rank=8"])))
    assert cli("diff", "demo", "first").out == "recipes.tuning.rank: 16 -> 8\n"
    assert cli("diff", "results/first", "demo", "--json").json() == {"recipes.tuning.rank": [8, 16]}
    assert cli("diff", "demo", "demo").out == "No differences.\n"
    unknown = cli("diff", "demo", "frist")
    assert unknown.status == 2 and "Did you mean first?" in unknown.err
