"""Training with `model=RUN`: this expands the run's folder into the usual keys."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from launcher.recipe.composition.interpolation import as_literal
from launcher.recipe.defaults.model_size import guessed_billions, training_defaults
from launcher.recipe.earlier_run import EarlierRun
from launcher.recipe.key_rules import is_among
from launcher.recipe.keys import CHOICE_KEYS, deep_merge, flatten, get_key, set_key
from launcher.recipe.schema.base import as_list, exists
from launcher.recipe.schema.model import BASE_RECORD, Tuning
from launcher.recipe.schema.techniques.base import TEACHER_KEY
from launcher.recipe.schema.techniques.registry import find_config_class
from launcher.recipe.snapshots import ModelSnapshot
from launcher.support.files import read_json

Tree = dict[str, Any]
MODEL = CHOICE_KEYS["model"]
ADAPTER = "recipes.model.adapter"
BASE = "recipes.evaluation.base"
FULL_MODEL_KEYS = (BASE, TEACHER_KEY)  # Here a run stands for its merged model.
SPECIAL_TOKENS = "recipes.model.special_tokens"
INHERIT_SYSTEM_PROMPT = "recipes.data.inherit_system_prompt"
_SYSTEM_PROMPT = "recipes.data.system_prompt"
# A run's model is prompted as it was trained.
PROMPT_KEYS = ("model.chat_template", "model.chat_template_kwargs", "model.trust_remote_code", "data.system_prompt")
IMAGE_MAX_TOKENS = "recipes.data.image_max_tokens"


def nest(values: dict[str, Any]) -> Tree:
    """Return a tree of the dotted keys whose value is not None."""
    tree: Tree = {}
    for key, value in values.items():
        if value is not None:
            set_key(tree, key, as_literal(value))
    return tree


def adapter_on_its_base(run: EarlierRun, cluster: str) -> dict[str, Any]:
    """Return the keys that load a run's adapter on the very model that it was trained on."""
    values = {MODEL: run.base_model, ADAPTER: run.weights(cluster=cluster)}
    values |= {f"recipes.model.{key}": run.setting(f"model.{key}") for key in ("revision", "pinned")}
    return values


def prompt_defaults(tree: Tree, run: EarlierRun, *, is_chat: bool = True) -> dict[str, Any]:
    """Return the keys that prompt a run's model as it was trained. `system_prompt=null` in the tree removes that."""
    defaults = {f"recipes.{key}": run.setting(key) for key in (*PROMPT_KEYS, "data.inherit_system_prompt")}
    if not is_chat or is_among(get_key(tree, INHERIT_SYSTEM_PROMPT), [False]):
        del defaults[_SYSTEM_PROMPT]
    elif defaults[_SYSTEM_PROMPT] and not flatten(tree).get(_SYSTEM_PROMPT, True):
        defaults[INHERIT_SYSTEM_PROMPT] = False
    return defaults


def with_adapters_image_limit(tree: Tree, adapter: str) -> Tree:
    """Return the tree with the `data.image_max_tokens` that an adapter was trained with, unless it has its own."""
    limit = None
    if run := EarlierRun.at(adapter):
        limit = run.setting("data.image_max_tokens")
    elif exists(record := f"{adapter}/{BASE_RECORD}"):
        limit = (read_json(Path(record).expanduser()) or {}).get("image_max_tokens")
    return deep_merge(nest({IMAGE_MAX_TOKENS: limit}), tree)


def _adapter_shape(tuning: Tuning) -> tuple[object, ...]:
    method = "lora" if tuning.method == "qlora" else tuning.method  # These differ only in how the base is stored.
    return method, tuning.rank, tuning.alpha, set(tuning.target_modules), set(tuning.modules_to_save)


def _can_continue(trained: Tree, wanted: Tree) -> bool:
    try:
        return _adapter_shape(Tuning.model_validate(trained)) == _adapter_shape(Tuning.model_validate(wanted))
    except ValidationError:  # Validating the whole config reports it.
        return bool(wanted.get("method") != "full")


def _with_run(tree: Tree, run: EarlierRun, *, has_own_tuning: bool) -> Tree:
    """Continue the run's adapter if the new tuning settings allow that, and else start from its full model."""
    cluster = get_key(tree, CHOICE_KEYS["cluster"])
    technique = find_config_class(get_key(tree, CHOICE_KEYS["technique"]))
    assert technique
    defaults = prompt_defaults(tree, run, is_chat=technique.data_kind != "text")
    trained = run.setting("tuning")
    wanted = trained | get_key(tree, "recipes.tuning")
    if run.uses_adapters and not has_own_tuning:
        wanted["method"] = trained["method"]
    if run.uses_adapters and not get_key(tree, ADAPTER) and _can_continue(trained, wanted):
        defaults["recipes.tuning"] = trained
        defaults[IMAGE_MAX_TOKENS] = run.setting("data.image_max_tokens")  # A full model has it in its processor.
        values = adapter_on_its_base(run, cluster)
        tokens = [*(run.setting("model.special_tokens") or ()), *as_list(get_key(tree, SPECIAL_TOKENS) or ())]
        values[SPECIAL_TOKENS] = tokens or None
    else:
        values = {MODEL: run.weights(merged=True, cluster=cluster)}
    values[CHOICE_KEYS["tuning"]] = wanted["method"]
    name = get_key(tree, CHOICE_KEYS["technique"])
    defaults["recipes.training"] = training_defaults(name, wanted["method"], guessed_billions(run.original_model))
    return deep_merge(deep_merge(nest(defaults), tree), nest(values))


def with_starting_model(tree: Tree, *, has_own_tuning: bool) -> Tree:
    """Return the tree with each run's folder expanded. `has_own_tuning` says that the user chose a `tuning`."""
    cluster = get_key(tree, CHOICE_KEYS["cluster"])
    for key in FULL_MODEL_KEYS:
        if run := EarlierRun.at(get_key(tree, key)):
            tree = deep_merge(tree, nest({key: run.weights(merged=True, cluster=cluster)}))
    technique = find_config_class(get_key(tree, CHOICE_KEYS["technique"]))
    if not technique or technique.job_kind != "train":
        return tree
    if isinstance(adapter := get_key(tree, ADAPTER), str):
        tree = with_adapters_image_limit(tree, adapter)
    run = EarlierRun.at(adapter)
    if run and run.uses_adapters and ModelSnapshot.at(weights := run.weights(cluster=cluster)):
        tree = deep_merge(tree, nest({ADAPTER: weights}))
    run = EarlierRun.at(get_key(tree, MODEL))
    return _with_run(tree, run, has_own_tuning=has_own_tuning) if run else tree
