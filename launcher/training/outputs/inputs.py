"""The job's check that its inputs are those that were launched, and those that the run has trained on so far."""

import json
from contextlib import suppress
from pathlib import Path

import torch

from launcher.data.fingerprints import (
    input_fingerprints,
    loads_a_model,
    model_fingerprints,
    teacher_fingerprints,
    user_files_fingerprint,
)
from launcher.data.model.adapter import require_matching_base, require_plain_lora
from launcher.data.model.s3_inputs import with_local_adapter
from launcher.planning.vocabulary import vocabulary_problems
from launcher.recipe.input_changes import MODEL_COMMIT, TOKENIZER, USER_FILES, require_same_inputs
from launcher.recipe.schema import Config
from launcher.recipe.schema.model import is_hub_model
from launcher.runs.outputs import CHECKPOINT_PREFIX, OutputFolder, RunState
from launcher.support.errors import Refusal
from launcher.support.files import versioned_json, without_version
from launcher.support.store import Store, store_at
from launcher.training.model.source import ModelSource
from launcher.training.model.structure import is_tied
from launcher.training.model.teacher_files import download_teacher

_INPUTS_FILE = "inputs.json"  # In a checkpoint_dir, which may outlive the output folder.


def _recorded_inputs(store: Store) -> dict[str, str]:
    with suppress(FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError):
        return without_version(json.loads(store.read(_INPUTS_FILE)), f"{store.location}/{_INPUTS_FILE}")
    return {}


def _hub_commit(config: Config, model_folder: Path | None) -> dict[str, str]:
    """Return the commit of a model from the Hub, which is the name of its snapshot folder."""
    if model_folder and is_hub_model(config.recipes.model.name_or_path):
        return {MODEL_COMMIT: model_folder.name}
    return {}


def _current_inputs(config: Config, model_folder: Path | None) -> dict[str, str]:
    inputs = input_fingerprints(config, model_folder) | _hub_commit(config, model_folder)
    teacher_folder = download_teacher(config)  # One from the Hub is in no folder before the job.
    return inputs | (teacher_fingerprints(teacher_folder) if teacher_folder else {})


def require_inputs_of_outputs(config: Config, outputs: OutputFolder, state: RunState) -> None:
    """Refuse to adopt the outputs of another run with the same settings, if that one had other inputs."""
    if state.inputs and (state.state == "finished" or outputs.metrics()):
        require_same_inputs(
            state.inputs,
            _current_inputs(config, ModelSource(config).folder if loads_a_model(config) else None),
            since=f"the run in {outputs.path} began",
            advice="Give another recipes.exp_manager.exp_dir, or add fresh=true to set the earlier run aside.",
        )


def _dropped_head_message(outputs: OutputFolder, source: ModelSource) -> str:
    return (
        f"The run in {outputs.path} began under an earlier Hyperlaunch, which dropped the lm_head of "
        f"{source.name}, so it trained another model."
    )


def _require_trainable_vocabulary(config: Config, source: ModelSource) -> None:
    """Repeat the launcher's check of new tokens and tied weights, since it may not have seen the model."""
    model = config.recipes.model
    if not (model.special_tokens or model.adapter or config.recipes.tuning.unties_head(None)):
        return
    if problems := vocabulary_problems(with_local_adapter(config), tied=is_tied(source.meta_model(torch.float32))):
        raise Refusal(*problems)


def checked_inputs(config: Config, outputs: OutputFolder, checkpoints: str) -> dict[str, str]:
    """Return the inputs' fingerprints for state.json, and refuse inputs that have changed.

    Until a run has taken a step, its inputs may change between launches: that is how a broken one is fixed.
    """
    recipe = config.recipes
    source = ModelSource(config) if loads_a_model(config) else None
    model_folder = source.folder if source else None
    if source and recipe.model.adapter:
        require_plain_lora(recipe.model)
    if source:
        _require_trainable_vocabulary(config, source)
    inputs = _current_inputs(config, model_folder)
    require_same_inputs(
        recipe.run.inputs,
        inputs,
        since="this job was launched",
        advice="Put them back and resume the run, or launch again to use them as they are now.",
    )
    store = store_at(checkpoints)
    if outputs.metrics() or any(name.startswith(CHECKPOINT_PREFIX) for name in store.folders()):
        state = outputs.read_state()
        earlier = dict(state.inputs or {}) if state else {}
        if recipe.exp_manager.checkpoint_dir:
            earlier |= _recorded_inputs(store)
        if not earlier and source and source.has_untied_head:  # Only the release that dropped it recorded no inputs.
            raise Refusal(f"{_dropped_head_message(outputs, source)} Start again with fresh=true.")
        require_same_inputs(
            earlier,
            inputs,
            since=f"the run in {outputs.path} began",
            advice="Put them back to continue it, or add fresh=true to set it aside and start again.",
        )
        inputs = earlier | inputs
    elif model_folder and recipe.model.adapter:
        require_matching_base(recipe.model, model_folder)
    if recipe.exp_manager.checkpoint_dir:
        store.write(_INPUTS_FILE, versioned_json(inputs).encode())
    return inputs


def require_same_base(config: Config, outputs: OutputFolder, *, with_tokenizer: bool) -> None:
    """Refuse to put a run's adapter or checkpoints on a base model that has changed since it trained.

    A checkpoint holds no tokenizer or chat template, so `with_tokenizer` checks those too.
    """
    state = outputs.read_state()
    if state is None:
        return
    source = ModelSource(config)
    if not state.inputs:
        if source.has_untied_head:
            raise Refusal(
                f"{_dropped_head_message(outputs, source)} Use that version for this run, or train again with "
                "fresh=true."
            )
        return
    current = model_fingerprints(source.folder) | _hub_commit(config, source.folder)
    if not with_tokenizer:
        current.pop(TOKENIZER, None)
    elif config.recipes.model.chat_template and (files := user_files_fingerprint(config)):
        current[USER_FILES] = files
    require_same_inputs(
        state.inputs,
        current,
        since=f"the run in {outputs.path} trained",
        advice=f"Put the model that it trained on back at {source.name}, with its chat template.",
    )
