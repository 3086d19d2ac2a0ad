"""A run's identity, which is the settings that affect its model, and the default run name that is hashed from it."""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from launcher.recipe.keys import CHOICE_KEYS, affects_model, differences, types_at
from launcher.recipe.schema.base import RUNTIME_ONLY, Section
from launcher.recipe.schema.evaluation import NO_MODEL
from launcher.recipe.schema.recipe import Recipe, ResolvedEvaluation
from launcher.recipe.schema.techniques.grpo import VLLM_KEY
from launcher.recipe.schema.techniques.registry import job_kind_of
from launcher.recipe.secrets import identity_without_secrets
from launcher.support.errors import Refusal

FINGERPRINT = "data fingerprint"
_FILE_KEYS = ("recipes.model.chat_template", "recipes.technique.entry_script")
_MODEL_KEYS = ("recipes.model.name_or_path", "recipes.model.adapter")
_DATA_KEYS = ("data.train", "data.val", "evaluation.data", "evaluation.answers", "evaluation.base_answers")
_REVISION = "recipes.model.revision"
_EVALUATION = "recipes.evaluation."
_LENGTH_KEYS = ("recipes.training.max_steps", "recipes.training.epochs")
_BEST_STEP_KEYS = tuple(f"recipes.exp_manager.{name}" for name in ("keep_best", "best_metric", "greater_is_better"))
_HASH_PREFIX = "sha256:"  # Starts the hash that stands for a file or a folder.
_SAMPLES_PER_FILE = 64
_SAMPLE_BYTES = 2**14


def _settings_affecting_model(section: Section, prefix: str) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    # Defaults are left out, so that a key added by a later release changes no run's name.
    values = section.model_dump(mode="json", exclude_defaults=True)
    for name, field in type(section).model_fields.items():
        if name in values and RUNTIME_ONLY not in field.metadata and name not in section.unused_keys():
            if isinstance(child := getattr(section, name), Section):
                settings |= _settings_affecting_model(child, f"{prefix}{name}.")
            else:
                settings[prefix + name] = values[name]
    return settings


def _best_step_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the settings that affect the model only in a run that keeps its best step or stops early."""
    values = (recipe.keeps_best, recipe.best_metric.name, recipe.best_metric.greater_is_better)
    return dict(zip(_BEST_STEP_KEYS, values, strict=True)) | {"recipes.training.val_steps": recipe.training.val_steps}


def _hash_if_file(path: str) -> str:
    if not os.path.isfile(path):  # noqa: PTH113 - a template may be too long for a path.
        return path
    return f"{_HASH_PREFIX}{hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]}"


def _hash_folder(folder: Path) -> str:
    """Hash samples of each file. Weights are too large to read at each launch, and tuning changes them throughout."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        if path.is_file() and not any(part.startswith((".", "__pycache__")) for part in name.parts):
            size = path.stat().st_size
            digest.update(f"{name} {size}".encode(errors="replace"))
            with path.open("rb") as file:
                for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_PER_FILE)):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return f"{_HASH_PREFIX}{digest.hexdigest()[:16]}"


def identity(recipe: Recipe, data_fingerprint: str | None) -> dict[str, Any]:
    """Return the settings that affect the trained model. An accessible file counts by its content, not its path."""
    settings = _settings_affecting_model(recipe, "recipes.")
    if settings.pop(_REVISION, None) and recipe.model.requested_revision:  # Pinning a commit renames no run.
        settings[_REVISION] = recipe.model.requested_revision
    if recipe.trainer.strategy == "diloco":  # The one strategy that changes the result.
        settings["recipes.trainer.strategy"] = "diloco"
    if scaling := recipe.model.rope_scaling:  # With `auto`, each of its keys has its default.
        settings["recipes.model.rope_scaling.rope_type"] = scaling.rope_type
    if settings.get(VLLM_KEY) == "auto":  # The planner's choices name no run. A run keeps the generator it began with.
        del settings[VLLM_KEY]
    if recipe.chooses_best_step:
        settings |= _best_step_settings(recipe)
    if recipe.training.max_steps is not None:
        settings.pop("recipes.training.epochs", None)
    if "recipes.tuning.target_modules" in settings:
        settings["recipes.tuning.target_modules"] = sorted(set(recipe.tuning.target_modules))
    # Evaluation after training leaves the model as it is, so its settings can be fixed without training again.
    ignored = "recipes.training." if recipe.technique.job_kind == "evaluate" else _EVALUATION
    settings = {key: value for key, value in settings.items() if not key.startswith(ignored)}
    _replace_paths_by_hashes(settings, recipe)
    if data_fingerprint is not None:
        extra_data = recipe.technique.compute_profile().extra_data
        for key in (*_DATA_KEYS, extra_data.key) if extra_data else _DATA_KEYS:
            settings.pop(f"recipes.{key}", None)
        settings[FINGERPRINT] = data_fingerprint
    return settings


def _replace_paths_by_hashes(settings: dict[str, Any], recipe: Recipe) -> None:
    settings |= {key: _hash_if_file(settings[key]) for key in _FILE_KEYS if key in settings}
    files = recipe.technique.named_files() | recipe.training.named_files()
    only_evaluates = recipe.technique.job_kind == "evaluate"
    if only_evaluates:
        files |= ResolvedEvaluation(recipe).named_files()
        files |= {key: (settings[key], "") for key in _MODEL_KEYS if isinstance(settings.get(key), str)}
        files = {key: file for key, file in files.items() if key in settings or key.rpartition(".")[0] in settings}
    for key, (path, suffix) in files.items():
        list_key, _, index = key.rpartition(".")
        if only_evaluates and os.path.isdir(path):  # noqa: PTH112
            settings[key] = _hash_folder(Path(path))
        elif index.isdigit():
            settings[list_key][int(index)] = _hash_if_file(path) + suffix
        else:
            settings[key] = _hash_if_file(path) + suffix


def _default_prefix(name_or_path: str, technique: str, method: str) -> str:
    model = re.sub(r"[^\w.]+", "-", PurePath(name_or_path).name.lower()).strip("-.")[:60] or "model"
    if job_kind_of(technique) == "evaluate":  # A run's weights are in RUN/model, which says nothing.
        return technique if model in ("model", NO_MODEL) else f"{model}-{technique}"
    return technique if job_kind_of(technique) == "script" else f"{model}-{technique}-{method}"


def run_name(recipe: Recipe, run_identity: dict[str, Any], swept: Sequence[str] = ()) -> str:
    """Return the user's name for the run, or a prefix and a hash. In a sweep, the user's name is the prefix."""
    if recipe.run.name and not swept:
        return recipe.run.name
    # The identity holds the rest already, so a run has one name whether a sweep or a single command starts it.
    runtime_overrides = [override for override in swept if not _in_identity(override, recipe)]
    digest = hashlib.sha256(json.dumps([run_identity, runtime_overrides], sort_keys=True).encode()).hexdigest()
    prefix = _default_prefix(recipe.model.name_or_path, recipe.technique.name, recipe.tuning.method)
    return f"{recipe.run.name or recipe.run.name_prefix or prefix}-{digest[:8]}"


def _in_identity(override: str, recipe: Recipe) -> bool:
    key, _, value = override.partition("=")
    if (key, value) == (VLLM_KEY, "auto"):
        return False
    if key.startswith(_EVALUATION) and recipe.technique.job_kind != "evaluate":
        return False
    if key in _BEST_STEP_KEYS or (recipe.chooses_best_step and key in _best_step_settings(recipe)):
        return True
    return key in ("model", "technique", "tuning") or (bool(types_at(key)) and affects_model(key))


def has_default_name(saved: Mapping[str, Any]) -> bool:
    """Return whether `run_name` made the name in a saved recipe, which is given by its dotted keys."""
    model, technique, method = (str(saved.get(CHOICE_KEYS[group])) for group in ("model", "technique", "tuning"))
    prefix = re.escape(str(saved.get("recipes.run.name_prefix") or _default_prefix(model, technique, method)))
    return bool(re.fullmatch(f"{prefix}-[0-9a-f]{{8}}", str(saved.get("recipes.run.name"))))


def has_edited_files(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Return whether two identities differ in the content of a file, such as a callback, that both could read."""
    changes = differences(earlier, now).values()
    return any(_HASH_PREFIX in str(old) and _HASH_PREFIX in str(new) for old, new in changes)


def require_same_identity(earlier: dict[str, Any], now: dict[str, Any], what: str, key_to_change: str) -> None:
    """Refuse to continue something that was started with other settings or data."""
    changes = differences(identity_without_secrets(earlier), identity_without_secrets(now))
    lines = [f"  {key}: {_format(old)} -> {_format(new)}" for key, (old, new) in changes.items()]
    if lines:
        advice = f"Give another {key_to_change}, or add fresh=true to set the earlier run aside."
        if changes.keys() & _LENGTH_KEYS:
            advice += " To train a finished run for longer, use `hyperlaunch extend RUN recipes.training.max_steps=N`."
        raise Refusal("\n".join([f"{what} was started with other settings:", *lines, advice]))


def _format(value: Any) -> str:
    return "the default" if value is None else str(value)
