"""Copies of the linear layers' weights, in the form that is fastest while they do not change."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import psutil
import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import nn

from launcher.training.model.vision.encoder import ImageEncoder

logger = logging.getLogger(__name__)
_MIN_PREPACKED_SIZE = 2**16  # oneDNN takes longer to start a product, which a small matrix does not repay.
_MAX_PREPACKED_SHARE = 0.25  # Of the host's free memory.
_TYPICAL_ROWS = 32  # oneDNN chooses a layout for this many, which then serves any number.
_TOLERANCE = 1e-4  # Relative.


@contextmanager
def cast_weights(network: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Replace the trainable float32 matrices by copies in the compute dtype, so that no token has to cast them.

    Autocast's cache is no substitute: another thread that leaves autocast can free it, while a CUDA graph reads it.
    """
    originals = [
        (layer, name, weight)
        for layer in network.modules()
        if dtype != torch.float32 and not isinstance(layer, nn.Embedding)
        for name, weight in layer.named_parameters(recurse=False)
        if weight.ndim > 1 and weight.requires_grad and weight.dtype == torch.float32
    ]
    try:
        for layer, name, weight in originals:
            layer._parameters[name] = nn.Parameter(weight.detach().to(dtype), requires_grad=False)
        yield
    finally:
        for layer, name, weight in originals:
            layer._parameters[name] = weight


def _is_large_float32(layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear:
        return False
    return layer.weight.is_cpu and layer.weight.dtype == torch.float32 and layer.weight.numel() >= _MIN_PREPACKED_SIZE


def _can_merge(layer: Any) -> bool:
    """Tell whether a layer is plain LoRA on a matrix. A variant, such as DoRA, runs around its prepacked base."""
    return isinstance(layer, LoraLinear) and not layer.lora_variant and _is_large_float32(layer.base_layer)


def _merged_weight(layer: Any) -> torch.Tensor:
    weight = layer.weight
    if isinstance(layer, LoraLinear) and not layer.disable_adapters:
        for name in layer.active_adapters:
            weight = weight.addmm(layer.lora_B[name].weight, layer.lora_A[name].weight, alpha=layer.scaling[name])
    return weight


def _prepacked_linear(weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _agrees(layer: Any, forward: Any) -> bool:
    inputs = torch.randn(4, layer.in_features, generator=torch.Generator().manual_seed(0))
    expected = layer.forward(inputs)
    return bool((forward(inputs) - expected).norm() <= _TOLERANCE * expected.norm())


@contextmanager
def prepacked_weights(network: nn.Module, processes: int = 1, encoder: ImageEncoder | None = None) -> Iterator[None]:
    """Run large float32 layers on the CPU with their adapters merged, and with their weights in oneDNN's layout.

    Otherwise each product rearranges its whole matrix, which for a few rows takes longer than the arithmetic. The first
    layer of each shape is checked against its own forward pass. `processes` share this host's memory. The
    `encoder`'s layers stay as they are, since training reads the features that they put into the cache.
    """
    adapted = [layer for layer in network.modules() if _can_merge(layer)]
    within = {module for layer in adapted for module in layer.modules()}
    layers: list[Any] = adapted + [each for each in network.modules() if each not in within and _is_large_float32(each)]
    vision = {*encoder.family.tower.modules(), *encoder.family.projector.modules()} if encoder else set()
    layers = [layer for layer in layers if "forward" not in vars(layer) and layer not in vision]
    budget = _MAX_PREPACKED_SHARE * psutil.virtual_memory().available / processes
    fits = sum(layer.weight.nbytes for layer in layers) <= budget
    agrees: dict[tuple[type, torch.Size], bool] = {}
    try:
        for layer in layers if fits and torch.backends.mkldnn.is_available() else ():
            weight = torch.ops.mkldnn._reorder_linear_weight(_merged_weight(layer), _TYPICAL_ROWS)
            forward = partial(_prepacked_linear, weight, layer.bias)
            kind = type(layer), layer.weight.shape
            if kind not in agrees:
                agrees[kind] = _agrees(layer, forward)
            if agrees[kind]:
                layer.forward = forward
        if not all(agrees.values()):
            logger.warning("Generation goes on without some prepacked weights, as they give other results on this CPU.")
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
