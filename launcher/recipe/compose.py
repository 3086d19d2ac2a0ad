"""Overrides in, validated config out."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.recipe.catalog import choices, config_folders
from launcher.recipe.groups import as_literal, merge_groups, unknown_choice
from launcher.recipe.keys import delete_key, flatten, set_key, types_at
from launcher.recipe.overrides import Override
from launcher.recipe.schema import Config
from launcher.recipe.schema.base import exists
from launcher.recipe.secrets import secret_keys, take_secrets
from launcher.recipe.validation import unknown_key, unused_settings, validate
from launcher.recipe.yaml_files import read_yaml
from launcher.support.errors import Refusal

logger = logging.getLogger(__name__)


@dataclass
class Draft:
    """A composed config before validation, with the problems met so far."""

    tree: dict[str, Any] = field(default_factory=dict)
    typed_secrets: dict[str, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)


def _merge_picked_groups(overrides: Sequence[Override], folders: Sequence[Path], draft: Draft) -> None:
    given = {override.key: override.text for override in overrides}
    picked = {override.key: override.text for override in overrides if override.picks_group}
    if "cluster_type" in given:
        picked.setdefault("cluster", given["cluster_type"])
    recipe_file = None
    for group, name in list(picked.items()):
        known = choices(group, folders)
        if group == "recipes" and name not in known and (name.endswith((".yaml", ".yml")) or exists(name)):
            recipe_file = Path(picked.pop(group)).expanduser()
            recipe_file = recipe_file / "recipe.yaml" if recipe_file.is_dir() else recipe_file
        elif name not in known:
            draft.problems.append(unknown_choice(group, picked.pop(group), folders))
        elif group == "recipes":
            recipe_file = known[picked.pop(group)]
    if recipe_file and "cluster" not in picked and (wanted := read_yaml(recipe_file).get("cluster_type")):
        picked["cluster"] = wanted
    draft.tree = merge_groups(picked, recipe_file, folders)


def draft_config(arguments: Sequence[str], config_dir: str | Path | None = None) -> Draft:
    draft, overrides = Draft(), []
    for argument in arguments:
        try:
            overrides.append(Override.parse(argument))
        except Refusal as refusal:
            draft.problems += refusal.problems
    for override in overrides:
        if not (override.picks_group or override.key == "cluster_type" or types_at(override.key)):
            draft.problems.append(unknown_key(override.key))
    overrides = [override for override in overrides if not override.keeps_default]
    _merge_picked_groups(overrides, config_folders(config_dir), draft)
    for override in overrides:
        try:
            if override.deletes:
                delete_key(draft.tree, override.key)
            elif override.key == "cluster_type" or (types_at(override.key) and not override.picks_group):
                set_key(draft.tree, override.key, as_literal(override.value()))
        except ValueError as error:
            draft.problems.append(str(error) if isinstance(error, Refusal) else f"{override.key}: {error}.")
    return draft


def _resolve(draft: Draft) -> dict[str, Any]:
    """Resolve interpolations. Secrets are taken out first, so that no other key can pick one up."""
    flat = flatten(draft.tree)
    for key in secret_keys(draft.tree):
        set_key(draft.tree, key, str(flat[key]).replace("\\${", "${"))
    draft.typed_secrets = take_secrets(draft.tree)
    flat = flatten(draft.tree)
    for key in secret_keys(draft.tree):
        set_key(draft.tree, key, as_literal(flat[key]))
    try:
        return cast(dict[str, Any], OmegaConf.to_container(OmegaConf.create(draft.tree), resolve=True))
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise Refusal(*draft.problems, f"{error.full_key}: cannot resolve its ${{...}}: {reason}.") from error


def finish(draft: Draft, *, check_files: bool = True) -> Config:
    tree = _resolve(draft)
    problems = list(draft.problems)
    cluster = flatten(tree).get("cluster.type")
    if (wanted := tree.pop("cluster_type", None) or cluster) != cluster:
        problems.append(f"cluster_type={wanted} contradicts cluster={cluster}. Give one of them.")
    try:
        config = validate(tree, files_must_exist=check_files and cluster == "local")
    except Refusal as refusal:
        raise Refusal(*dict.fromkeys([*problems, *refusal.problems])) from refusal
    if problems:
        raise Refusal(*problems)
    config._typed_secrets = draft.typed_secrets
    for line in unused_settings(config):
        logger.warning(line)
    return config


def load(overrides: Sequence[str] = (), *, config_dir: str | Path | None = None, check_files: bool = True) -> Config:
    """Compose and validate. With `check_files`, the inputs of a job for this machine must exist."""
    return finish(draft_config(overrides, config_dir), check_files=check_files)
