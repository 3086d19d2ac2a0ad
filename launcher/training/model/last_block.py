"""The last block's output is read at few places, such as before a label, so its MLP leaves the others out."""

from typing import Any

import torch
from torch import nn


class _Narrowing:
    def __init__(self) -> None:
        self._places: torch.Tensor | None = None
        self._tokens = 0

    @torch.compiler.disable
    def note_places(self, _: nn.Module, __: Any, options: dict[str, Any]) -> None:
        """They come with the attention's mask, so a block that is recomputed has them too."""
        self._places = getattr(options.get("attention_mask"), "read_places", None)

    @torch.compiler.disable
    def narrow(self, _: nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor | None:
        if self._places is None:
            return None
        self._tokens = arguments[0].shape[1]
        return arguments[0].index_select(1, self._places)

    @torch.compiler.disable
    def widen(self, _: nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor | None:
        if self._places is None:
            return None
        return output.new_zeros(1, self._tokens, output.shape[-1]).index_copy_(1, self._places, output)


def skip_unread_places(block: Any) -> None:
    if hasattr(block, "self_attn") and hasattr(getattr(block, "mlp", None), "down_proj"):  # Dense, not experts.
        hooks = _Narrowing()
        block.self_attn.register_forward_pre_hook(hooks.note_places, with_kwargs=True)
        block.mlp.register_forward_pre_hook(hooks.narrow)
        block.mlp.register_forward_hook(hooks.widen)
