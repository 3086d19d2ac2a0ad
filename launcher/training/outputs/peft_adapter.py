"""Converts a checkpoint into PEFT's format, and merges the parts of such an adapter that are not LoRA."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from launcher.data.model.adapter import trainable_token_indices
from launcher.recipe.schema.model import (
    EMBED_TOKENS,
    LM_HEAD,
    VOCABULARY_LAYERS,
    Tuning,
    modules_of_adapter,
    usual_name,
)
from launcher.training.checkpoints.directory import TrainedWeights
from launcher.training.checkpoints.storage import Tensors
from launcher.training.model import structure
from launcher.training.model.adapters import (
    PEFT_ROWS,
    add_adapters,
    lora_config,
    peft_key,
    shortest_names,
)
from launcher.training.model.saved_modules import find_saved_modules
from launcher.training.model.source import ModelSource
from launcher.training.model.trainable_tokens import ROWS, layers_with_trainable_tokens
from launcher.training.model.vision.registry import family_of
from launcher.training.model.weight_names import PEFT_PREFIX

logger = logging.getLogger(__name__)


def _resized_weights(source: ModelSource, layers: Mapping[str, str], tuning: Tuning, tied: bool) -> Tensors:
    """Return the frozen tensors whose new rows nothing else in the adapter sets. PEFT would leave those random.

    They are the weights under a LoRA, and the bias of the LM head.
    """
    if not (source.added_tokens and source.added_tokens.new_ids):
        return {}
    tensors = {}
    for usual in VOCABULARY_LAYERS - tuning.saved_vocabulary_layers:
        name = layers[usual]
        is_adapted = usual in tuning.adapted_vocabulary_layers
        wrapper = "base_layer" if is_adapted else "token_adapter.base_layer"
        for bias in source.read([f"{name}.bias"], torch.float32).values():
            tensors[f"{name}.{wrapper}.bias"] = bias
        if is_adapted:  # A tied weight may be stored under either name.
            stored = source.read([f"{each}.weight" for each in (layers.values() if tied else [name])], torch.float32)
            tensors[f"{name}.{wrapper}.weight"] = next(iter(stored.values()))
    return tensors


def peft_adapter(source: ModelSource, tuning: Tuning, trained: TrainedWeights) -> tuple[Any, Tensors]:
    """Return the `LoraConfig` and the tensors of the adapter in a checkpoint."""
    network = source.meta_model(torch.float32)
    tied = structure.is_tied(network)
    layers = {usual: name for usual, (name, _) in structure.vocabulary_layers(network).items()}
    saved_modules = find_saved_modules(network, tuning)
    if source.with_images:
        saved_modules += family_of(source.config).trained_modules(tuning.train_vision)
    saved_names = [name for name in network.state_dict() if structure.is_within(name, saved_modules)]
    modules_to_save = shortest_names(saved_modules, [name for name, _ in network.named_modules()])
    config = add_adapters(network, lora_config(network, tuning))
    config.modules_to_save = modules_to_save or None

    lora_names = [name for name, weight in network.named_parameters() if weight.requires_grad]
    tensors = trained([*lora_names, *saved_names, *(f"{name}.{ROWS}" for name in layers.values())])
    head_weight = f"{layers[LM_HEAD]}.weight"
    if tied and tuning.saved_vocabulary_layers == VOCABULARY_LAYERS and not trained.has(head_weight):
        config.ensure_weight_tying = f"{layers[LM_HEAD]}.bias" not in tensors  # With it, PEFT drops the bias.
        tensors[head_weight] = tensors[f"{layers[EMBED_TOKENS]}.weight"].clone()  # PEFT looks for both.
    if buffers := [name for name in saved_names if name not in tensors]:
        tensors |= source.read(buffers, torch.float32)
    if trained.token_ids and (with_rows := layers_with_trainable_tokens(tuning, tied=tied)):
        # Under a tied head, PEFT shares the embeddings' rows by itself.
        config.trainable_token_indices = {layers[usual]: trained.token_ids for usual in with_rows[: 1 if tied else 2]}
    tensors |= _resized_weights(source, layers, tuning, tied)
    if source.has_untied_head and source.added_tokens and source.added_tokens.size > source.added_tokens.stored_size:
        logger.warning(
            "To load this adapter with PEFT, pass tie_word_embeddings=False. Resizing would otherwise discard the "
            "lm_head of %s. The merged model needs no such care.",
            source.name,
        )
    return config, {peft_key(name): tensor for name, tensor in tensors.items()}


def unties_head(peft_config: dict[str, Any]) -> bool:
    """Tell whether an adapter makes a tied LM head differ from the embeddings."""
    adapted, saved = modules_of_adapter(peft_config)
    return not peft_config.get("ensure_weight_tying") and not VOCABULARY_LAYERS.isdisjoint(adapted + saved)


def replace_weights(refs: Mapping[str, structure.ParameterRef], peft_config: dict[str, Any], saved: Tensors) -> None:
    """Overwrite loaded weights with an adapter's saved modules and trainable tokens."""
    token_ids = trainable_token_indices(peft_config)
    for name, ref in refs.items():
        module, _, attribute = name.rpartition(".")
        rows = saved.get(f"{PEFT_PREFIX}{module}.{PEFT_ROWS}")
        if peft_key(name) in saved:
            ref.get().data.copy_(saved[peft_key(name)])
        elif rows is not None and attribute == "weight":
            ref.get().data[token_ids[usual_name(module)]] = rows
