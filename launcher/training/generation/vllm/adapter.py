"""The LoRA layers that vLLM gets as an adapter. Merged into 16-bit weights, most of a small update would round away."""

import json
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import Linear
from safetensors.torch import save_file

from launcher.planning.job_constants import VLLM_MAX_LORA_RANKS
from launcher.planning.model.architectures import architecture_of
from launcher.recipe.schema.model import ADAPTER_CONFIG
from launcher.training.generation.vllm.weights import MergedWeights, gathered
from launcher.training.model.adapters import ADAPTER_FILE, ADAPTER_NAME, matching_names
from launcher.training.model.structure import decoder_blocks
from launcher.training.model.weight_names import PEFT_PREFIX
from launcher.training.model_runner import ModelRunner


def _has_lora_kernels(runner: ModelRunner) -> bool:
    """Tell whether vLLM can apply an adapter to this model on this device."""
    device = runner.context.mesh.device
    if device.type != "cuda":
        return True
    # From Blackwell on, LoRA makes vLLM choose a kernel for experts whose weights cannot be loaded again in place.
    has_experts = any(name.endswith(".experts") for name, _ in runner.model.network.named_modules())
    return runner.model.dtype != torch.float32 and not (has_experts and torch.cuda.get_device_capability()[0] >= 10)


def unmerged_layers(runner: ModelRunner) -> list[str]:
    """Return the layers whose adapters vLLM can apply itself: plain LoRA on the linear layers of the blocks."""
    tuning = runner.context.config.recipes.tuning
    network = runner.model.network
    architecture = architecture_of(network.config.get_text_config().to_dict())
    is_plain_lora = tuning.method in ("lora", "qlora") and tuning.rank <= max(VLLM_MAX_LORA_RANKS)
    if not (is_plain_lora and architecture.known and _has_lora_kernels(runner)):
        return []
    names = [
        name
        for path, block in decoder_blocks(network).items()
        for name, layer in block.named_modules(prefix=path)
        if isinstance(layer, Linear)
    ]
    merged = set(matching_names(names, architecture.vllm_merges))
    return [name for name in names if name not in merged]


class Adapter:
    """Writes the adapters of some layers in PEFT's format, under the names that those layers have in the files."""

    def __init__(self, runner: ModelRunner, layers: list[str], weights: MergedWeights) -> None:
        self._device = runner.context.mesh.device
        self._dtype = runner.model.dtype
        self._tuning = runner.context.config.recipes.tuning
        self._layers: dict[str, Any] = {
            weights.stored_name(f"{name}.weight").removesuffix(".weight"): runner.model.network.get_submodule(name)
            for name in layers
        }
        self._target_modules = sorted({name.rpartition(".")[2] for name in self._layers})

    def engine_options(self) -> dict[str, Any]:
        """Return the arguments with which a vLLM engine takes this adapter."""
        rank = min(each for each in VLLM_MAX_LORA_RANKS if each >= self._tuning.rank)
        return {"enable_lora": True, "max_lora_rank": rank, "lora_target_modules": self._target_modules}

    def save(self, folder: Path | None) -> None:
        """Write the current adapter to `folder`. All ranks call it together, and those with None write nothing."""
        tensors = {}
        for name, layer in self._layers.items():
            for factor in ("lora_A", "lora_B"):
                weight = gathered(getattr(layer, factor)[ADAPTER_NAME].weight, self._device, self._dtype)
                if folder:
                    tensors[f"{PEFT_PREFIX}{name}.{factor}.weight"] = weight.cpu()
        if folder:
            folder.mkdir(exist_ok=True)
            save_file(tensors, folder / ADAPTER_FILE)
            config = {"r": self._tuning.rank, "lora_alpha": self._tuning.alpha, "target_modules": self._target_modules}
            (folder / ADAPTER_CONFIG).write_text(json.dumps(config))
