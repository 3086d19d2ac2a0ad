"""torch.compile, block by block. Blocks of one kind share their code, and the code serves any number of tokens."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn


def compile_parts(block: nn.Module) -> None:
    """Its norms, attention and MLP. As a whole, a checkpointed block with an uncompiled attention would stay eager."""
    for part in block.children():
        # PEFT changes the modules of fused experts at each pass, which would compile them each time.
        if not any("experts" in name for name, _ in part.named_modules(prefix=type(part).__name__.lower())):
            part.compile(dynamic=True)


def compiled_only_if(wanted: bool) -> AbstractContextManager[Any]:
    """Fillers, validation and generation would each need code of their own, which they would not repay."""
    return torch.compiler.set_stance("default" if wanted else "force_eager")
