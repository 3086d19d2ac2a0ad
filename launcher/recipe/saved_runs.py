"""What changes in a run's recipe.yaml when it is used again: as a copy, with another run's model, or to evaluate."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.recipe.composition.layers import Draft, Layer
from launcher.recipe.defaults.starting_model import ADAPTER, IMAGE_MAX_TOKENS, INHERIT_SYSTEM_PROMPT, MODEL, PROMPT_KEYS
from launcher.recipe.earlier_run import EarlierRun
from launcher.recipe.identity import has_default_name
from launcher.recipe.keys import CHOICE_KEYS, delete_key, flatten, get_key, set_key
from launcher.recipe.schema.base import absolute, exists
from launcher.recipe.schema.techniques.registry import job_kind_of
from launcher.recipe.schema.techniques.user_code import file_and_name
from launcher.recipe.schema.tracking import Tracking
from launcher.recipe.snapshots import SNAPSHOTS
from launcher.recipe.yaml_files import read_yaml

# These name a place that holds one run's outputs, or the checkpoint that it extends. No other run shares their values.
ONE_RUN_KEYS = (
    "recipes.exp_manager.exp_dir",
    "recipes.exp_manager.mlflow_run_id",
    "recipes.exp_manager.mlflow_run_name",
    "recipes.exp_manager.wandb_run_name",
    "recipes.evaluation.copy_to",
    "recipes.diloco.store",
    "recipes.run.extends.checkpoint",
    "recipes.run.extends.fingerprint",
)
_FIRST_USERS_KEYS = ("base_results_dir", "recipes.exp_manager.checkpoint_dir", *ONE_RUN_KEYS)
_RUN_FILES = ("job.json", "plan.json", "state.json")
_TENSORBOARD = "recipes.exp_manager.tensorboard"
_FILE_KEYS = (
    *("recipes.data.train", "recipes.data.val", "recipes.evaluation.data", "recipes.model.chat_template"),
    *("recipes.training.callbacks", "recipes.technique.rewards", "recipes.evaluation.metrics"),
    "recipes.technique.kl_data",
)
_KEPT_FOR_EVALUATION = (
    *("run.seed", "model.dtype", "model.hf_access_token", "evaluation", "trainer.num_nodes", "trainer.devices"),
    *(f"exp_manager.{key}" for key in Tracking.model_fields),
)


def _is_filled_in(saved: dict[str, Any]) -> bool:
    """Return whether a recipe has a value that only a launch sets."""
    keys = ("recipes.run.inputs", "recipes.run.fresh_at", "recipes.model.pinned")
    return any(get_key(saved, key) for key in keys) or has_default_name(flatten(saved))


def _is_beside_run_files(path: Path) -> bool:
    return path.name == "recipe.yaml" and any((path.parent / name).exists() for name in _RUN_FILES)


def _is_a_runs_recipe(saved: dict[str, Any], path: Path) -> bool:
    """Return whether a launch wrote this recipe. `launcher.save` writes the same format, for a run that is to come."""
    run = get_key(saved, "recipes.run")
    if not isinstance(run, dict) or not run.get("name"):
        return False
    if _is_filled_in(saved) or _is_beside_run_files(path):
        return True
    launched = Path(f"{saved.get('base_results_dir')}/{run['name']}/recipe.yaml")
    if not exists(str(launched)):
        return False
    is_from_first_release = "fresh_at" in run and "inputs" not in run
    if is_from_first_release:  # It wrote the same text for both, so only another user's run shows this to be a copy.
        return not os.access(launched, os.W_OK)
    return path.name == "recipe.yaml" and not _is_filled_in(read_yaml(launched))


def _is_in_run_folder(path: Path, settings: Mapping[str, Any]) -> bool:
    """Return whether the recipe is in the folder that these settings give their run."""
    folder = Path(absolute(str(settings.get("base_results_dir"))), str(settings.get("recipes.run.name")))
    return exists(str(folder)) and folder.samefile(path.parent)


def _find_beside(value: Any, folder: Path, key: str, draft: Draft) -> Any:
    """Replace a path that does not exist here by the file of that name beside the recipe."""
    if isinstance(value, list):
        return [_find_beside(item, folder, key, draft) for item in value]
    if isinstance(value, str) and (code := file_and_name(value)):
        return f"{_find_beside(code[0], folder, key, draft)}:{code[1]}"
    if not isinstance(value, str) or not value.startswith("/") or exists(value):
        return value
    beside = absolute(str(folder / Path(value).name))
    if not exists(beside):
        return value
    draft.warnings.append(f"{key}: {value} is not on this machine, so {beside} is used.")
    return beside


def _detach_copy(layer: Layer, path: Path, overridden: Mapping[str, Any], draft: Draft) -> None:
    """Remove the places that the first user's run writes to, and look for its input files here."""
    dropped = [key for key in _FIRST_USERS_KEYS if get_key(layer.values, key) and key not in overridden]
    for key in dropped:
        delete_key(layer.values, key)
    if "/" in str(get_key(layer.values, _TENSORBOARD)) and _TENSORBOARD not in overridden:
        set_key(layer.values, _TENSORBOARD, True)
        dropped.append(_TENSORBOARD)
    if dropped:
        draft.warnings.append(
            f"{path} is from a run that is kept elsewhere, so its locations are not used: {', '.join(dropped)}."
        )
    is_local = overridden.get("cluster", layer.kinds.get("cluster")) == "local"
    for key in _FILE_KEYS:
        if is_local and key not in overridden and (value := get_key(layer.values, key)):
            set_key(layer.values, key, _find_beside(value, path.parent, key, draft))


def _evaluate_the_run(layer: Layer, run: Path) -> None:
    """Make the layer name the run as its model, and keep only those of its settings that evaluation uses."""
    kept = {f"recipes.{key}": get_key(layer.values, f"recipes.{key}") for key in _KEPT_FOR_EVALUATION}
    del layer.values["recipes"]
    for key, value in kept.items():
        if value is not None:
            set_key(layer.values, key, value)
    for key in (*ONE_RUN_KEYS, "recipes.evaluation.at_end"):
        delete_key(layer.values, key)
    if not get_key(layer.values, "recipes.evaluation.metrics"):  # The run's own defaults apply to these two.
        delete_key(layer.values, "recipes.evaluation.metrics")
    if get_key(layer.values, "recipes.evaluation.base") == "auto":
        delete_key(layer.values, "recipes.evaluation.base")
    layer.kinds.pop("tuning", None)
    layer.options["model"] = absolute(str(run))


def _drop_starting_point(layer: Layer) -> None:
    """Make room for another run's model: remove the adapter, and the blank keys which that run supplies."""
    delete_key(layer.values, ADAPTER)
    delete_key(layer.values, "recipes.run.extends")
    for key in PROMPT_KEYS:
        if get_key(layer.values, f"recipes.{key}") in (None, False, "false"):
            delete_key(layer.values, f"recipes.{key}")
    if get_key(layer.values, IMAGE_MAX_TOKENS) is None:
        delete_key(layer.values, IMAGE_MAX_TOKENS)
    if get_key(layer.values, INHERIT_SYSTEM_PROMPT) == "true":
        delete_key(layer.values, INHERIT_SYSTEM_PROMPT)


def _drop_adapter_of_run(layer: Layer, draft: Draft) -> None:
    """Remove the adapter that an earlier `model=RUN` stood for. `model=` replaces it together with its base."""
    adapter = get_key(layer.values, ADAPTER)
    if adapter and (Path(adapter).name == "model" or Path(adapter).parent.name == SNAPSHOTS):
        delete_key(layer.values, ADAPTER)
        draft.warnings.append(f"model= also replaces the recipe's adapter. To keep that, add {ADAPTER}={adapter}")


def adapt_saved_recipes(layers: Sequence[Layer], overridden: Mapping[str, Any], draft: Draft) -> None:
    """Adapt each layer that is a run's recipe. `layers` are the recipes, and `overridden` is the command line."""
    for index, layer in enumerate(layers):
        path = layer.path
        if not (layer.is_saved and path and _is_a_runs_recipe(saved := read_yaml(path), path)):
            continue
        above = {key: value for later in layers[index + 1 :] for key, value in later.settings().items()}
        above |= overridden
        if _is_in_run_folder(path, above):  # As `resume` does, even after the folder has moved.
            continue
        draft.run_recipe = path
        draft.given_keys = {key for key, value in above.items() if value is not None}
        if not (_is_in_run_folder(path, flatten(saved)) and os.access(path.parent, os.W_OK)):
            _detach_copy(layer, path, above, draft)
        model = above.get("model") or above.get(MODEL)
        if EarlierRun.at(model):
            _drop_starting_point(layer)
        elif above.get("model") and not above.keys() & {ADAPTER, "recipes.model.allow_other_base"}:
            _drop_adapter_of_run(layer, draft)
        has_trained = job_kind_of(get_key(saved, CHOICE_KEYS["technique"])) == "train"
        if has_trained and job_kind_of(above.get("technique")) == "evaluate" and not (model or above.get(ADAPTER)):
            if _is_beside_run_files(path):
                _evaluate_the_run(layer, path.parent)
            else:
                draft.problems.append(
                    f"technique=evaluate: {path} is a training run's recipe, without its weights. Add model=RUN to "
                    f"score what it trained, or model={get_key(saved, MODEL)} to score the model that it started from."
                )
