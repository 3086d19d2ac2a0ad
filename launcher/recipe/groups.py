"""Hydra's part of composition: merging config.yaml, the chosen group files and the recipe."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import compose, initialize
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from launcher.recipe.catalog import GROUPS, choices
from launcher.recipe.schema import Recipe
from launcher.recipe.yaml_files import read_yaml
from launcher.support.errors import Refusal, did_you_mean
from launcher.support.files import without_version
from launcher.support.shipped import COLLECTION

_FROM_FILE = "from_file"


def as_literal(value: Any) -> Any:
    """Escape `${`, so that OmegaConf hands the text back as it is."""
    if isinstance(value, dict):
        return {key: as_literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return [as_literal(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def unknown_choice(group: str, name: str, folders: Sequence[Path]) -> str:
    known = choices(group, folders)
    same_ending = [other for other in known if other.endswith(f"/{name.rpartition('/')[2]}")]
    hint = f" Did you mean {same_ending[0]}?" if same_ending else did_you_mean(name, known)
    return f"{group}: there is no {name!r}.{hint} `hyperlaunch list` shows the choices."


def _recipe_file(path: Path) -> dict[str, Any]:
    content = read_yaml(path)
    if "format_version" in content:  # A run's recipe.yaml, which is resolved already.
        saved = as_literal(without_version(content, path))
        return {"defaults": [{"override /cluster": saved["cluster"]["type"]}], **saved}
    if "recipes" not in content:  # The sections may stand at the top of the file.
        sections = [key for key, value in content.items() if key in Recipe.model_fields and isinstance(value, dict)]
        content["recipes"] = {key: content.pop(key) for key in sections}
    return content


def merge_groups(picked: Mapping[str, str], recipe_file: Path | None, folders: Sequence[Path]) -> dict[str, Any]:
    """The merged tree, with interpolations unresolved."""
    store = ConfigStore.instance()
    # Hydra looks beside the primary config first. Held in memory, it lets the user's folders come before ours.
    primary = read_yaml(COLLECTION / "config.yaml") | {"hydra": {"searchpath": [f"file://{f}" for f in folders]}}
    store.store(name="hyperlaunch", node=primary)
    host = GlobalHydra.instance().hydra  # A program that calls us may be a Hydra application itself.
    GlobalHydra.instance().clear()
    try:
        if recipe_file:
            store.store(group="recipes", name=_FROM_FILE, node=_recipe_file(recipe_file), package="_global_")
            picked = {**picked, "recipes": _FROM_FILE}
        with initialize(config_path=None, version_base="1.3"):
            merged = compose("hyperlaunch", [f"{group}='{name}'" for group, name in picked.items()])
    except MissingConfigException as error:
        group, _, name = str(error.missing_cfg_file).lstrip("/").partition("/")
        problem = unknown_choice(group, name, folders) if group in GROUPS else str(error).splitlines()[0]
        raise Refusal(problem) from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        if isinstance(error, Refusal):
            raise
        raise Refusal(f"Cannot compose the recipe: {' '.join(str(error).split())}") from error
    finally:
        GlobalHydra.instance().hydra = host
    return cast(dict[str, Any], OmegaConf.to_container(merged))
