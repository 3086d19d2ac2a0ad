"""The collectives among the ranks that divide a micro-batch's tokens, and how they all stop if one of them fails.

A rank that runs out of memory cannot send the all-to-alls that its peers would go on to wait for. So before each one,
with its buffers already allocated, the ranks tell each other on the host that they are still running. That waits for
no GPU. A rank that has failed says so in place of its next message, and its peers then raise `PeerFailed`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from launcher.training.distributed.mesh import Mesh


class PeerFailed(torch.OutOfMemoryError):
    """Another rank has given up this micro-batch. This one recovers as if it had run out of memory itself."""


class ContextParallelGroup:
    """This rank's group on the `cp` axis. Its collectives belong inside `running_together`."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self.size = mesh.dims.cp
        self.rank = mesh.dims.coordinate(mesh.rank, "cp")

    def _has_a_peer_failed(self) -> bool:
        failures = torch.zeros(1)
        self._mesh.cp_collective(dist.all_reduce, failures, on_host=True)
        return bool(failures)

    @contextmanager
    def running_together(self) -> Iterator[None]:
        """Run one micro-batch in the block. If it raises an error on one rank, no peer waits for that rank."""
        try:
            yield
        except PeerFailed:
            raise
        except Exception:
            # Without waiting: a peer may need this rank's FSDP collectives before it gets to its next message.
            self._mesh.cp_collective(dist.all_reduce, torch.ones(1), on_host=True, async_op=True)
            raise
        self._has_a_peer_failed()  # Receives the message of a peer that failed after the last collective.

    def _send(self, collective: Any, *tensors: torch.Tensor, **options: Any) -> None:
        if self._has_a_peer_failed():
            raise PeerFailed("Another rank of the context-parallel group has failed.")
        self._mesh.cp_collective(collective, *tensors, **options)

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """Return the sum of all ranks' values. Its gradient goes to this rank's own, as each rank computes the loss."""
        total = values.detach().clone()
        self._send(dist.all_reduce, total)
        return total + (values - values.detach()) if values.requires_grad else total

    def all_to_all(
        self, rows: torch.Tensor, send_counts: list[int] | None = None, receive_counts: list[int] | None = None
    ) -> torch.Tensor:
        """Send consecutive rows to each rank, by default equally many, and return those received. Differentiable."""
        return _AllToAll.apply(rows, self, send_counts, receive_counts)

    def _exchange(
        self, rows: torch.Tensor, send_counts: list[int] | None, receive_counts: list[int] | None
    ) -> torch.Tensor:
        sent = rows.contiguous()
        received = sent.new_empty(len(sent) if receive_counts is None else sum(receive_counts), *sent.shape[1:])
        self._send(
            dist.all_to_all_single, received, sent, output_split_sizes=receive_counts, input_split_sizes=send_counts
        )
        return received


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        group: ContextParallelGroup,
        send_counts: list[int] | None,
        receive_counts: list[int] | None,
    ) -> torch.Tensor:
        ctx.group = group
        ctx.reverse_counts = receive_counts, send_counts
        return group._exchange(rows, send_counts, receive_counts)

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:
        return ctx.group._exchange(output_grads[0], *ctx.reverse_counts), None, None, None
