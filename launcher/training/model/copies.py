"""Copies of some tokens' values, where many copies may be of one token."""

from typing import Any

import torch


class _Copies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
        ctx.places, ctx.shape = places, values.shape
        return values.index_select(1, places)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        total = gradients[0].new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(1, ctx.places, gradients[0].float()).to(gradients[0].dtype), None


def copies_at(values: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Of (1, tokens, ...). Their gradients add up in float32: a sum in bfloat16 stops growing after 256 like terms."""
    copies: torch.Tensor = _Copies.apply(values, places)
    return copies
