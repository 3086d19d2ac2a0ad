"""Find the run that a launch starts or continues, and tie that run to its inputs."""

import glob
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from launcher.backends.hub import with_pinned_revision, with_pinned_teacher
from launcher.backends.job import Identity, NamedRun
from launcher.backends.protocol import State
from launcher.backends.registry import run_status
from launcher.data.fingerprints import local_model_folder
from launcher.data.model.adapter import require_matching_base, require_plain_lora
from launcher.data.model.s3_inputs import with_local_adapter
from launcher.recipe.identity import FINGERPRINT, identity, run_name
from launcher.recipe.input_changes import DATA, DATA_ETAGS, MODEL_COMMIT, changed_inputs, require_same_inputs
from launcher.recipe.saved import with_overrides
from launcher.recipe.schema import Config
from launcher.recipe.schema.base import exists
from launcher.recipe.secrets import identity_with_secrets
from launcher.runs.folder import RunFolder
from launcher.support.errors import Refusal

_HASH_LENGTH = 8  # At the end of a default name.
Fingerprints = Mapping[str, str]  # Of the data, the model and the adapter.


def _trained_inputs(folder: RunFolder) -> dict[str, str]:
    """Return the fingerprints that the run's job recorded, if this machine has its state."""
    run_state = folder.outputs().read_state()
    if run_state is None:
        return {}
    data = (run_state.identity or {}).get(FINGERPRINT)
    return ({DATA: data} if data else {}) | (run_state.inputs or {})


def _runs_of_same_command(config: Config, swept: Sequence[str], extra: Identity) -> list[tuple[RunFolder, Identity]]:
    """Find the submitted runs with this config's settings and data paths, the latest first."""
    recipe = config.recipes
    by_path = identity(recipe, None)
    name = run_name(recipe, by_path | extra, swept)
    pattern = glob.escape(name)
    if swept or not recipe.run.name:
        pattern = glob.escape(name[:-_HASH_LENGTH]) + "?" * _HASH_LENGTH
    found = []
    for folder in map(RunFolder, Path(config.base_results_dir).glob(pattern)):
        with suppress(Refusal, OSError, TypeError):  # A damaged folder is no match.
            record = folder.record()
            if not record or run_name(recipe, record.identity, swept) != folder.path.name:
                continue
            has_same_settings = record.identity == identity(recipe, record.identity.get(FINGERPRINT)) | extra
            if has_same_settings and identity(folder.config().recipes, None) == by_path:
                found.append((record.submitted_at, folder, record.identity))
    found.sort(key=lambda run: run[0], reverse=True)
    return [(folder, theirs) for _, folder, theirs in found]


def _launch_identity(config: Config, inputs: Fingerprints, swept: Sequence[str], extra: Identity) -> Identity:
    """Return the identity of the run that this launch starts or continues.

    Data counts by its content if it can be read, and otherwise by its path. A run that this command began under the
    other condition keeps its identity, so that expired credentials or a missing mount start no second run.
    """
    own = identity(config.recipes, inputs.get(DATA)) | extra
    if config.recipes.technique.data_kind == "none":
        return own
    if DATA in inputs:  # Only the run that is named by the data's path could be this one under another name.
        by_path = identity(config.recipes, None) | extra
        folder = RunFolder(Path(config.base_results_dir, run_name(config.recipes, by_path, swept)))
        if not folder.job_file.exists():
            return own
    data_now = {name: inputs[name] for name in (DATA, DATA_ETAGS) if name in inputs}
    runs = _runs_of_same_command(config, swept, extra)
    if any(theirs == own for _, theirs in runs):
        return own
    for folder, theirs in runs:
        data_then = folder.config().recipes.run.inputs | _trained_inputs(folder)
        if (FINGERPRINT in theirs) != (FINGERPRINT in own) and not changed_inputs(data_then, data_now):
            return theirs
    return own


def name_run(
    config: Config, inputs: Fingerprints, swept: Sequence[str], extra: Identity | None = None
) -> NamedRun[Config]:
    """Work out the run's identity and name. `extra` holds the backend's settings that also decide the result."""
    run_identity = _launch_identity(config, inputs, swept, extra or {})
    name = run_name(config.recipes, identity_with_secrets(config, run_identity), swept)
    values = {"recipes.run.name": name}
    if swept and (exp_dir := config.recipes.exp_manager.exp_dir):
        values["recipes.exp_manager.exp_dir"] = str(Path(exp_dir) / name)
    config = with_overrides(config, values)
    return NamedRun(config, RunFolder.of(config), run_identity)


def require_inputs_of_run(run: NamedRun[Config], inputs: Fingerprints) -> None:
    """Refuse inputs other than those that the run has trained on. The job would too, but only after the queue."""
    folder = run.folder
    record = folder.record()
    if not record or record.identity != run.identity:  # A run with other settings is refused for those.
        return
    if folder.outputs().metrics():
        earlier = _trained_inputs(folder)
    else:  # It has taken no step, or its outputs are on the cluster.
        earlier = folder.config().recipes.run.inputs
        if not changed_inputs(earlier, inputs) or run_status(folder).state not in (State.RUNNING, State.FINISHED):
            return
    require_same_inputs(
        earlier,
        inputs,
        since=f"the run {folder.path} began",
        advice="Put them back, give another recipes.run.name, or add fresh=true to set the earlier run aside.",
    )


def with_pinned_inputs(config: Config, inputs: Fingerprints, *, continues: bool) -> Config:
    """Add the inputs' fingerprints to the config, and pin a model from the hub to a commit."""
    model = with_local_adapter(config).recipes.model
    if model.adapter and exists(model.adapter):
        require_plain_lora(model)
        if not continues and (base := local_model_folder(config)):
            require_matching_base(model, base)
    earlier_commit = None
    if continues:
        folder = RunFolder.of(config)
        pinned = folder.config().recipes.model.pinned
        earlier_commit = pinned.commit if pinned else _trained_inputs(folder).get(MODEL_COMMIT)
    config = with_pinned_revision(config, continues=continues, earlier_commit=earlier_commit)
    config = with_pinned_teacher(config, RunFolder.of(config).config() if continues else None)
    return with_overrides(config, {"recipes.run.inputs": dict(inputs)})
