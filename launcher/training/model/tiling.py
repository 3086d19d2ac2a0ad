"""`training.tiled_mlp`: MLPs, experts and norms run on one tile of tokens at a time, and save only their inputs.

The backward pass recomputes each tile. It sums the weights' gradients in float32 and hands them to autograd once, so
FSDP and the gradient hooks see the same whatever the number of tiles.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.utils.checkpoint import get_device_states, set_device_states

from launcher.planning.job_constants import MLP_TILE_TOKENS
from launcher.training.model.fused import experts, mlp, squared_relu

# Their output has the shape of their first input, and each token's depends on that token alone. A mixture of experts is
# tiled below its router, whose logits the load-balancing loss needs in one piece.
_MLPS = {*mlp.FORWARDS, *squared_relu.FORWARDS, "FalconMLP", *experts.FORWARDS} - {"Llama4TextMoe"}
_GATED_MLP_CHILDREN = {"gate_proj", "up_proj", "down_proj", "act_fn"}  # Most other architectures copy Llama's MLP.
_TRUSTED_PACKAGES = ("transformers.models.", "torch.nn.")  # Remote code may give other classes the same names.


def _class_name(module: Any) -> str:
    """Return the name of a module's class, or of the one within an adapter. It is empty for remote code."""
    if hasattr(module, "get_base_layer"):
        module = module.get_base_layer()
    module_type = type_before_parametrizations(module)
    return module_type.__name__ if module_type.__module__.startswith(_TRUSTED_PACKAGES) else ""


def _is_mlp(module: nn.Module) -> bool:
    name = _class_name(module)
    return name in _MLPS or (name.endswith("MLP") and set(dict(module.named_children())) == _GATED_MLP_CHILDREN)


def _is_norm(module: nn.Module) -> bool:
    return _class_name(module).endswith("RMSNorm") or _class_name(module) == "LayerNorm"


def _modules_to_tile(parent: nn.Module) -> Iterator[nn.Module]:
    for module in parent.children():
        if _is_mlp(module) or _is_norm(module):
            yield module
        else:
            yield from _modules_to_tile(module)


def _token_dim(values: torch.Tensor) -> int:
    """Tensors are (tokens, width), or else (batch, tokens, ...)."""
    return 0 if values.ndim == 2 else 1


def _tiles(tensors: Sequence[torch.Tensor], size: int) -> Iterator[tuple[torch.Tensor, ...]]:
    """Yield views of the same tokens of each tensor."""
    return zip(*(each.detach().split(size, _token_dim(each)) for each in tensors), strict=True)


class _Replay:
    """What the backward pass needs to repeat a module's forward pass: the random state, autocast and the weights.

    By then the module may hold other weights than those that it ran with: see `ComputeCopies`.
    """

    def __init__(self, module: nn.Module, inputs: torch.Tensor) -> None:
        self._device_type = inputs.device.type
        self._autocast = torch.is_autocast_enabled(self._device_type)
        self._autocast_dtype = torch.get_autocast_dtype(self._device_type)
        self._cpu_rng = torch.get_rng_state()
        self._devices, self._device_rngs = get_device_states(inputs)
        self._trainable = [
            (owner, name)
            for owner in module.modules()
            for name, weight in owner._parameters.items()
            if weight is not None and weight.requires_grad
        ]

    def weights(self) -> list[Any]:
        """Return the trainable weights that the module holds now."""
        return [owner._parameters[name] for owner, name in self._trainable]

    def _set_weights(self, weights: Sequence[Any]) -> None:
        for (owner, name), weight in zip(self._trainable, weights, strict=True):
            owner._parameters[name] = weight

    @contextmanager
    def restored(self, weights: Sequence[nn.Parameter]) -> Iterator[None]:
        """Give the module these weights, and repeat the random numbers of its forward pass, within the block."""
        originals = self.weights()
        try:
            self._set_weights(weights)
            with torch.random.fork_rng(self._devices):
                torch.set_rng_state(self._cpu_rng)
                set_device_states(self._devices, self._device_rngs, device_type=self._device_type)
                yield
        finally:
            self._set_weights(originals)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self._device_type, self._autocast_dtype, enabled=self._autocast, cache_enabled=False)


class _TiledGradients(torch.autograd.Function):
    """The backward pass of a tiled module. Its forward pass returns an empty output, which the caller fills.

    Activation checkpointing stops at the last saved tensor, so this way it never recomputes a block's last MLP.
    """

    @staticmethod
    def forward(
        ctx: Any, forward: Callable[..., torch.Tensor], replay: _Replay, size: int, count: int, *tensors: torch.Tensor
    ) -> torch.Tensor:
        """`tensors` are the module's `count` inputs, and then its trainable weights."""
        ctx.module_forward = forward
        ctx.replay = replay
        ctx.tile_size = size
        ctx.input_count = count
        ctx.save_for_backward(*tensors)
        return tensors[0].new_empty(tensors[0].shape)

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> Any:
        saved = ctx.saved_tensors
        inputs = saved[: ctx.input_count]
        weights = [nn.Parameter(each.detach()) for each in saved[ctx.input_count :]]
        wanted = [index for index in range(len(inputs)) if ctx.needs_input_grad[4 + index]]
        input_grads = {index: torch.empty_like(inputs[index]) for index in wanted}
        sums = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]

        def add_tile(output_grad: torch.Tensor, *views: torch.Tensor) -> None:
            tile = [
                view.contiguous().requires_grad_(index in wanted) for index, view in enumerate(views[: len(inputs)])
            ]
            with torch.enable_grad(), ctx.replay.autocast():
                output = ctx.module_forward(*tile).to(output_grad.dtype)
            leaves = [*(tile[index] for index in wanted), *weights]
            grads = torch.autograd.grad(output, leaves, output_grad, materialize_grads=True)
            for view, grad in zip(views[len(inputs) :], grads[: len(wanted)], strict=True):
                view.copy_(grad)
            for total, grad in zip(sums, grads[len(wanted) :], strict=True):
                total.add_(grad)

        with ctx.replay.restored(weights):
            for views in _tiles([output_grads[0], *inputs, *input_grads.values()], ctx.tile_size):
                add_tile(*views)
        return None, None, None, None, *(input_grads.get(index) for index in range(len(inputs))), *sums


class _TiledForward:
    """Stands in for a module's `forward`, and calls it on each tile."""

    def __init__(self, module: nn.Module, tiling: "Tiling") -> None:
        self._module = module
        self._tiling = tiling
        self.__wrapped__ = module.forward
        self._has_own_forward = "forward" in vars(module)
        # transformers gives Llama 4's experts one copy of all tokens for each expert, and no other input.
        self._min_inputs = 2 if _class_name(module) == "Llama4TextExperts" else 1

    def remove(self) -> None:
        if self._has_own_forward:
            self._module.forward = self.__wrapped__
        else:
            del self._module.forward

    @torch.compiler.disable  # The loop would be compiled again for each number of tiles.
    def __call__(self, *inputs: torch.Tensor, **options: Any) -> torch.Tensor:
        forward = self.__wrapped__
        if options or len(inputs) < self._min_inputs or not all(map(torch.is_tensor, inputs)):
            return forward(*inputs, **options)
        size = self._tiling.tile_tokens
        tokens = inputs[0].shape[_token_dim(inputs[0])]
        # With gradients, one tile is recomputed too. Or a short micro-batch would need more memory than a long one.
        if tokens <= (0 if torch.is_grad_enabled() else size):
            return forward(*inputs)
        replay = _Replay(self._module, inputs[0])
        output: torch.Tensor = _TiledGradients.apply(forward, replay, size, len(inputs), *inputs, *replay.weights())
        with torch.no_grad():
            for output_tile, *tile in _tiles([output, *inputs], size):
                output_tile.copy_(forward(*(each.contiguous() for each in tile)))
        return output


class Tiling:
    """Turns the tiling of one model's text decoder on and off."""

    def __init__(self, network: Any) -> None:
        self._decoder = network.get_decoder()
        self._installed: list[_TiledForward] = []
        self.tile_tokens = MLP_TILE_TOKENS

    @property
    def has_mlps(self) -> bool:
        """Whether the model has MLPs or experts of a class that can be tiled."""
        return any(map(_is_mlp, _modules_to_tile(self._decoder)))

    def install(self) -> None:
        """Tile the forward passes that the modules have now, fused or not."""
        for module in _modules_to_tile(self._decoder):
            module.forward = tiled = _TiledForward(module, self)
            self._installed.append(tiled)

    def remove(self) -> None:
        while self._installed:
            self._installed.pop().remove()
