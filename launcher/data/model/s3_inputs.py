"""Check and download the models that a recipe names on S3. The saved recipe keeps their `s3://` names."""

import logging
from contextlib import suppress
from pathlib import Path

from launcher.data.files.listing import OutOfReach
from launcher.data.model.adapter import require_plain_lora
from launcher.data.model.s3 import MODEL_CONFIG, find_s3_model, local_adapter, local_model, naming_key
from launcher.recipe.composition.interpolation import from_literal
from launcher.recipe.defaults.evaluated_model import with_evaluated_model
from launcher.recipe.keys import flatten, get_key, set_key
from launcher.recipe.saved import with_overrides
from launcher.recipe.schema import Config
from launcher.recipe.schema.model import ADAPTER_CONFIG
from launcher.recipe.schema.recipe import ResolvedEvaluation
from launcher.recipe.schema.techniques.base import TEACHER_KEY
from launcher.support.store import is_s3

logger = logging.getLogger(__name__)

_MODEL = "recipes.model.name_or_path"
_ADAPTER = "recipes.model.adapter"
_BASE = "recipes.evaluation.base"


def s3_models(config: Config) -> dict[str, str]:
    """Return the `s3://` models and adapters that the job loads, by their keys."""
    recipe = config.recipes
    if recipe.technique.job_kind == "script":
        return {}
    named = {_MODEL: recipe.model.name_or_path, _ADAPTER: recipe.model.adapter}
    if teacher := recipe.technique.compute_profile().teacher:
        named[TEACHER_KEY] = teacher.name_or_path
    if ResolvedEvaluation(recipe):
        named[_BASE] = recipe.evaluation.base
    return {key: uri for key, uri in named.items() if uri and is_s3(uri)}


def _local_copy(config: Config, key: str, uri: str, *, preview: bool) -> str:
    if key == _ADAPTER:
        return local_adapter(uri, preview=preview)
    is_evaluated = key == _MODEL and ResolvedEvaluation(config.recipes).is_standalone
    if key == _MODEL and not is_evaluated:
        return local_model(uri, preview=preview)
    # An evaluation takes an adapter in the model's place, and finds the base itself.
    markers = [MODEL_CONFIG, ADAPTER_CONFIG] if is_evaluated and not config.recipes.model.adapter else [MODEL_CONFIG]
    with naming_key(key):
        return str(find_s3_model(uri).folder(*markers, preview=preview))


def with_local_copies(config: Config, keys: list[str], *, preview: bool = False) -> Config:
    """Replace these keys' `s3://` values by local copies, and expand a run's or an adapter's folder to evaluate."""
    recipes = config.model_dump(mode="json", exclude_defaults=True)["recipes"]
    tree = {"recipes": recipes, "cluster": {"type": config.cluster.type}}
    before = flatten(tree)
    for key in s3_models(config).keys() & keys:
        set_key(tree, key, _local_copy(config, key, get_key(tree, key), preview=preview))
    overrides = {
        key: from_literal(value) if isinstance(value, str) else value
        for key, value in flatten(with_evaluated_model(tree)).items()
        if value != before.get(key)
    }
    return with_overrides(config, overrides)


def with_local_adapter(config: Config) -> Config:
    """Return the config to check and plan: with a preview of its S3 adapter, which has to match the tuning settings."""
    named = s3_models(config)
    with suppress(OutOfReach):
        keys = [_ADAPTER] if _ADAPTER in named else []
        if _MODEL in named and ResolvedEvaluation(config.recipes).is_standalone:
            folder = Path(_local_copy(config, _MODEL, named[_MODEL], preview=True))
            keys += [_MODEL] if (folder / ADAPTER_CONFIG).exists() else []
        if keys:
            config = with_local_copies(config, keys, preview=True)
            require_plain_lora(config.recipes.model)
    return config


def download_s3_models(config: Config) -> None:
    """Download the recipe's S3 models in full, and refuse an adapter that the recipe cannot continue."""
    for key, uri in s3_models(config).items():
        _local_copy(config, key, uri, preview=False)
    with_local_adapter(config)


def check_s3_models(config: Config, *, launching: bool) -> tuple[str, ...]:
    """Refuse an S3 location that holds no usable model. Returns what only the job can check.

    A local job has this machine's credentials and cache. So S3 must be readable, and a launch downloads the models now.
    """
    is_local = config.cluster.type == "local"
    unchecked = []
    for key, uri in s3_models(config).items():
        if is_local:
            with naming_key(key):
                find_s3_model(uri)
        try:
            _local_copy(config, key, uri, preview=not (is_local and launching))
        except OutOfReach as error:
            if is_local and launching:
                raise
            logger.warning("%s", error)
            unchecked.append(f"the model at {uri}")
    return tuple(unchecked)
