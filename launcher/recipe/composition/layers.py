"""Layers, which hold the settings of one source each, and the draft that they are merged into."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from launcher.recipe.composition.catalog import Folders, has_option
from launcher.recipe.composition.interpolation import as_literal
from launcher.recipe.composition.overrides import KIND_KEYS, Override
from launcher.recipe.identity import has_default_name
from launcher.recipe.keys import GROUPS, delete_key, flatten, get_key, normalize, set_key
from launcher.recipe.schema import Config, Recipe
from launcher.recipe.schema.techniques.grpo import (
    BEGAN_UNCORRECTED_KEY,
    VLLM_CHOICE_KEY,
    VLLM_KEY,
)
from launcher.recipe.schema.techniques.registry import TECHNIQUE_ALIASES
from launcher.recipe.schema.techniques.rollouts import DEFAULT_VLLM_MEMORY_SHARE
from launcher.support.errors import Refusal
from launcher.support.files import without_version


@dataclass
class Layer:
    """The settings of one source: site.yaml, a recipe or the command line."""

    options: dict[str, str] = field(default_factory=dict)  # By group, as in `cluster=ours`.
    kinds: dict[str, str] = field(default_factory=dict)  # As in `cluster_type=slurm`, which any Slurm option meets.
    values: dict[str, Any] = field(default_factory=dict)
    extends: list[str] = field(default_factory=list)  # Recipes that are merged under this one.
    is_suggestion: bool = False  # A shipped recipe: the site's cluster and instance type win over its own.
    is_saved: bool = False  # A run's recipe.yaml, which has every key.
    path: Path | None = None  # Its file.
    summary: dict[str, Any] | None = None  # Of a recipe with another schema than ours: its columns in the listing.

    def settings(self) -> dict[str, Any]:
        """Return the layer's values by dotted key. A group's option is under the group's name."""
        return self.kinds | self.options | flatten(self.values)


@dataclass
class TranslationReport:
    """What the one warning about another trainer's file says."""

    source: str
    unused: list[str] = field(default_factory=list)  # The file's keys that have no effect.
    notes: list[str] = field(default_factory=list)  # Sentences on what is done differently here.
    origins: dict[str, str | None] = field(default_factory=dict)  # By our key, the file's. None for a tool's default.

    def warning(self, unused_here: Collection[str]) -> str | None:
        """Return the warning. `unused_here` has those of our keys that the other settings leave without effect."""
        keys = {*self.unused, *(theirs for ours, theirs in self.origins.items() if theirs and ours in unused_here)}
        sentences = [f"These keys have no effect here: {', '.join(sorted(keys))}."] if keys else []
        sentences += dict.fromkeys(self.notes)
        return f"{self.source}: {' '.join(sentences)}" if sentences else None


@dataclass
class Draft:
    """A config during composition. Problems are collected, so that the user sees all of them at once."""

    folders: Folders
    tree: dict[str, Any] = field(default_factory=dict)  # Its interpolations are not resolved yet.
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  # Shown only if the config turns out valid.
    failed_keys: list[str] = field(default_factory=list)  # Further errors under these would only repeat a problem.
    is_translated: bool = False  # Whether a name or key was given in another launcher's spelling.
    spellings: dict[str, str] = field(default_factory=dict)  # By our key, the one that the user wrote.
    implied_layers: list[Layer] = field(default_factory=list)  # By translated overrides. They go under the recipe.
    reports: list[TranslationReport] = field(default_factory=list)
    run_recipe: Path | None = None  # The earlier run's recipe.yaml that it repeats or varies.
    given_keys: set[str] = field(default_factory=set)  # Those that are set above that recipe.

    @contextmanager
    def collecting_problems(self) -> Iterator[None]:
        try:
            yield
        except Refusal as refusal:
            self.problems += refusal.problems


def command_line_layer(overrides: Sequence[Override], draft: Draft) -> Layer:
    """Return the layer of the overrides that choose a group's option. The others are applied after merging."""
    layer = Layer()
    for override in (override for override in overrides if override.chooses_option):
        if override.deletes:
            draft.problems.append(f"{override.key} cannot be removed. Choose another with {override.key}=NAME.")
        elif override.key in GROUPS:
            layer.options[override.key] = override.given
        else:
            set_key(layer.values, override.key, override.given)
    return _extract_kinds(layer)


def is_recipe_file_key(key: str) -> bool:
    """Return whether a key may be at the top of one of our recipe files."""
    sections = (*Config.model_fields, *Recipe.model_fields)
    return key.partition(".")[0] in (*sections, "cluster_type", "defaults", "format_version", "hydra")


def file_layer(content: dict[str, Any], path: Path) -> Layer:
    """Return the layer of a recipe file, a saved recipe or site.yaml."""
    layer = Layer(is_saved="format_version" in content, path=path)
    if layer.is_saved:
        content = _as_new_run(content, path)
    _read_defaults(content.pop("defaults", None) or [], layer, path)
    content.pop("hydra", None)  # Hydra writes no logs or folders here, so its own settings have no effect.
    layer.options |= {group: content.pop(group) for group in GROUPS if isinstance(content.get(group), str)}
    # A recipe's sections may be at the top of its file, without `recipes:`.
    prefixes = {key: "recipes." for key in content if key.partition(".")[0] in Recipe.model_fields}
    layer.values = normalize({prefixes.get(key, "") + key: value for key, value in content.items()})
    return _extract_kinds(layer)


def _as_new_run(saved: dict[str, Any], path: Path) -> dict[str, Any]:
    """Return a saved recipe without the keys that tie it to its run. It is resolved already, so `${` is escaped."""
    if not str(saved["format_version"]).isdecimal():
        raise Refusal(f"{path}: format_version should be a whole number. Remove the line.")
    saved = without_version(saved, path)
    delete_key(saved, "recipes.run.fresh_at")
    delete_key(saved, "recipes.run.inputs")
    delete_key(saved, VLLM_CHOICE_KEY)
    delete_key(saved, BEGAN_UNCORRECTED_KEY)
    share_is_default = str(get_key(saved, f"{VLLM_KEY}_memory_share")) == str(DEFAULT_VLLM_MEMORY_SHARE)
    if get_key(saved, VLLM_KEY) != "auto" and share_is_default:  # An added `vllm=auto` then gets its own default.
        delete_key(saved, f"{VLLM_KEY}_memory_share")
    if has_default_name(flatten(saved)):  # It is computed again, so that a changed setting starts a new run.
        delete_key(saved, "recipes.run.name")
    return dict(as_literal(saved))


def _read_defaults(entries: Any, layer: Layer, path: Path) -> None:
    """Read Hydra's defaults list: `override /GROUP: NAME` chooses an option, and a bare name is a recipe to extend."""
    entries = entries if isinstance(entries, list) else [entries]
    for index, entry in enumerate(entries):
        if entry == "_self_":
            if any(isinstance(later, str) for later in entries[index + 1 :]):
                raise Refusal(f"{path}: put `_self_` after the recipes under `defaults`; a file's own keys win.")
        elif isinstance(entry, str):
            layer.extends.append(entry.removeprefix("/recipes/"))
        elif isinstance(entry, dict) and all(isinstance(name, str) for name in entry.values()):
            layer.options |= {group.removeprefix("override ").strip(" /"): name for group, name in entry.items()}
        else:
            raise Refusal(f"{path}: entry {index + 1} under `defaults` should read like `- override /model: NAME`.")


def _extract_kinds(layer: Layer) -> Layer:
    """Move keys such as `recipes.tuning.method` to `kinds`, so that the option's other keys come with them."""
    for key, group in KIND_KEYS.items():
        if isinstance(kind := get_key(layer.values, key), str):
            layer.kinds[group] = kind
            delete_key(layer.values, key)
    return layer


def replace_aliases(layer: Layer, folders: Folders) -> None:
    """Replace another name of a technique by ours, unless the user has an option of that name."""
    for chosen in (layer.options, layer.kinds):
        name = chosen.get("technique")
        if name in TECHNIQUE_ALIASES and not (chosen is layer.options and has_option(f"technique/{name}", folders)):
            chosen["technique"] = TECHNIQUE_ALIASES[name]
