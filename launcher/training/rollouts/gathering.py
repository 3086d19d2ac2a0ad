"""Using a sharded model's weights outside a training pass."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.distributed.fsdp import FSDPModule

from launcher.training.batches import MicroBatch
from launcher.training.model.compiling import compiled_only_if
from launcher.training.model.parts import blocks_of
from launcher.training.passes import no_loss
from launcher.training.techniques.protocol import Parts


@contextmanager
def gathered(parts: Parts, *, blocks_too: bool) -> Iterator[None]:
    """All ranks enter together. The embeddings and the head are whole within, and no gradient is recorded."""
    model = parts.model.eval()
    blocks = [block for block in blocks_of(model.network).values() if isinstance(block, FSDPModule) and blocks_too]
    with torch.no_grad(), compiled_only_if(False):
        if isinstance(model, FSDPModule):
            # FSDP takes the first module that it ever runs for the root.
            parts.sharding.begin_pass()
            model(MicroBatch([], parts.layout.device), no_loss)
            model.unshard()
        for block in blocks:
            block.set_reshard_after_forward(False)
            block.unshard()
        try:
            yield
        finally:  # A peer may die in the middle.
            for block in blocks:
                block.set_reshard_after_forward(True)
                block.reshard()
            parts.sharding.reset()
