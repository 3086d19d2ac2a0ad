"""The table of recipe names, names.yaml."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from launcher.recipe.yaml_files import read_table

_DEFAULTS = {"cluster": "slurm", "instance": "p5.48xlarge", "nodes": 1}


@dataclass(frozen=True)
class AwsRecipe:
    settings: dict[str, Any]  # As overrides would give them: groups, our keys, and a few of AWS's.
    recovers_in_memory: bool
    note: str | None = None  # How it differs here.

    @property
    def technique(self) -> str:
        return str(self.settings["technique"])


@cache
def table() -> Any:
    return read_table(Path(__file__).with_name("names.yaml"))


def _recipe(series: dict[str, Any], model: str | None, own: dict[str, Any]) -> AwsRecipe:
    words = _DEFAULTS | series["usual"] | own
    trainer = table()["trainers"][series["trainer"]]
    shared = trainer.get("always", {}) | trainer.get(words["technique"], {})
    if words.get("tuning") == "lora":
        shared |= trainer.get("adapters", {})
    settings = {table()["words"].get(word, word): value for word, value in words.items()}
    # With no model, as in evaluation, the user has to give one.
    settings["recipes.model.name_or_path"] = model or "???"
    return AwsRecipe(shared | settings, "recovers_in_memory" in trainer, series.get("note"))


@cache
def names() -> dict[str, AwsRecipe]:
    models = {spelling: model for model, spellings in table()["models"].items() for spelling in spellings}
    recipes = {}
    for series in table()["series"]:
        for folder, members in series["folders"].items():
            for member in members:
                spelling = next(iter(member)) if isinstance(member, dict) else member
                own = member[spelling] if isinstance(member, dict) else {}
                name = f"{series.get('under', 'fine-tuning')}/{folder}/{series['name'].replace('*', spelling)}"
                recipes[name] = _recipe(series, models.get(spelling), own)
    return recipes


def find(name: str) -> AwsRecipe | None:
    """AWS's README files some fine-tuning recipes under training/, so either folder finds a recipe."""
    folder, _, rest = name.partition("/")
    folders = ("fine-tuning", "training") if folder in ("fine-tuning", "training") else (folder,)
    return next((names()[f"{each}/{rest}"] for each in folders if f"{each}/{rest}" in names()), None)
