"""A resolved config as a file: the run folder's recipe.yaml, which is also what a job is started with."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from launcher.recipe.keys import get_key, set_key
from launcher.recipe.nova.recipe import holds_nova
from launcher.recipe.schema.config import Config, LaunchSettings
from launcher.recipe.schema.techniques.grpo import BEGAN_UNCORRECTED_KEY
from launcher.recipe.secrets import extract_secrets
from launcher.recipe.validation import explain
from launcher.recipe.yaml_files import read_yaml, to_yaml
from launcher.support.errors import Refusal
from launcher.support.files import FORMAT_VERSION, without_version
from launcher.support.logs import redact

NOT_SAVED = {"dry_run", "launch_json", "force", "fresh"}  # They say what one command does, not what the run is.


def saved_text(config: LaunchSettings) -> str:
    content = {"format_version": FORMAT_VERSION, **config.model_dump(mode="json", exclude=NOT_SAVED)}
    return to_yaml(content, typed=not isinstance(config, Config))


def holds_our_schema(path: Path) -> bool:
    """Return whether `read_saved` can read a saved recipe. Nova's has to be composed again."""
    return not holds_nova(read_yaml(path))


def saved_exp_dir(path: Path) -> str | None:
    exp_dir = get_key(without_version(read_yaml(path), path), "recipes.exp_manager.exp_dir")
    return str(exp_dir) if exp_dir else None


def read_saved(path: Path) -> Config:
    tree = without_version(read_yaml(path), path)
    if holds_nova(tree):
        raise Refusal(
            f"{path.parent} is an Amazon Nova run, whose weights and metrics stay with AWS: see docs/guides/nova.md."
        )
    technique = get_key(tree, "recipes.technique")
    # A saved recipe lists every key of the release that wrote it.
    if isinstance(technique, dict) and "clip_low" in technique and "importance_correction" not in technique:
        set_key(tree, BEGAN_UNCORRECTED_KEY, True)
    return _validate(tree, inline_secrets=extract_secrets(tree))


def with_overrides(config: Config, values: Mapping[str, Any]) -> Config:
    """Return a validated copy with new values at some dotted keys."""
    tree = config.model_dump(mode="json")
    for key, value in values.items():
        set_key(tree, key, value)
    return _validate(tree, config._inline_secrets)


def _validate(tree: dict[str, Any], inline_secrets: dict[str, str]) -> Config:
    try:
        config = Config.model_validate(tree)
    except ValidationError as error:
        raise Refusal(*(redact(str(problem)) for problem in explain(error, tree))) from None
    config._inline_secrets = inline_secrets
    return config
