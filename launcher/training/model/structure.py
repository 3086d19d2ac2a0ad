"""The structure of a transformers model: its decoder blocks, and references to its parameters."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from launcher.recipe.schema.model import EMBED_TOKENS, LM_HEAD
from launcher.support.errors import Refusal

OUTSIDE_BLOCKS = ""  # In place of a block's name, for the embeddings, the final norm and the LM head.


@dataclass(frozen=True)
class ParameterRef:
    """A reference to a parameter or a buffer. It stays valid when PEFT wraps the module, which changes its name."""

    module: nn.Module
    attribute: str

    def get(self) -> torch.Tensor:
        return getattr(self.module, self.attribute)

    def set(self, tensor: torch.Tensor) -> None:
        setattr(self.module, self.attribute, tensor)

    def clear(self, dtype: torch.dtype | None = None, shape: Sequence[int] | None = None) -> None:
        """Free a parameter's memory, by moving it to the meta device."""
        tensor = self.get()
        if isinstance(tensor, nn.Parameter):
            empty = torch.empty(tensor.shape if shape is None else shape, device="meta", dtype=dtype or tensor.dtype)
            self.set(nn.Parameter(empty, tensor.requires_grad))


def parameter_refs(model: nn.Module) -> dict[str, ParameterRef]:
    """Return a reference for each entry of the state dict."""
    split = {name: name.rpartition(".") for name in model.state_dict(keep_vars=True)}
    return {name: ParameterRef(model.get_submodule(path), attribute) for name, (path, _, attribute) in split.items()}


def decoder_blocks(model: Any) -> dict[str, nn.Module]:
    """Return the text decoder's layers, by name."""
    lists = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    layers = set(max(lists, key=lambda modules: sum(p.numel() for p in modules.parameters()), default=()))
    return {name: module for name, module in model.named_modules() if module in layers}


def in_backward_order(model: Any, *, sharded: bool) -> list[nn.Parameter]:
    """Return the trainable weights in about the order in which a backward pass finishes their gradients."""
    weights = [weight for weight in model.parameters() if weight.requires_grad][::-1]
    if not sharded:
        return weights
    in_blocks = {weight for block in decoder_blocks(model).values() for weight in block.parameters()}
    return sorted(weights, key=lambda weight: weight not in in_blocks)  # FSDP reduces the LM head with the embeddings.


def text_parameters(model: Any) -> set[nn.Parameter]:
    """Return the parameters that text uses: not a vision or audio tower, nor the layers that attend to one.

    Those layers do count in a model that has the tower too, which only a job with pictures builds.
    """
    used = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    if hasattr(model.config, "vision_config"):
        return used
    blocks = list(decoder_blocks(model).values())
    for index in getattr(model.config.get_text_config(), "cross_attention_layers", None) or ():
        used -= set(blocks[index].parameters())
    return used


def is_plain_linear(layer: nn.Module) -> bool:
    """Tell whether a layer computes just what `nn.Linear` does."""
    return type(layer).forward is nn.Linear.forward or type(layer).__name__ == "FalconLinear"


def vocabulary_layers(model: Any) -> dict[str, tuple[str, Any]]:
    """Map `embed_tokens` and `lm_head` to the name that the layer has in this model, and to the layer."""
    names = {module: name for name, module in model.named_modules()}
    layers = {EMBED_TOKENS: model.get_input_embeddings(), LM_HEAD: model.get_output_embeddings()}
    return {usual: (names[layer], layer) for usual, layer in layers.items()}


def is_tied(model: Any) -> bool:
    """Tell whether the LM head shares its weight with the embeddings."""
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def untie_head(model: Any) -> None:
    """Give a tied LM head its own copy of the embeddings' weight."""
    if is_tied(model):
        head = model.get_output_embeddings()
        head = getattr(head, "base_layer", head)
        head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)


def is_within(name: str, modules: Iterable[str]) -> bool:
    """Tell whether a name is that of one of these modules, or of something in one."""
    return any(f"{name}.".startswith(f"{module}.") for module in modules)


def names_by_block(names: Iterable[str], blocks: Iterable[str]) -> dict[str, list[str]]:
    """Group parameter names by their block, in the blocks' order. `OUTSIDE_BLOCKS` comes last."""
    groups: dict[str, list[str]] = {block: [] for block in (*blocks, OUTSIDE_BLOCKS)}
    for name in names:
        groups[next((block for block in groups if name.startswith(f"{block}.")), OUTSIDE_BLOCKS)].append(name)
    return {block: members for block, members in groups.items() if members}


def assign_tensors(refs: Mapping[str, ParameterRef], tensors: Mapping[str, torch.Tensor], model_name: str) -> None:
    """Set each parameter to its tensor. Tied weights stay tied, whichever of their names was stored."""
    tied = defaultdict(list)
    for name, ref in refs.items():
        tied[ref.get()].append(name)
    for placeholder, names in tied.items():
        tensor = next((tensors[name] for name in names if name in tensors), None)
        if isinstance(placeholder, nn.Parameter):
            if tensor is None:
                raise Refusal(f"The files of {model_name} have no weight {names[0]}. Check that they are complete.")
            tensor = nn.Parameter(tensor, placeholder.requires_grad)
        for name in names:
            refs[name].set(placeholder if tensor is None else tensor)
