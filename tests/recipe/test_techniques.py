"""Techniques come from the registry, and need no file in recipes_collection/technique."""

import subprocess
import sys

import pytest

from launcher.recipe.compose import load
from launcher.recipe.composition.catalog import config_folders
from launcher.recipe.listing import group_entries
from launcher.recipe.schema.techniques.registry import TECHNIQUES

# The schema is built when its package is imported, so the line has to be in the registry's source by then.
NEW_TECHNIQUE = """
import sys
from importlib.machinery import SourceFileLoader

def get_code(loader, name, original=SourceFileLoader.get_code):
    if name != "launcher.recipe.schema.techniques.registry":
        return original(loader, name)
    line = '"orpo": Registration("orpo:OrpoConfig", "orpo:Orpo"),'
    return compile(loader.get_source(name).replace("TECHNIQUES = {", "TECHNIQUES = {" + line), loader.path, "exec")

SourceFileLoader.get_code = get_code
sys.path.insert(0, sys.argv[1])
from launcher.recipe.compose import load

for technique in ("orpo", "dpo"):
    recipe = load([f"technique={technique}", "model=qwen3_8b", "tuning=full", "recipes.data.train=a/b"]).recipes
    print(recipe.technique.name, recipe.training.learning_rate, recipe.training.global_batch_size)
"""
ORPO = """
from typing import Literal

from launcher.recipe.schema.techniques.base import ComputeProfile, TechniqueConfig

class OrpoConfig(TechniqueConfig):
    job_kind = "train"
    data_kind = "pairs"
    name: Literal["orpo"]

    def compute_profile(self):
        return ComputeProfile(sequences_per_example=2)
"""


def test_every_registered_technique_is_listed():
    assert list(group_entries(config_folders())["technique"]) == sorted(TECHNIQUES)


def test_a_misspelled_technique_gets_the_registered_name(refused):
    (problem,) = refused("technique=pretrian")
    assert "Did you mean pretrain?" in problem


def test_a_users_file_can_extend_a_technique_or_set_its_defaults(own):
    own("technique/dpo.yaml", "beta: 0.5\n")
    own("technique/ipo.yaml", "defaults: [dpo]\nloss: ipo\n")
    technique = load(["technique=ipo"]).recipes.technique
    assert (technique.name, technique.beta, technique.loss) == ("dpo", 0.5, "ipo")


def test_the_name_keeps_its_released_place_in_saved_recipes():
    assert next(iter(load(["technique=dpo"]).recipes.technique.model_dump())) == "name"
    assert list(load(["technique=rlvr"]).recipes.technique.model_dump())[-2:] == ["saved_groups", "name"]


@pytest.mark.slow
def test_a_new_technique_takes_the_size_defaults_of_its_kind_of_data(write):
    folder = write("orpo.py", ORPO).parent
    output = subprocess.check_output([sys.executable, "-c", NEW_TECHNIQUE, folder], text=True)
    assert output == "orpo 5e-07 32\ndpo 5e-07 32\n"


def test_grpo_is_another_name_for_rlvr(write, own):
    settings = ["recipes.technique.group_size=4"]
    expected = load(["technique=rlvr", *settings])
    assert load(["technique=grpo", *settings]) == load(["recipes.technique.name=grpo", *settings]) == expected
    shipped = "recipes=fine-tuning/qwen/qwen3_8b_rlvr"
    assert load([shipped, "technique=grpo"], check_files=False) == load([shipped], check_files=False)
    for text in ("defaults: [demo, {override /technique: grpo}]", "{defaults: [demo], technique: {name: grpo}}"):
        assert load([f"recipes={write('mine.yaml', text)}", *settings]) == expected
    own("technique/grpo.yaml", "{defaults: [rlvr], group_size: 6}")
    assert load(["technique=grpo"]).recipes.technique.group_size == 6
