"""LoRA and DoRA through PEFT: which weights get adapters, and how they are initialized."""

import logging
import math
import warnings
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import Embedding, Linear, LoraLayer
from peft.tuners.lora.layer import ParamWrapper
from torch import nn

from launcher.planning.model.architectures import architecture_of
from launcher.recipe.schema.model import ALL_LINEAR, VOCABULARY_LAYERS, Tuning, usual_name
from launcher.support.errors import Refusal, did_you_mean
from launcher.training.model.fused.experts_lora import ExpertsLora
from launcher.training.model.fused.lora import ADAPTER_NAME, FastLoraLinear
from launcher.training.model.saved_modules import find_saved_modules
from launcher.training.model.structure import decoder_blocks, is_within, text_parameters, vocabulary_layers
from launcher.training.model.trainable_tokens import ROWS
from launcher.training.model.weight_names import PEFT_PREFIX

logger = logging.getLogger(__name__)
ADAPTER_FILE = "adapter_model.safetensors"
_ZERO_ROW_LORA_B = 0.01
PEFT_ROWS = "token_adapter.trainable_tokens_delta"  # Despite its name, it holds the rows themselves.


def find_projections(model: Any) -> tuple[list[str], list[str]]:
    """Return the names of the blocks' linear layers, and those of their fused expert weights. Routers are skipped."""
    skipped = {"gate", "router", *architecture_of(model.config.get_text_config().to_dict()).skip_modules}
    used = text_parameters(model)
    layers, experts = [], []
    for block_name, block in decoder_blocks(model).items():
        if used.isdisjoint(block.parameters()):
            continue
        for name, module in block.named_modules(prefix=block_name):
            # GPT-2's transposed Conv1D and the layers of AWQ and GPTQ are not subclasses of nn.Linear.
            is_linear = isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D" or hasattr(module, "qweight")
            if is_linear and skipped.isdisjoint(name.split(".")):
                layers.append(name)
            elif name.endswith("experts"):
                experts += [fused for fused, weight in module.named_parameters(name, recurse=False) if weight.ndim == 3]
    return layers, experts


def matching_names(names: Sequence[str], targets: Sequence[str]) -> list[str]:
    """Return the names that any of the targets selects, by PEFT's rule for a list."""
    return [name for name in names if any(each in (ALL_LINEAR, name) or name.endswith(f".{each}") for each in targets)]


def shortest_names(chosen: Sequence[str], all_modules: Sequence[str]) -> list[str]:
    """Shorten each name to its last part, such as q_proj, unless PEFT would then match other modules too."""
    others = {name.rpartition(".")[2] for name in set(all_modules) - set(chosen)}
    return sorted({name if name.rpartition(".")[2] in others else name.rpartition(".")[2] for name in chosen})


def lora_config(model: Any, tuning: Tuning) -> Any:
    """Return PEFT's config for this model's LoRA layers. Raises Refusal for a target that matches no layer."""
    layers, experts = find_projections(model)
    targets = [target for target in tuning.target_modules if usual_name(target) not in VOCABULARY_LAYERS]
    for target in targets:
        if not matching_names(layers + experts, [target]):
            available = sorted({name.rpartition(".")[2] for name in layers + experts} | VOCABULARY_LAYERS)
            raise Refusal(
                f"recipes.tuning.target_modules: no layer {target!r} takes an adapter."
                f"{did_you_mean(target, available, limit=1)} This model has {', '.join(available)}."
            )
    saved = find_saved_modules(model, tuning)
    layers = [name for name in matching_names(layers, targets) if not is_within(name, saved)]
    layers += [vocabulary_layers(model)[name][0] for name in tuning.adapted_vocabulary_layers]
    experts = [name for name in matching_names(experts, targets) if not is_within(name, saved)]
    if not layers and not experts:
        raise Refusal("recipes.tuning.modules_to_save leaves no target module for an adapter. Use tuning=full.")
    if experts and (tuning.method == "dora" or tuning.dropout):
        logger.warning("The fused experts get no adapters: PEFT has neither DoRA nor dropout for them.")
        experts = []
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=tuning.rank,
        lora_alpha=int(tuning.alpha) if tuning.alpha.is_integer() else tuning.alpha,
        lora_dropout=tuning.dropout,
        use_dora=tuning.method == "dora",
        target_modules=shortest_names(layers, [name for name, _ in model.named_modules()]),
        target_parameters=sorted({".".join(name.split(".")[-2:]) for name in experts}) or None,
    )


def add_adapters(model: Any, config: Any) -> Any:
    """Wrap the layers of `model` in place. Returns the config as PEFT completed it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*tie_word_embeddings=True")  # Our merge unties such a model.
        return get_peft_model(model, config).peft_config[ADAPTER_NAME]


def _generator(layer_name: str, seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(f"{seed} {layer_name}".encode()))


def initial_lora_a(layer_name: str, shape: torch.Size, seed: int) -> torch.Tensor:
    """Draw LoRA's A as PEFT does, but seeded by the layer's name, so that it is the same under any parallelism."""
    bound = 1 / math.sqrt(shape[1])
    return torch.empty(shape).uniform_(-bound, bound, generator=_generator(layer_name, seed))


def _initialize_embedding(layer: Any, name: str, seed: int, device: torch.device) -> None:
    """Initialize the LoRA of the embeddings as PEFT does: here A is zero, and B is random."""
    lora_a, lora_b = layer.lora_embedding_A, layer.lora_embedding_B
    lora_a[ADAPTER_NAME] = nn.Parameter(torch.zeros(lora_a[ADAPTER_NAME].shape, device=device))
    random = torch.randn(lora_b[ADAPTER_NAME].shape, generator=_generator(name, seed))
    lora_b[ADAPTER_NAME] = nn.Parameter(random.to(device))


def initialize_adapters(block: nn.Module, block_name: str, seed: int, device: torch.device) -> None:
    """Initialize the adapters of a module whose base weights are loaded, and switch them to our faster layers."""
    for name, layer in block.named_modules(prefix=block_name):
        if not isinstance(layer, LoraLayer):
            continue
        is_embedding = isinstance(layer, Embedding)
        if is_embedding:
            _initialize_embedding(layer, name, seed, device)
        else:
            lora_a, lora_b = layer.lora_A[ADAPTER_NAME], layer.lora_B[ADAPTER_NAME]
            lora_a.weight = nn.Parameter(initial_lora_a(name, lora_a.weight.shape, seed).to(device))
            lora_b.weight = nn.Parameter(torch.zeros(lora_b.weight.shape, device=device))
        if layer.use_dora[ADAPTER_NAME]:
            weight = layer.get_base_layer().weight.float()
            magnitude = weight.norm(dim=0 if is_embedding or layer.fan_in_fan_out else 1)
            layer.lora_magnitude_vector[ADAPTER_NAME].weight = nn.Parameter(magnitude)
            if not is_embedding:
                # DoRA divides by each row's norm, and an LM head may have rows of zeros. This gives those a direction.
                # Their magnitude is zero, so the output stays the same.
                lora_b.weight.data.masked_fill_((magnitude == 0)[:, None], _ZERO_ROW_LORA_B)
        # Autocast picks the precision; PEFT would first copy every input to float32.
        layer.cast_input_dtype_enabled = False
        if type(layer) is Linear:
            layer.__class__ = FastLoraLinear
        elif type(layer) is ParamWrapper:
            layer.__class__ = ExpertsLora


def peft_key(parameter_name: str) -> str:
    """Return the key under which PEFT saves an adapter parameter."""
    name = parameter_name.replace(f".{ADAPTER_NAME}.", ".").removesuffix(f".{ADAPTER_NAME}")
    name = name.replace(f".{ROWS}", f".{PEFT_ROWS}")
    return PEFT_PREFIX + name.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")
