"""`training.activation_offload`: each checkpointed layer's input waits in pinned host memory for the backward pass.

An input is copied to the host while its layer runs, and back while the layer above it runs backward. All copies go
through one side stream, in order, so host memory can be reused without a wait. Device tensors are allocated and freed
on the compute stream, and two rules keep them safe:

- A copy starts after all that the compute stream has queued. That may write the source, or still use the destination.
- A tensor is read or freed only after the compute stream has waited for its copy.

`record_stream` would do too, but would free each tensor late, by however far the host is ahead of the GPU.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from launcher.planning.job_constants import OFFLOAD_BLOCK_BYTES
from launcher.training.model.structure import decoder_blocks

logger = logging.getLogger(__name__)


class _HostMemory:
    """Blocks of one size, filled end to end. torch would round each tensor's pinned memory up to a power of two."""

    def __init__(self, *, pin: bool) -> None:
        self._pin = pin
        self.blocks: list[torch.Tensor] = []
        self.used_bytes = 0

    def _new_block(self) -> torch.Tensor:
        if self._pin:
            try:
                return torch.empty(OFFLOAD_BLOCK_BYTES, dtype=torch.uint8, pin_memory=True)
            except RuntimeError as error:
                self._pin = False
                logger.warning("No more host memory can be pinned, so activation offload is slower: %s", error)
        return torch.empty(OFFLOAD_BLOCK_BYTES, dtype=torch.uint8)

    def take(self, byte_count: int) -> list[torch.Tensor]:
        """Return the next free bytes, as one piece from each block that they touch."""
        pieces = []
        end = self.used_bytes + byte_count
        while self.used_bytes < end:
            index, start = divmod(self.used_bytes, OFFLOAD_BLOCK_BYTES)
            if index == len(self.blocks):
                self.blocks.append(self._new_block())
            pieces.append(self.blocks[index][start : start + end - self.used_bytes])
            self.used_bytes += len(pieces[-1])
        return pieces


@dataclass
class _LayerInput:
    shape: torch.Size
    dtype: torch.dtype
    on_host: list[torch.Tensor]
    on_device: torch.Tensor | None


class ActivationOffload:
    """Offloads one model's checkpointed inputs. Its host memory grows to the largest micro-batch's, and is reused."""

    def __init__(self, network: Any, device: torch.device) -> None:
        self._blocks: list[Any] = list(decoder_blocks(network).values())
        self._device = device
        self._streams = torch.get_device_module(device)  # A CPU's streams do nothing, and its copies are immediate.
        self._host = _HostMemory(pin=device.type == "cuda")
        self._inputs: list[_LayerInput] = []

    @cached_property
    def _side_stream(self) -> Any:
        return self._streams.Stream()

    @property
    def host_bytes(self) -> int:
        return len(self._host.blocks) * OFFLOAD_BLOCK_BYTES

    def release(self) -> None:
        """Free the host memory. torch keeps a pinned block until the copies that use it are done."""
        self._host.blocks.clear()

    def _wait_for_copies(self) -> None:
        """Make the compute stream wait. The host does not."""
        self._streams.current_stream().wait_stream(self._side_stream)

    def _start_copy(self, saved: _LayerInput, *, to_host: bool) -> None:
        assert saved.on_device is not None
        pieces = saved.on_device.view(-1).view(torch.uint8).split([len(each) for each in saved.on_host])
        self._side_stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(self._side_stream):
            for on_host, on_device in zip(saved.on_host, pieces, strict=True):
                destination, source = (on_host, on_device) if to_host else (on_device, on_host)
                destination.copy_(source, non_blocking=True)

    def _offload(self, hidden_states: torch.Tensor) -> int:
        """Free the input of the layer before, and start to copy this one. So the last layer's stays on the device."""
        if self._inputs:
            self._wait_for_copies()
            self._inputs[-1].on_device = None
        values = hidden_states.detach().contiguous()
        self._inputs.append(_LayerInput(values.shape, values.dtype, self._host.take(values.nbytes), values))
        self._start_copy(self._inputs[-1], to_host=True)
        return len(self._inputs) - 1

    def _prefetch(self, saved: _LayerInput) -> None:
        if saved.on_device is None:
            saved.on_device = torch.empty(saved.shape, dtype=saved.dtype, device=self._device)
            self._start_copy(saved, to_host=False)

    def _fetch(self, index: int) -> torch.Tensor:
        """Return a layer's input, and start to copy that of the layer below it."""
        saved = self._inputs[index]
        self._prefetch(saved)
        self._wait_for_copies()
        if index > 0:
            self._prefetch(self._inputs[index - 1])
        values = saved.on_device
        saved.on_device = None
        assert values is not None
        return values

    def _checkpoint(self, checkpoint: Callable[..., Any], layer: Any, *inputs: Any, **options: Any) -> Any:
        """Checkpoint a layer. These hooks see only its inputs, because `checkpoint` has its own for all the rest."""
        # The hooks live as long as the graph, so they must not refer to the tensor itself.
        address = inputs[0].data_ptr() if inputs else None

        def pack(tensor: torch.Tensor) -> torch.Tensor | int:
            return self._offload(tensor) if tensor.numel() and tensor.data_ptr() == address else tensor.detach()

        def unpack(packed: torch.Tensor | int) -> torch.Tensor:
            return self._fetch(packed) if isinstance(packed, int) else packed

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            return checkpoint(layer, *inputs, **options)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Offload within the block, which must hold both the forward and the backward pass of a micro-batch."""
        blocks = [block for block in self._blocks if getattr(block, "gradient_checkpointing", False)]
        originals = [block._gradient_checkpointing_func for block in blocks]
        try:
            for block, checkpoint in zip(blocks, originals, strict=True):
                block._gradient_checkpointing_func = partial(self._checkpoint, checkpoint)
            yield
        finally:
            for block, checkpoint in zip(blocks, originals, strict=True):
                block._gradient_checkpointing_func = checkpoint
            self._wait_for_copies()  # After an error, one may be under way.
            self._inputs.clear()
            self._host.used_bytes = 0
