"""Under `technique=evaluate` the model may be a run's or an adapter's folder. This expands it into the usual keys."""

from pathlib import Path
from typing import Any

from launcher.recipe.defaults.starting_model import (
    ADAPTER,
    MODEL,
    SPECIAL_TOKENS,
    Tree,
    adapter_on_its_base,
    nest,
    prompt_defaults,
    with_adapters_image_limit,
)
from launcher.recipe.earlier_run import EarlierRun
from launcher.recipe.keys import CHOICE_KEYS, deep_merge, get_key
from launcher.recipe.schema.base import absolute, exists
from launcher.recipe.schema.evaluation import NO_MODEL
from launcher.recipe.schema.model import ADAPTER_CONFIG, ALL_LINEAR, BASE_RECORD, modules_of_adapter, vision_of_adapter
from launcher.recipe.schema.techniques.registry import find_config_class, job_kind_of
from launcher.recipe.snapshots import ModelSnapshot
from launcher.support.errors import Refusal
from launcher.support.files import read_json

_INHERITED = (
    *("model.special_tokens", "data.max_length", "data.columns", "data.ignore_columns"),
    *("data.image_max_tokens", "data.allow_image_urls"),
)


def with_evaluated_model(tree: Tree) -> Tree:
    """Return the tree with the folder expanded. One that is not accessible from here is left for the job."""
    if job_kind_of(get_key(tree, CHOICE_KEYS["technique"])) != "evaluate":
        return tree
    if get_key(tree, "recipes.evaluation.answers"):
        return deep_merge(tree, nest({MODEL: NO_MODEL}))
    if get_key(tree, ADAPTER) and (base := EarlierRun.at(get_key(tree, MODEL))):
        weights = base.weights(merged=True, cluster=get_key(tree, CHOICE_KEYS["cluster"]))
        tree = deep_merge(tree, nest({MODEL: weights}))
    if run := EarlierRun.at(get_key(tree, ADAPTER) or get_key(tree, MODEL)):
        tree = _with_run(tree, run)
        if ModelSnapshot.at(get_key(tree, ADAPTER)):  # So that the config is the same before and after that is written.
            return tree
    if adapter := _folder_with(ADAPTER_CONFIG, get_key(tree, ADAPTER) or get_key(tree, MODEL)):
        return _with_adapter(tree, adapter)
    full_model = _folder_with("config.json", get_key(tree, MODEL))
    return deep_merge(tree, nest({MODEL: str(full_model)})) if full_model else tree


def _folder_with(file_name: str, given: object) -> Path | None:
    folders = (absolute(str(given)), absolute(f"{given}/model")) if given else ()
    return next((Path(folder) for folder in folders if exists(f"{folder}/{file_name}")), None)


def _held_out_data(run: EarlierRun, cluster: str) -> dict[str, Any]:
    """Return the keys that score the part of a run's training data that `val_fraction` held out."""
    if cluster not in ("local", "slurm"):
        raise Refusal(
            f"A job on cluster={cluster} cannot read {run.folder}, so it cannot find the records that val_fraction "
            "held out. Add recipes.evaluation.data=FILE, or cluster=local."
        )
    keys = ["train", "overlong", "max_lost"]
    if not run.setting("data.weights"):  # With them, each source had a limit of its own.
        keys.append("limit")
    return {f"recipes.data.{key}": run.setting(f"data.{key}") for key in keys}


def _with_run(tree: Tree, run: EarlierRun) -> Tree:
    cluster = get_key(tree, CHOICE_KEYS["cluster"])
    defaults = prompt_defaults(tree, run) | {f"recipes.{key}": run.setting(key) for key in _INHERITED}
    if not get_key(tree, "recipes.evaluation.benchmarks"):
        if not any(get_key(tree, f"recipes.{key}") for key in ("data.train", "data.val", "evaluation.data")):
            defaults["recipes.data.val"] = run.setting("evaluation.data") or run.setting("data.val")
            for key in ("data.encoding", "data.image_folder"):  # They belong to the run's own files.
                defaults[f"recipes.{key}"] = run.setting(key)
            if not defaults["recipes.data.val"] and float(run.setting("data.val_fraction") or 0):
                defaults |= _held_out_data(run, cluster)
                tree = deep_merge(tree, nest({"recipes.evaluation.held_out_by": str(run.folder)}))
        technique = find_config_class(run.setting("technique.name"))
        if technique and technique.data_kind == "text":
            defaults["recipes.evaluation.metrics"] = ["perplexity"]
    if run.uses_adapters:
        model = adapter_on_its_base(run, cluster) | {"recipes.tuning": run.setting("tuning")}
    else:
        defaults["recipes.evaluation.base"] = run.base_model
        model = {MODEL: run.weights(cluster=cluster)}
    return deep_merge(deep_merge(nest(defaults), tree), nest(model))


def _with_adapter(tree: Tree, folder: Path) -> Tree:
    peft_config = read_json(folder / ADAPTER_CONFIG) or {}
    method = "qlora" if get_key(tree, CHOICE_KEYS["tuning"]) == "qlora" else "lora"
    if peft_config.get("use_dora"):
        method = "dora"
    tuning = {"method": method, "rank": peft_config.get("r"), "alpha": peft_config.get("lora_alpha")}
    base = None if get_key(tree, ADAPTER) else peft_config.get("base_model_name_or_path")
    adapted, saved_modules = modules_of_adapter(peft_config)
    if adapted:
        tuning["target_modules"] = [ALL_LINEAR, *adapted]
    if saved_modules and not get_key(tree, "recipes.tuning.modules_to_save"):
        tuning["modules_to_save"] = saved_modules
    if (train_vision := vision_of_adapter(peft_config)) != "none":
        tuning["train_vision"] = train_vision
    values = {MODEL: base, ADAPTER: str(folder), "recipes.tuning": tuning}
    if not get_key(tree, SPECIAL_TOKENS):
        values[SPECIAL_TOKENS] = (read_json(folder / BASE_RECORD) or {}).get("special_tokens")
    return with_adapters_image_limit(deep_merge(tree, nest(values)), str(folder))
