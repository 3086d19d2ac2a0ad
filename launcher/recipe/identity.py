"""What decides a run's result, and the default run name that follows from it."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from launcher.recipe.keys import differences
from launcher.recipe.schema import Recipe
from launcher.recipe.schema.base import KEEPS_RESULT, Section
from launcher.support.errors import Refusal

FINGERPRINT = "data fingerprint"


def _deciding(section: Section, prefix: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    # Defaults are left out, so that a key added by a later release changes no run's name.
    values = section.model_dump(mode="json", exclude_defaults=True)
    for name, field in type(section).model_fields.items():
        if name in values and KEEPS_RESULT not in field.metadata and name not in section.unused_keys():
            child = getattr(section, name)
            nested = isinstance(child, Section)
            settings |= _deciding(child, f"{prefix}{name}.") if nested else {prefix + name: values[name]}
    return settings


def identity(recipe: Recipe, data_fingerprint: str | None) -> dict[str, Any]:
    """The settings that decide the trained model. Data within reach counts by its content, not its path."""
    settings = _deciding(recipe, "recipes.")
    if recipe.training.max_steps is not None:
        settings.pop("recipes.training.epochs", None)
    if data_fingerprint is None:
        return settings
    paths = ("recipes.data.train", "recipes.data.val")
    return {key: value for key, value in settings.items() if key not in paths} | {FINGERPRINT: data_fingerprint}


def run_name(recipe: Recipe, run_identity: dict[str, Any], swept: Sequence[str] = ()) -> str:
    """The user's name, or a prefix and a hash. In a sweep, the user's name is the prefix."""
    if recipe.run.name and not swept:
        return recipe.run.name
    model = re.sub(r"[^\w.]+", "-", PurePath(recipe.model.name_or_path).name.lower()).strip("-.")[:60] or "model"
    described = (
        "script" if recipe.technique.name == "script" else f"{model}-{recipe.technique.name}-{recipe.tuning.method}"
    )
    digest = hashlib.sha256(json.dumps([run_identity, list(swept)], sort_keys=True).encode()).hexdigest()
    return f"{recipe.run.name or recipe.run.name_prefix or described}-{digest[:8]}"


def require_same_identity(earlier: dict[str, Any], now: dict[str, Any], what: str, key_to_change: str) -> None:
    """Refuse to continue something that was started with other settings or data."""
    changes = differences(earlier, now)
    lines = [f"  {key}: {_shown(old)} -> {_shown(new)}" for key, (old, new) in changes.items()]
    if lines:
        advice = f"Give another {key_to_change}, or add fresh=true to set the earlier run aside."
        raise Refusal("\n".join([f"{what} was started with other settings:", *lines, advice]))


def _shown(value: Any) -> str:
    return "the default" if value is None else str(value)
