"""Write a run's model in the formats that transformers and PEFT load, with one block in memory at a time."""

import json
import logging
import shutil
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer
from transformers.core_model_loading import revert_weight_conversion

from launcher.data.model.adapter import system_prompt_of, template_kwargs_of, write_base_record
from launcher.data.prepare import load_chat_format
from launcher.data.tokenization.tokenizer_export import save_tokenizer
from launcher.recipe.schema import Config
from launcher.recipe.schema.model import ADAPTER_CONFIG, BASE_RECORD
from launcher.recipe.template_defaults import with_defaults
from launcher.runs.model_card import write_model_card
from launcher.runs.outputs import OutputFolder
from launcher.support.errors import Refusal
from launcher.support.files import read_json
from launcher.support.folders import PRIVATE_DIR, atomic_folder
from launcher.training.checkpoints.directory import CheckpointDirectory, TrainedWeights
from launcher.training.checkpoints.storage import Tensors
from launcher.training.model import structure
from launcher.training.model.adapters import ADAPTER_FILE, add_adapters, peft_key
from launcher.training.model.source import ModelSource
from launcher.training.model.weight_names import PEFT_PREFIX, image_text_key
from launcher.training.outputs.peft_adapter import peft_adapter, replace_weights, unties_head
from launcher.training.outputs.processor_files import copy_processor_files, write_processor_files
from launcher.training.outputs.rounding import RoundingError
from launcher.training.outputs.transformers4 import add_config_keys, add_tokenizer_keys

logger = logging.getLogger(__name__)
_SHARD_BYTES = 2**31


def _save_tokenizer(config: Config, tokenizer: Any, folder: Path) -> None:
    """Save a tokenizer for transformers 4 and 5. Its chat template gets the system prompt and variables of training."""
    template = tokenizer.chat_template
    if template and config.recipes.technique.data_kind != "text":
        defaults = system_prompt_of(config), template_kwargs_of(config)
        if isinstance(template, str):
            tokenizer.chat_template = with_defaults(template, *defaults)
        else:
            tokenizer.chat_template = {name: with_defaults(each, *defaults) for name, each in template.items()}
    # transformers 4.51 finds several templates only in tokenizer_config.json.
    save_tokenizer(tokenizer, folder, save_jinja_files=isinstance(template, str))
    add_tokenizer_keys(tokenizer, folder)


def _write_tokenizer_files(config: Config, source: ModelSource, folder: Path, with_images: bool) -> None:
    """Write the tokenizer with the chat template of training, and a generation config with its stop tokens."""
    chat = load_chat_format(config, with_images=with_images)
    _save_tokenizer(config, chat.tokenizer, folder)
    generation = source.generation_config()
    generation.eos_token_id = source.stop_token_ids(chat.stop_token_ids)
    generation._from_model_config = False  # Or transformers would derive the stop tokens from config.json again.
    generation.to_json_file(folder / "generation_config.json")


def _copy_tokenizer_files(config: Config, saved: Path, folder: Path) -> None:
    """Copy the same files from a saved model, since the base's template may have been edited after training."""
    trust = config.recipes.model.trust_remote_code
    _save_tokenizer(config, AutoTokenizer.from_pretrained(saved, trust_remote_code=trust), folder)
    shutil.copyfile(saved / "generation_config.json", folder / "generation_config.json")
    copy_processor_files(saved, folder)


def _save_weights(tensors: Tensors, path: Path) -> None:
    """Write a safetensors file with the permissions of any new file. safetensors itself always gives it mode 0600."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(mode)


def _write_shards(blocks: Iterator[Tensors], folder: Path) -> None:
    shards: list[list[str]] = []
    pending: Tensors = {}
    total_bytes = 0

    def flush() -> None:
        _save_weights(pending, folder / str(len(shards)))
        shards.append(list(pending))
        pending.clear()

    for block in blocks:
        if sum(tensor.nbytes for tensor in pending.values()) >= _SHARD_BYTES:
            flush()
        # Clone them: split experts are views of one tensor, which safetensors refuses.
        pending |= {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in block.items()}
        total_bytes += sum(tensor.nbytes for tensor in block.values())
    flush()
    if len(shards) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        path = (folder / str(index)).rename(folder / f"model-{index + 1:05}-of-{len(shards):05}.safetensors")
        weight_map |= dict.fromkeys(names, path.name)
    index_text = json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": weight_map}, indent=2)
    (folder / "model.safetensors.index.json").write_text(index_text)


def _write_full_model(
    config: Config,
    source: ModelSource,
    blocks: Iterator[Tensors],
    dtype: torch.dtype,
    to: Path,
    trained: Path | None,
    with_images: bool = False,
) -> None:
    """Write a transformers model, with its tensors under the keys that the base model's files use.

    The tokenizer and the processor come from the folder `trained`, or else from the base model.
    """
    model = source.meta_model(dtype)
    multimodal_keys = source.multimodal_key_map()
    parameters = dict(model.named_parameters())  # Tied weights appear once.
    saved = {*parameters, *(name for name, _ in model.named_buffers())}

    def as_stored(block: Tensors) -> Tensors:
        cast = {name: each.to(dtype) if name in parameters else each for name, each in block.items() if name in saved}
        if not multimodal_keys:
            return dict(revert_weight_conversion(model, cast))
        unstored = {name: cast.pop(name) for name in cast.keys() - multimodal_keys.keys()}  # An LM head that was tied.
        if unstored and type(model.config) is type(source.config):
            unstored = revert_weight_conversion(model, unstored)
        return {multimodal_keys[name]: tensor for name, tensor in cast.items()} | unstored

    with atomic_folder(to) as folder:
        _write_shards(chain(map(as_stored, blocks), source.non_text_tensors() if multimodal_keys else ()), folder)
        model_config = source.config if multimodal_keys else model.config
        if not multimodal_keys:
            model_config.architectures = [type(model).__name__]
        model_config.dtype = model_config.get_text_config().dtype = dtype
        model_config.save_pretrained(folder)
        add_config_keys(model_config, folder)
        if model_config.sub_configs:
            write_processor_files(source, folder, with_images=with_images)
        if sentencepiece_model := source.file("tokenizer.model"):  # llama.cpp's converter reads it.
            shutil.copyfile(sentencepiece_model, folder / "tokenizer.model")
        if trained:
            _copy_tokenizer_files(config, trained, folder)
        else:
            _write_tokenizer_files(config, source, folder, with_images)


class FullyTunedSource(ModelSource):
    """The base model's files, with the trained weights read from a checkpoint."""

    reads_from_files = False

    def __init__(self, config: Config, read_trained: TrainedWeights, *, with_images: bool = False) -> None:
        super().__init__(config, with_images=with_images, trained=read_trained.names)
        self._read_trained = read_trained
        self._saved_names: dict[str, str] = {}  # A run on text alone may have other names than a model with its tower.
        if with_images:
            for name in read_trained.names:
                renamed = image_text_key(PEFT_PREFIX + name, self._loading_model).removeprefix(PEFT_PREFIX)
                self._saved_names[renamed] = name

    def read(self, names: Collection[str], dtype: torch.dtype) -> Tensors:
        by_saved_name = {self._saved_names.get(name, name): name for name in names}
        saved = self._read_trained(list(by_saved_name))
        trained = {by_saved_name[name]: weight.to(dtype) for name, weight in saved.items()}
        return super().read([name for name in names if name not in trained], dtype) | trained


def _read_blocks(source: ModelSource) -> Iterator[Tensors]:
    """Yield the model's tensors in float32, a block at a time."""
    network = source.meta_model(torch.float32)
    refs = structure.parameter_refs(network)
    for names in structure.names_by_block(refs, structure.decoder_blocks(network)).values():
        block_refs = {name: refs[name] for name in names}
        structure.assign_tensors(block_refs, source.read(names, torch.float32), source.name)
        yield _take_tensors(block_refs)


def _take_tensors(refs: dict[str, structure.ParameterRef]) -> Tensors:
    """Return the tensors, and remove them from the model."""
    tensors = {name: ref.get().detach() for name, ref in refs.items()}
    for ref in refs.values():
        ref.clear()
    return tensors


def _merge(layer: Any, rounding: RoundingError) -> None:
    name = getattr(layer, "parameter_name", "weight")  # The adapter of fused experts names its weight.
    base = getattr(layer.get_base_layer(), name).detach().clone()
    layer.merge()
    rounding.add(base, getattr(layer.get_base_layer(), name).detach())


def _merged_blocks(source: ModelSource, network: Any, adapter: Path, dtype: torch.dtype) -> Iterator[Tensors]:
    """Yield the base model's tensors in float32, a block at a time, with the adapter in that folder merged in.

    Warns if rounding them to `dtype` will lose much of the adapter.
    """
    rounding = RoundingError(dtype)
    refs = structure.parameter_refs(network)
    blocks = structure.decoder_blocks(network)
    peft_config = read_json(adapter / ADAPTER_CONFIG) or {}
    saved = load_file(adapter / ADAPTER_FILE)
    only_lora = {"modules_to_save": None, "trainable_token_indices": None, "ensure_weight_tying": False}
    add_adapters(network, replace(LoraConfig.from_pretrained(adapter), **only_lora))
    base_refs = set(refs.values())
    added = {name: ref for name, ref in structure.parameter_refs(network).items() if ref not in base_refs}
    structure.assign_tensors(added, {name: saved[peft_key(name)] for name in added}, str(adapter))
    for block_name, names in structure.names_by_block(refs, blocks).items():
        block_refs = {name: refs[name] for name in names}
        structure.assign_tensors(block_refs, source.read(names, torch.float32), source.name)
        if block_name == structure.OUTSIDE_BLOCKS:
            layers = [layer for _, layer in structure.vocabulary_layers(network).values()]
            if unties_head(peft_config):
                structure.untie_head(network)
        else:
            layers = list(blocks[block_name].modules())
        replace_weights(block_refs, peft_config, saved)
        for layer in layers:
            if isinstance(layer, LoraLayer):
                _merge(layer, rounding)
        yield _take_tensors(block_refs)
    rounding.warn_if_large()


def write_tuned_model(
    config: Config,
    read_trained: TrainedWeights,
    dtype: torch.dtype,
    to: Path,
    *,
    with_images: bool = False,
    rope_settings: dict[str, Any] | None = None,
) -> None:
    """Write a PEFT adapter or, after full fine-tuning, a transformers model. `with_images` adds its processor.

    `rope_settings` are those that the run recorded, for an adapter that took them from `model.adapter`.
    """
    if not config.recipes.tuning.uses_adapters:
        tuned = FullyTunedSource(config, read_trained)
        _write_full_model(config, tuned, _read_blocks(tuned), dtype, to, trained=None, with_images=with_images)
        return
    source = ModelSource(config, trained=read_trained.names)
    adapter_config, tensors = peft_adapter(source, config.recipes.tuning, read_trained)
    adapter_config.base_model_name_or_path = source.name
    adapter_config.revision = source.revision
    adapter_config.inference_mode = True
    with atomic_folder(to) as folder:
        adapter_config.save_pretrained(folder)
        _save_weights(tensors, folder / ADAPTER_FILE)
        rope_settings = rope_settings or source.rope_settings
        tokens, image_max_tokens = config.recipes.model.special_tokens, config.recipes.data.image_max_tokens
        write_base_record(source.folder, folder, tokens, rope_settings, image_max_tokens, with_images=with_images)
        _write_tokenizer_files(config, source, folder, with_images)
        if with_images:
            write_processor_files(source, folder, with_images=True)


def write_merged_model(config: Config, adapter: Path, dtype: torch.dtype, to: Path) -> None:
    """Merge an adapter, in float32, into the base model as published, and never into QLoRA's 4-bit copy of it."""
    source = ModelSource(config, adapter)
    if source.quantization:
        raise Refusal(f"Adapters cannot be merged into {source.quantization} weights. Load {adapter} with PEFT.")
    network = source.meta_model(torch.float32)
    if structure.is_tied(network) and unties_head(read_json(adapter / ADAPTER_CONFIG) or {}):
        logger.info("The adapter makes lm_head differ from the embeddings, so the merged model has them untied.")
        source.untie_head()
    blocks = _merged_blocks(source, network, adapter, dtype)
    _write_full_model(config, source, blocks, dtype, to, adapter)


def saved_model_source(config: Config, folder: Path, *, with_images: bool = False) -> ModelSource:
    """Open a full model that this run wrote. It has the rows of the run's added tokens and its RoPE scaling already."""
    as_saved: dict[str, Any] = {
        "name_or_path": str(folder),
        "special_tokens": [],
        "rope_scaling": None,
        "adapter": None,
    }
    model = config.recipes.model.model_copy(update=as_saved)
    saved = config.model_copy(update={"recipes": config.recipes.model_copy(update={"model": model})})
    return ModelSource(saved, with_images=with_images)


def copy_full_model(config: Config, trained: Path, dtype: torch.dtype, to: Path) -> None:
    """Write a fully fine-tuned model again, in this dtype. It does not need the base model."""
    source = saved_model_source(config, trained)
    _write_full_model(config, source, _read_blocks(source), dtype, to, trained)


def copy_adapter(config: Config, adapter: Path, dtype: torch.dtype, to: Path) -> None:
    """Write an adapter again, in this dtype."""
    tensors = load_file(adapter / ADAPTER_FILE)
    cast = {name: each.to(dtype) if each.is_floating_point() else each for name, each in tensors.items()}
    with atomic_folder(to) as folder:
        _save_weights(cast, folder / ADAPTER_FILE)
        for name in (ADAPTER_CONFIG, BASE_RECORD):
            if (adapter / name).exists():
                shutil.copyfile(adapter / name, folder / name)
        _copy_tokenizer_files(config, adapter, folder)


def auto_class_name(config: Config, outputs: OutputFolder, folder: Path) -> str:
    """Return the name of the class that loads the model in this folder, or else the run's base model."""
    if outputs.has_images():
        return AutoModelForImageTextToText.__name__
    if (folder / "config.json").exists():
        return str(saved_model_source(config, folder).auto_class.__name__)
    return str(ModelSource(config, folder).auto_class.__name__)


def write_model_cards(config: Config, outputs: OutputFolder, step: int) -> None:
    """Write the cards of the models that `write_results` wrote. Call it again once the model has been evaluated."""
    merges = config.recipes.exp_manager.merge and config.recipes.tuning.uses_adapters and outputs.merged_dir.is_dir()
    try:
        for folder in [outputs.model_dir, outputs.merged_dir] if merges else [outputs.model_dir]:
            write_model_card(config, outputs, folder, auto_class_name(config, outputs, folder), step=step)
    except (OSError, Refusal) as error:  # The training itself has succeeded.
        logger.warning("No model card was written: %s", error)


def write_results(
    config: Config, outputs: OutputFolder, checkpoints: CheckpointDirectory, step: int, dtype: torch.dtype
) -> None:
    """Write the model of this step's checkpoint and, if the recipe asks for it, the merged model."""
    (outputs.path / PRIVATE_DIR).mkdir(exist_ok=True)  # It lists our files, which tells our card from the user's.
    read = checkpoints.weight_reader(checkpoints.open(step))
    write_tuned_model(config, read, dtype, outputs.model_dir, with_images=outputs.has_images())
    logger.info("The tuned model is in %s", outputs.model_dir)
    if config.recipes.exp_manager.merge and config.recipes.tuning.uses_adapters:
        try:
            write_merged_model(config, outputs.model_dir, dtype, outputs.merged_dir)
        except Refusal as refusal:  # The training itself has succeeded.
            logger.warning("Not merged: %s", refusal)
        else:
            logger.info("The merged model is in %s", outputs.merged_dir)
    write_model_cards(config, outputs, step)
