"""`export`: write a run's model as a merged model, an adapter or a GGUF file, check it, and upload it."""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from transformers import AutoTokenizer, GenerationConfig

from launcher.recipe.earlier_run import preferred_steps
from launcher.recipe.schema import Config
from launcher.runs.export_options import ExportOptions
from launcher.runs.folder import RunFolder
from launcher.runs.model_card import CARD_FILE, GGUF_HAS_NO_TOWER, write_model_card
from launcher.support.errors import Refusal
from launcher.support.folders import atomic_folder, scratch_folder
from launcher.training.checkpoints.directory import CheckpointDirectory
from launcher.training.checkpoints.storage import Damaged
from launcher.training.outputs import llama_cpp
from launcher.training.outputs.check import ExportCheck
from launcher.training.outputs.export import (
    auto_class_name,
    copy_adapter,
    copy_full_model,
    write_merged_model,
    write_tuned_model,
)
from launcher.training.outputs.hub import push_to_hub, upload_token
from launcher.training.outputs.inputs import require_same_base
from launcher.training.outputs.ollama import modelfile

logger = logging.getLogger(__name__)
_DEFAULT_DTYPES = {"adapter": "float32", "gguf": "float16"}


def training_dtype(folder: RunFolder) -> str:
    run_state = folder.outputs().read_state()
    return (run_state and run_state.dtype) or "float32"


@contextmanager
def trained_model(folder: RunFolder, step: int | None, dtype: str, beside: Path) -> Iterator[tuple[Path, int | None]]:
    """Yield the finished model's folder and None, or else a temporary one from a checkpoint and its step.

    Without a step, that is the best or the latest valid one. Only a full model from a checkpoint is in `dtype`.
    """
    config = folder.config()
    outputs = folder.outputs()
    if step is None and outputs.has_model():
        if config.recipes.tuning.uses_adapters:
            require_same_base(config, outputs, with_tokenizer=False)
        yield outputs.model_dir, None
        return
    require_same_base(config, outputs, with_tokenizer=True)
    run_state = outputs.read_state()
    identity = run_state.identity if run_state else None
    checkpoints = CheckpointDirectory(outputs.checkpoints_location(), identity=identity)
    saved = checkpoints.steps()
    best_step = run_state.best.step if run_state and run_state.best else None
    candidates = [each for each in saved if step in (None, each)]
    for candidate in preferred_steps(candidates, best_step, config.recipes.exp_manager.keep_best):
        with scratch_folder(beside) as scratch:
            try:
                read = checkpoints.weight_reader(checkpoints.open(candidate))
                write_tuned_model(
                    config,
                    read,
                    getattr(torch, dtype),
                    scratch / "model",
                    with_images=outputs.has_images(),
                    rope_settings=run_state.rope_settings if run_state else None,
                )
            except Damaged as damage:
                logger.warning("Skipping the checkpoint of step %d: %s.", candidate, damage)
                continue
            logger.info("Using the checkpoint of step %d", candidate)
            yield scratch / "model", candidate
            return
    wanted = "no model and no valid checkpoint" if step is None else f"no valid checkpoint of step {step}"
    advice = "" if saved else " Wait for the run to save one, or run `hyperlaunch fetch` if it ran elsewhere."
    if step in saved:
        advice = " To use the one before it, move this one away or give `export` another --step. Or resume the run."
    raise Refusal(f"{folder.path} has {wanted}. Saved steps: {', '.join(map(str, saved)) or 'none'}.{advice}")


def _write_merged(config: Config, trained: Path, dtype: str, to: Path) -> None:
    write = write_merged_model if config.recipes.tuning.uses_adapters else copy_full_model
    write(config, trained, getattr(torch, dtype), to)


def _write_gguf(config: Config, trained: Path, name: str, dtype: str, quantization: str | None, to: Path) -> Path:
    """Write a GGUF file and its Modelfile into the folder `to`, and return the former."""
    gguf = to / f"{re.sub(r'[^A-Za-z0-9_.-]', '_', name)}-{quantization or dtype}.gguf"
    with scratch_folder(to) as scratch:
        merged = scratch / "model"
        _write_merged(config, trained, dtype, merged)
        tokenizer = AutoTokenizer.from_pretrained(merged, trust_remote_code=config.recipes.model.trust_remote_code)
        stop_ids = GenerationConfig.from_pretrained(merged).eos_token_id
        is_chat = config.recipes.technique.data_kind != "text"
        (to / "Modelfile").write_bytes(modelfile(gguf.name, tokenizer, stop_ids, is_chat=is_chat).encode())
        if is_chat and stop_ids[0] != tokenizer.eos_token_id and "eos_token" not in str(tokenizer.chat_template):
            # llama.cpp stops at the tokenizer's EOS, and does not read the generation config's.
            path = merged / "tokenizer_config.json"
            eos = {"eos_token": tokenizer.convert_ids_to_tokens(stop_ids[0])}
            path.write_text(json.dumps(json.loads(path.read_bytes()) | eos))
        logger.info("Converting it with llama.cpp")
        llama_cpp.convert(merged, gguf, name, dtype, quantization)
    return gguf


def export_model(folder: RunFolder, step: int | None, to: Path, options: ExportOptions) -> None:
    """Write the export and its model card. An export that fails its check leaves `to` as it was."""
    config = folder.config()
    outputs = folder.outputs()
    if options.format == "gguf":
        llama_cpp.require_programs(options.quantization)
        if outputs.has_images():
            logger.warning(GGUF_HAS_NO_TOWER)
    if options.push_to_hub:
        upload_token(config)
    dtype = options.dtype or _DEFAULT_DTYPES.get(options.format) or training_dtype(folder)
    with trained_model(folder, step, dtype, beside=to) as (trained, saved_step), atomic_folder(to) as new:
        auto_class = auto_class_name(config, outputs, trained)
        check = ExportCheck(config, outputs, trained) if options.check else None
        if options.format == "gguf":
            gguf = _write_gguf(config, trained, folder.path.name, dtype, options.quantization, new)
            if check:
                check.in_llama_cpp(gguf, options.quantization)
        else:
            if options.format == "adapter":
                copy_adapter(config, trained, getattr(torch, dtype), new)
            else:
                _write_merged(config, trained, dtype, new)
            if check:
                check.in_transformers(new, dtype)
        names = sorted(path.name for path in new.iterdir())
    write_model_card(config, outputs, to, auto_class, step=saved_step, repo=options.push_to_hub)
    if options.push_to_hub:
        push_to_hub(config, to, [*names, CARD_FILE], options.push_to_hub, public=options.public)
