"""Write the snapshots that `model=RUN` stands for, or do without them where only the model's shape matters."""

import logging
import os
import subprocess
import sys

from launcher.backends.local import require_training_packages
from launcher.recipe.defaults.starting_model import ADAPTER, FULL_MODEL_KEYS, MODEL, SPECIAL_TOKENS
from launcher.recipe.keys import get_key
from launcher.recipe.saved import with_overrides
from launcher.recipe.schema import Config
from launcher.recipe.schema.techniques.base import TEACHER_KEY
from launcher.recipe.snapshots import ModelSnapshot
from launcher.runs.folder import RunFolder
from launcher.support.errors import EXIT_REFUSED, Failure, Refusal
from launcher.support.resources import child_python_path

logger = logging.getLogger(__name__)


def _snapshots(config: Config) -> dict[str, ModelSnapshot]:
    tree = config.model_dump()
    keys = (MODEL, ADAPTER, *FULL_MODEL_KEYS)
    return {key: snapshot for key in keys if (snapshot := ModelSnapshot.at(get_key(tree, key)))}


def _write(snapshot: ModelSnapshot) -> None:
    """Write a snapshot unless it exists. A child process does it, because the launcher never imports torch."""
    if snapshot.step is not None:
        logger.warning("%s has not finished, so its checkpoint of step %d is used.", snapshot.run.name, snapshot.step)
    if snapshot.path.is_dir():
        return
    require_training_packages()
    logger.info("%s %s", "Merging its adapter into" if snapshot.merged else "Writing it to", snapshot.path)
    command = [sys.executable, "-P", "-m", "launcher.training.snapshot", str(snapshot.path)]
    environment = os.environ | {"PYTHONPATH": child_python_path()}
    child = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
    if child.returncode:
        error = Refusal if child.returncode == EXIT_REFUSED else Failure
        raise error(f"Cannot write {snapshot.path}: {child.stderr.strip() or f'exit status {child.returncode}'}")


def with_written_models(config: Config) -> Config:
    """Write the snapshots that a config names, and return it validated against them."""
    snapshots = _snapshots(config)
    for snapshot in snapshots.values():
        _write(snapshot)
    return with_overrides(config, {}) if snapshots else config


def without_unwritten_models(config: Config) -> Config:
    """Return a config for planning and checking data. A snapshot that is not written yet gives way to its base."""
    values: dict[str, object] = {}
    special_tokens = config.recipes.model.special_tokens
    for key, snapshot in _snapshots(config).items():
        if key != ADAPTER and not snapshot.path.is_dir():
            model = RunFolder(snapshot.run).config().recipes.model
            values[key] = model.name_or_path
            if key == MODEL:
                values["recipes.model.revision"] = model.revision
            if key in (MODEL, TEACHER_KEY):  # The two share the list.
                special_tokens = [*model.special_tokens, *special_tokens]
                values[SPECIAL_TOKENS] = special_tokens
    return with_overrides(config, values) if values else config
