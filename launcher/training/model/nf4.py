"""4-bit weights for QLoRA: bitsandbytes' NF4 with double quantisation, in modules that FSDP can shard."""

import math
import warnings
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from launcher.training.model.parts import Slot

_BLOCK, _SCALE_BLOCK = 64, 256


def _stored(values: torch.Tensor, dtype: torch.dtype) -> nn.Parameter:
    """Bytes as a parameter. Older FSDP shards floats only, so there they pose as a type that it will not cast."""
    if torch.__version__ < "2.13":
        values = nn.functional.pad(values.flatten(), (0, -values.numel() % dtype.itemsize)).view(dtype)
    return nn.Parameter(values, requires_grad=False)


def _as_bytes(stored: torch.Tensor, count: int) -> torch.Tensor:
    return stored.view(torch.uint8).view(-1)[:count]


class _Scales(nn.Module):
    """What turns packed 4-bit values back into a weight. The large part is a parameter, so it is sharded too."""

    absmax: torch.Tensor
    code: torch.Tensor
    offset: torch.Tensor
    outer_absmax: torch.Tensor
    outer_code: torch.Tensor

    def __init__(self, state: Any) -> None:
        super().__init__()
        self.shape, self.dtype = state.shape, state.dtype
        self.absmax = _stored(state.absmax, state.dtype)
        small = {"code": state.code, "offset": state.offset}
        for name, tensor in (small | {"outer_absmax": state.state2.absmax, "outer_code": state.state2.code}).items():
            self.register_buffer(name, tensor, persistent=False)

    def state(self) -> Any:
        from bitsandbytes.functional import QuantState

        outer = QuantState(self.outer_absmax, code=self.outer_code, blocksize=_SCALE_BLOCK, dtype=torch.float32)
        absmax = _as_bytes(self.absmax, math.ceil(self.shape.numel() / _BLOCK))
        return QuantState(absmax, self.shape, self.code, _BLOCK, "nf4", self.dtype, self.offset, outer)

    def values(self, packed: torch.Tensor) -> torch.Tensor:
        return _as_bytes(packed, math.ceil(self.shape.numel() / 2))[:, None]

    def forward(self, packed: torch.Tensor) -> torch.Tensor:
        from bitsandbytes.functional import dequantize_4bit

        weight: torch.Tensor = dequantize_4bit(self.values(packed), self.state())
        return weight.view(self.shape)


def _quantize(weight: torch.Tensor) -> tuple[nn.Parameter, _Scales]:
    from bitsandbytes.functional import quantize_4bit

    packed, state = quantize_4bit(weight.detach(), blocksize=_BLOCK, compress_statistics=True, quant_type="nf4")
    return _stored(packed, state.dtype), _Scales(state)


class Nf4Linear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.packed, self.scales = _quantize(layer.weight)
        self.bias = layer.bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        from bitsandbytes import matmul_4bit

        outputs: torch.Tensor = matmul_4bit(
            inputs.to(self.scales.dtype), self.scales.values(self.packed), self.scales.state(), bias=self.bias
        )
        return outputs


def quantize_layer(block: nn.Module, layer: nn.Linear) -> None:
    """Replace `layer` wherever it is in the block, which may be inside an adapter."""
    for parent in list(block.modules()):
        for name, child in parent.named_children():
            if child is layer:
                setattr(parent, name, Nf4Linear(layer))
    Slot(layer, "weight").clear()  # Others may still refer to the old layer.


def quantize_experts(block: nn.Module, slot: Slot) -> None:
    """Fused experts are a bare weight, which bitsandbytes passes over. This one is expanded at each use."""
    packed, scales = _quantize(slot.get())
    slot.set(packed)
    parametrize.register_parametrization(slot.module, slot.attribute, scales, unsafe=True)

    def drop_adapter_step(*_: object) -> None:
        # PEFT adds its adapter as a second parametrisation for each pass, and leaves it there when ours is present.
        steps: Any = slot.module.parametrizations[slot.attribute]  # type: ignore[index]
        del steps[1:]

    warnings.filterwarnings("ignore", "Could not find any LoRA parametrization", UserWarning)
    for wrapper in block.modules():
        if getattr(wrapper, "parameter_name", None) == slot.attribute and slot.module in wrapper.modules():
            wrapper.register_forward_hook(drop_adapter_step, always_call=True)
