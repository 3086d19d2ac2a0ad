"""Loads `model.adapter`, ours or PEFT's, into a model that is being built."""

import re
from collections import Counter
from typing import Any

import torch
from peft.tuners.lora.layer import ParamWrapper
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from launcher.data.model.adapter import trainable_token_indices
from launcher.data.model.s3 import local_adapter
from launcher.recipe.schema.model import ADAPTER_CONFIG, EMBED_TOKENS, Model, adapter_folder
from launcher.support.errors import Refusal
from launcher.support.files import read_json
from launcher.training.distributed.mesh import Mesh
from launcher.training.distributed.sharding import local_shard
from launcher.training.model.adapters import ADAPTER_FILE, PEFT_ROWS, matching_names, peft_key
from launcher.training.model.structure import vocabulary_layers
from launcher.training.model.trainable_tokens import ROWS
from launcher.training.model.weight_names import PEFT_PREFIX, image_text_key

# What PEFT calls a frozen weight of the embeddings or the LM head, by the layer that wraps it. It saves them when it
# has resized them, or has put LoRA on them.
_FROZEN_WRAPPERS = ("", "base_layer.", "token_adapter.base_layer.")
_UNUSED_COPY = re.compile(r"\.(modules_to_save|original_module)\.")  # Then it also repeats a saved module under these.
_COMPARE_CHUNK_ROWS = 4096
_BFLOAT16_ERROR = 2**-7


def adapter_token_ids(model: Model) -> set[int]:
    """Return the ids of the tokens that `model.adapter` trains, in either layer."""
    peft_config = read_json(adapter_folder(local_adapter(model.adapter)) / ADAPTER_CONFIG) if model.adapter else None
    return {each for ids in trainable_token_indices(peft_config or {}).values() for each in ids}


def _differing_rows(first: torch.Tensor, second: torch.Tensor) -> set[int]:
    """Return the rows that differ by more than rounding to bfloat16."""
    close = [
        torch.isclose(one.cpu().float(), other.float(), rtol=_BFLOAT16_ERROR, atol=1e-6).view(len(one), -1).all(dim=1)
        for one, other in zip(first.split(_COMPARE_CHUNK_ROWS), second.split(_COMPARE_CHUNK_ROWS), strict=True)
    ]
    return set((~torch.cat(close)).nonzero()[:, 0].tolist())


class StartingAdapter:
    """The tensors of `model.adapter`. Layers that it does not cover keep their new adapters, which change nothing."""

    def __init__(self, model: Model) -> None:
        self._model_name = model.name_or_path
        try:
            self._folder = adapter_folder(local_adapter(model.adapter))
            tensors = load_file(self._folder / ADAPTER_FILE)
        except (OSError, ValueError, SafetensorError) as error:
            raise Refusal(f"recipes.model.adapter: {error}.") from error
        self._tensors = {key: tensor for key, tensor in tensors.items() if not _UNUSED_COPY.search(key)}
        peft_config = read_json(self._folder / ADAPTER_CONFIG) or {}
        self._token_indices = trainable_token_indices(peft_config)
        self._target_parameters = peft_config.get("target_parameters") or []

    def rename_for_images(self, network: Any) -> None:
        """Let an adapter that was trained on text alone go into the model with the tower, whose names may differ."""
        self._tensors = {image_text_key(key, network): tensor for key, tensor in self._tensors.items()}

    def _no_place_error(self, key: str) -> Refusal:
        return Refusal(
            f"recipes.model.adapter: {key} of {self._folder} has no place in {self._model_name}. Use the model, the "
            "recipes.tuning.target_modules and the modules_to_save that it was trained with."
        )

    def _load_frozen_weight(self, key: str, layer: Any, attribute: str) -> None:
        """Take the trainable tokens' rows from a saved copy of a frozen weight. The others must be the model's own."""
        saved = self._tensors.pop(key)
        own = getattr(layer, attribute).detach()
        token_ids = layer.token_ids.tolist() if attribute == "weight" and hasattr(layer, ROWS) else []
        if saved.shape != own.shape or not _differing_rows(own, saved) <= set(token_ids):
            raise Refusal(
                f"recipes.model.adapter: {self._folder} replaces the frozen {key.removeprefix(PEFT_PREFIX)} of "
                f"{self._model_name}. Merge it into its model first, with PEFT's merge_and_unload, and give that "
                "folder as recipes.model.name_or_path."
            )
        if token_ids:
            getattr(layer, ROWS).data.copy_(saved[token_ids])

    def load_vocabulary_rows(self, network: Any) -> None:
        """Load the trainable tokens. It picks single rows, so it must run before FSDP shards these two layers."""
        layers = vocabulary_layers(network)
        for name, layer in layers.values():
            base = getattr(layer, "base_layer", layer)
            for attribute, weight in base.named_parameters(recurse=False):
                for key in (f"{PEFT_PREFIX}{name}.{wrapper}{attribute}" for wrapper in _FROZEN_WRAPPERS):
                    if key in self._tensors and not weight.requires_grad:
                        self._load_frozen_weight(key, base, attribute)
        for usual, (name, layer) in layers.items():
            key = f"{PEFT_PREFIX}{name}.{PEFT_ROWS}"
            if key not in self._tensors:
                continue
            if not hasattr(layer, ROWS):
                raise self._no_place_error(key)
            token_ids = self._token_indices.get(usual) or self._token_indices[EMBED_TOKENS]
            positions = torch.searchsorted(layer.token_ids.cpu(), torch.tensor(token_ids))
            rows = getattr(layer, ROWS).data
            rows[positions] = self._tensors.pop(key).to(rows)

    def _weights_by_key(self, network: Any) -> dict[str, torch.Tensor]:
        """Return the model's weights by the keys that this adapter would have for them.

        PEFT wraps fused experts once for each weight that it targets, and a key tells only how deep its wrapper is.
        So `experts.lora_A` is for down_proj if both weights have adapters, and for gate_up_proj if only that has one.
        """
        weights = {peft_key(name): weight for name, weight in network.named_parameters(remove_duplicate=False)}
        depths: Counter[str] = Counter()
        for name, wrapper in network.named_modules():  # An outer wrapper comes before those within it.
            if not isinstance(wrapper, ParamWrapper):
                continue
            lora = {part: weights.pop(peft_key(f"{name}.{part}")) for part in ("lora_A.weight", "lora_B.weight")}
            experts = name.replace(".base_layer", "")
            if matching_names([f"{experts}.{wrapper.parameter_name}"], self._target_parameters):
                saved_name = experts + ".base_layer" * depths[experts]
                weights |= {peft_key(f"{saved_name}.{part}"): weight for part, weight in lora.items()}
                depths[experts] += 1
        return weights

    def load_weights(self, network: Any, mesh: Mesh) -> None:
        """Load this rank's shards of the LoRA weights and of the saved modules."""
        weights = self._weights_by_key(network)
        buffers = {peft_key(name): buffer for name, buffer in network.named_buffers()}
        for key, tensor in self._tensors.items():
            weight = weights.get(key, buffers.get(key))
            if weight is None or weight.shape != tensor.shape or not (weight.requires_grad or key in buffers):
                raise self._no_place_error(key)
            local_shard(weight).copy_(mesh.own_shard(tensor) if isinstance(weight, DTensor) else tensor)
