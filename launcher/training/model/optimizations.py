"""The optimizations that make our forward and backward passes differ from those of plain transformers and PEFT.

To add one, give it a member of `Optimization`, and use it only where `ModelWrapper.uses` says so. The self-check then
compares it with the plain computation in every job, and can turn it off. One that replaces a module's forward pass is
a module in fused/, and a line in its registry. The two smallest are implemented here.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from launcher.recipe.schema.optimizations import Optimization

_REQUIRE_PACKING = {
    Optimization.FUSED_ROPE,
    Optimization.VARLEN_ATTENTION,
    Optimization.FLASH_ATTENTION_3,
    Optimization.SHARED_PREFIXES,
    Optimization.SCAN_KERNEL,
    Optimization.LAST_MLP_AT_LABELS,
    Optimization.CONTEXT_PARALLEL,
    Optimization.CUDA_GRAPHS,
    Optimization.PREPACKED_WEIGHTS,
}


def usable(optimizations: Iterable[Optimization]) -> frozenset[Optimization]:
    """Return these optimizations, without those that require one which is not among them."""
    given = frozenset(optimizations)
    return given if Optimization.PACKING in given else given - _REQUIRE_PACKING


def compile_block(block: nn.Module) -> None:
    """Compile a block's norms, attention and MLP. The code serves all blocks of its kind, and any number of tokens.

    They are compiled one by one, because a checkpointed block with an uncompiled attention would stay eager.
    """
    for child in block.children():
        # PEFT changes the modules of fused experts in each forward pass, which would recompile them each time.
        if not any("experts" in name for name, _ in child.named_modules(prefix=type(child).__name__.lower())):
            child.compile(dynamic=True)


def compiled_only_if(wanted: bool) -> AbstractContextManager[Any]:
    """Run eagerly unless `wanted`. Dummy batches and generation would not repay their own compilation."""
    return torch.compiler.set_stance("default" if wanted else "force_eager")


class _MlpTokenFilter:
    """Hooks that run an MLP only on the tokens whose output is used, and give zeros for the others."""

    _indices: torch.Tensor | None = None
    _token_count = 0

    @torch.compiler.disable
    def read_indices(self, _: nn.Module, __: Any, options: dict[str, Any]) -> None:
        """Take the indices from the attention's mask argument, so that a block that is recomputed has them too."""
        self._indices = getattr(options.get("attention_mask"), "output_indices", None)

    @torch.compiler.disable
    def select(self, _: nn.Module, arguments: tuple[torch.Tensor]) -> torch.Tensor | None:
        if self._indices is None:
            return None
        self._token_count = arguments[0].shape[1]
        return arguments[0].index_select(1, self._indices)

    @torch.compiler.disable
    def scatter(self, _: nn.Module, __: Any, output: torch.Tensor) -> torch.Tensor | None:
        if self._indices is None:
            return None
        return output.new_zeros(1, self._token_count, output.shape[-1]).index_copy_(1, self._indices, output)


def skip_unused_mlp_tokens(last_block: Any) -> None:
    """Make the last block's MLP skip the tokens whose output is not used, such as those that predict no label."""
    if hasattr(last_block, "self_attn") and hasattr(getattr(last_block, "mlp", None), "down_proj"):  # Dense only.
        hooks = _MlpTokenFilter()
        last_block.self_attn.register_forward_pre_hook(hooks.read_indices, with_kwargs=True)
        last_block.mlp.register_forward_pre_hook(hooks.select)
        last_block.mlp.register_forward_hook(hooks.scatter)
