"""The steps of composition: parse the overrides, collect the layers, merge them, apply the overrides, and validate."""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import ValidationError

from launcher.recipe.composition.catalog import (
    SUFFIXES,
    files_in_group,
    files_named,
    find_recipe_file,
    group_content,
    has_option,
    unknown_choice,
)
from launcher.recipe.composition.deferred import compute_deferred
from launcher.recipe.composition.groups import default_options
from launcher.recipe.composition.interpolation import as_literal, resolve_and_extract_secrets
from launcher.recipe.composition.layers import (
    Draft,
    Layer,
    command_line_layer,
    file_layer,
    is_recipe_file_key,
    replace_aliases,
)
from launcher.recipe.composition.overrides import Override
from launcher.recipe.composition.stack import merge_layers
from launcher.recipe.defaults.demo import replaces_demo
from launcher.recipe.keys import CHOICE_KEYS, deep_merge, delete_key, flatten, get_key, set_key, types_at
from launcher.recipe.saved_runs import adapt_saved_recipes
from launcher.recipe.schema.base import absolute, exists
from launcher.recipe.schema.config import LaunchSettings
from launcher.recipe.schema.techniques.base import TEACHER_KEY
from launcher.recipe.sdk_recipe import without_sdk_sections
from launcher.recipe.validation import explain, unused_settings
from launcher.recipe.yaml_files import read_yaml
from launcher.support.errors import Refusal
from launcher.support.logs import redact
from launcher.support.resources import COLLECTION

if TYPE_CHECKING:
    from launcher.recipe.aws import AwsDialect

logger = logging.getLogger(__name__)
_MAX_RECIPES = 16
Settings = TypeVar("Settings", bound=LaunchSettings)
# Takes a recipe's name, and its file and content if it has a file. Returns None for a recipe that is not of its kind.
RecipeReader = Callable[[str, Path | None, dict[str, Any]], Layer | None]


class Composer:
    """Builds a draft's tree. `read_foreign` reads the recipes that have another schema than ours."""

    def __init__(self, draft: Draft, read_foreign: RecipeReader) -> None:
        self._draft = draft
        self._read_foreign = read_foreign
        self._overridden: dict[str, Any] = {}  # What is set above the recipe that is read next.

    @cached_property
    def _dialect(self) -> "AwsDialect":
        """The translator for names, files and keys that are not ours. It is imported only once one is met."""
        from launcher.recipe.aws import AwsDialect

        return AwsDialect(self._draft)

    def parse(self, arguments: Sequence[str | Override], *, untranslated: tuple[str, ...] = ()) -> list[Override]:
        """Parse the overrides, and translate their keys into ours unless they start with one of `untranslated`."""
        overrides = []
        for argument in arguments:
            with self._draft.collecting_problems():
                override = Override.parse(argument) if isinstance(argument, str) else argument
                is_final = override.key.startswith(untranslated) or override.is_known
                overrides += [override] if is_final else self._dialect.translate(override)
        return [override for override in overrides if not override.keeps_default]

    def collect_layers(self, overrides: Sequence[Override], *, with_demo: bool = True) -> list[Layer]:
        """Return the layers from the lowest priority to the highest: site.yaml, the recipes and the command line."""
        site = self._site_layers()
        command_line = command_line_layer(overrides, self._draft)
        for layer in (*site, command_line):
            replace_aliases(layer, self._draft.folders)
        self._overridden = command_line.settings() | {override.key: override.given for override in overrides}
        named = [layer.options.pop("recipes") for layer in (*site, command_line) if "recipes" in layer.options]
        name = named[-1] if named else default_options()["recipes"]
        if name == "demo" and not named and (not with_demo or replaces_demo(overrides)):
            name = ""
        below = [*site, *self._draft.implied_layers]
        given = dict(self._overridden)
        try:
            recipes = self.recipe_layers(self._run_if_named("recipes", name, site, given)) if name else []
        except Refusal as refusal:
            self._draft.problems += refusal.problems
            self._draft.failed_keys += ["cluster", "recipes.technique"]
            recipes = []
        layers = [*below, *recipes, command_line]
        for layer in layers:
            if model := layer.options.get("model"):
                layer.options["model"] = self._run_if_named("model", model, layers, given)
        adapt_saved_recipes(recipes, given | command_line.settings(), self._draft)
        return layers

    def _run_if_named(self, group: str, name: str, layers: Sequence[Layer], given: dict[str, Any]) -> str:
        """Return the folder of the run with this name, unless the name is one of the group's options or a path."""
        if "/" in name or exists(name) or has_option(f"{group}/{name}", self._draft.folders):
            return name
        results_dirs = [each.get("base_results_dir") for each in (given, *(layer.values for layer in layers[::-1]))]
        default = LaunchSettings.model_fields["base_results_dir"].default
        folder = f"{next(filter(None, results_dirs), default)}/{name}"
        return absolute(folder) if exists(f"{folder}/recipe.yaml") else name

    def expand_teacher_name(self) -> None:
        """Let a teacher have the short names that `model=` takes: a model's in the catalog, or a run's."""
        draft = self._draft
        name = get_key(draft.tree, TEACHER_KEY)
        if not isinstance(name, str) or not name or "/" in name or exists(name):
            return
        hub_id = get_key(group_content(f"model/{name}", draft.folders), CHOICE_KEYS["model"])
        set_key(draft.tree, TEACHER_KEY, hub_id or self._run_if_named("model", name, [], draft.tree))

    def _site_layers(self) -> list[Layer]:
        layers = []
        for path in reversed(files_named("site", self._draft.folders)):
            layer = file_layer(read_yaml(path), path)
            if layer.extends:
                fix = f"To set the default one, write `recipes: {layer.extends[0]}`."
                raise Refusal(f"{path} cannot extend a recipe. {fix}")
            layers.append(layer)
        return layers

    def recipe_layers(self, name: str) -> list[Layer]:
        """Return the layers of the recipes that a recipe extends, and then its own."""
        pending: list[tuple[str, Path | None]] = [(name, None)]
        layers: list[Layer] = []
        while pending:
            if len(layers) == _MAX_RECIPES:
                raise Refusal(f"recipes: {name} extends itself, or over {_MAX_RECIPES} recipes. Check its `defaults`.")
            next_name, extended_by = pending.pop()
            path = find_recipe_file(next_name, self._draft.folders, extended_by)
            layer = self._read_recipe(next_name, path)
            replace_aliases(layer, self._draft.folders)
            layers.append(layer)
            self._overridden = layer.settings() | self._overridden
            pending += [(base, path) for base in layer.extends]
            if "recipes" in layer.options:
                pending.append((layer.options.pop("recipes"), path))
        return layers[::-1]

    def _read_recipe(self, name: str, path: Path | None) -> Layer:
        content = without_sdk_sections(read_yaml(path)) if path else {}
        if path and not content:
            raise Refusal(f"recipes: {path} holds no settings. docs/guides/recipes.md shows what a recipe looks like.")
        if foreign := self._read_foreign(name, path, content):
            return foreign
        if path and "training_config" in content:
            return self._dialect.file_layer(content, path, self._overridden)
        if path and (translated := self._read_peer_file(content, path)):
            return translated
        if path:
            layer = file_layer(content, path)
            layer.is_suggestion = path.is_relative_to(COLLECTION)
            return layer
        if translated := self._dialect.name_layer(name.removesuffix(".yaml")):
            return translated
        if name.endswith(SUFFIXES) or exists(name):
            raise Refusal(f"recipes: {name[:200]} is neither a YAML file nor a run folder (looked from {Path.cwd()}).")
        known = [*self._dialect.recipe_names(), *files_in_group("recipes", self._draft.folders)]
        raise Refusal(unknown_choice("recipes", name, known))

    def _read_peer_file(self, content: dict[str, Any], path: Path) -> Layer | None:
        """Translate another trainer's file. The translator is imported only for a file with keys that are not ours."""
        if all(map(is_recipe_file_key, content)):
            return None
        from launcher.recipe.peers.files import peer_layer

        return peer_layer(content, path, self._draft, self._overridden)

    def merge(self, layers: Sequence[Layer]) -> None:
        try:
            self._draft.tree = merge_layers(layers, self._draft)
        except Refusal as refusal:
            raise Refusal(*self._draft.problems, *refusal.problems) from None

    def apply(self, overrides: Sequence[Override]) -> None:
        """Apply the overrides that set or delete a key. Those that choose an option are in a layer already."""
        tree = self._draft.tree
        for override in [*self._translate_cluster_keys(), *overrides]:
            if override.chooses_option:
                continue
            try:
                if override.deletes:
                    delete_key(tree, override.key)
                    continue
                value = as_literal(override.value())
                earlier = get_key(tree, override.key)
                both_are_maps = isinstance(value, dict) and isinstance(earlier, dict)
                set_key(tree, override.key, deep_merge(earlier, value) if both_are_maps else value)
            except ValueError as error:
                self._draft.problems.append(str(error) if isinstance(error, Refusal) else f"{override.key}: {error}.")
                self._draft.failed_keys.append(override.key.rstrip("0123456789").removesuffix("."))

    def _translate_cluster_keys(self) -> list[Override]:
        """Take the unknown keys out of `cluster`, and return ours for them. A file copied from AWS has a few."""
        cluster = self._draft.tree.get("cluster")
        settings = flatten(cluster, "cluster.") if isinstance(cluster, dict) else {}
        overrides = []
        for key in [key for key in settings if not types_at(key)]:
            prefixes = accumulate(key.split("."), "{}.{}".format)
            delete_key(self._draft.tree, next(prefix for prefix in prefixes if not types_at(prefix)))
            with self._draft.collecting_problems():
                overrides += self._dialect.translate(Override(key, settings[key]))
        return overrides

    def complete_translation(self) -> None:
        """Finish the translations, once the whole tree is known. The dialect knows what `-bf16` models copy."""
        compute_deferred(self._draft)
        if self._draft.is_translated or str(get_key(self._draft.tree, CHOICE_KEYS["model"])).endswith("-bf16"):
            self._dialect.complete()


def validate_draft(draft: Draft, config_class: type[Settings], *, check_files: bool) -> Settings:
    """Resolve and validate a draft. Raises one Refusal with all of its problems, or logs its warnings."""
    tree = copy.deepcopy(draft.tree)
    inline_secrets, unresolved = resolve_and_extract_secrets(tree)
    problems = [*draft.problems, *unresolved.values()]
    cluster = get_key(tree, "cluster.type")
    if (wanted := tree.pop("cluster_type", None) or cluster) != cluster:  # From an edited config.yaml.
        problems.append(f"cluster_type={wanted} contradicts cluster={cluster}. Give one of them.")
    files_must_exist = check_files and cluster == "local" and "cluster" not in draft.failed_keys
    try:
        config = config_class.model_validate(tree, context={"files_must_exist": files_must_exist})
    except ValidationError as error:
        already_reported = tuple(f"{key}." for key in (*draft.failed_keys, *unresolved))
        for key, reason in explain(error, tree):
            if not f"{key}.".startswith(already_reported):
                shown_key = f"{draft.spellings[key]} (here {key})" if key in draft.spellings else key
                problems.append(f"{shown_key}: {reason}")
    if problems:
        raise Refusal(*dict.fromkeys(map(redact, problems)))
    config._inline_secrets = inline_secrets
    for warning in _warnings(draft, config):
        logger.warning(warning)
    return config


def _warnings(draft: Draft, config: LaunchSettings) -> list[str]:
    unused = dict(unused_settings(config))
    translated = {key for report in draft.reports for key in report.origins}
    warnings = [report.warning(unused) for report in draft.reports] + draft.warnings
    warnings += [f"{key} has no effect: {reason}." for key, reason in unused.items() if key not in translated]
    return list(filter(None, dict.fromkeys(warnings)))
