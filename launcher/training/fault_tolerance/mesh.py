"""A mesh whose process groups are created again after each fault."""

import logging
import os
import queue
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from launcher.recipe.secrets import RECOVERY_TOKEN
from launcher.support.logs import register_secret
from launcher.training.distributed.mesh import Mesh
from launcher.training.distributed.parallel_dims import RankInfo
from launcher.training.failures import lost_a_peer
from launcher.training.fault_tolerance.connection import CoordinatorClient
from launcher.training.fault_tolerance.process_groups import Broken, ProcessGroups
from launcher.training.fault_tolerance.rendezvous import COORDINATOR_VARIABLE, address_of
from launcher.training.model_runner import is_out_of_memory
from launcher.training.processes.connection import Message
from launcher.training.processes.loopback import LOOPBACK, loopback_store

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.1


class GroupFinished(Exception):
    """The group finished its work without this worker, which came as a replacement."""

    def __init__(self, state: str) -> None:
        self.state = state


class RendezvousFailed(Exception):
    """This worker was told to stop, or timed out, before all the others had joined."""


class RecoverableMesh(Mesh):
    """Gets its groups through the coordinator, and aborts their collectives when a worker is lost."""

    builds_together = False  # A replacement builds its model alone.

    def __init__(self, rank_info: RankInfo, timeout: timedelta, hang_seconds: float) -> None:
        # The coordinator finds a stall first, and can tell who is to blame.
        super().__init__(rank_info, 2 * timeout)
        self._rendezvous_seconds = timeout.total_seconds()
        self._setup_timeout = timedelta(seconds=hang_seconds)
        self._coordinator = os.environ[COORDINATOR_VARIABLE]
        self._replies: queue.SimpleQueue[ProcessGroups | Message] = queue.SimpleQueue()
        self._groups = self._latest_groups = ProcessGroups(0)  # The latter may not have reached the main thread yet.
        self._store: dist.TCPStore | None = None
        self._gather_count = 0
        self._recorded: list[torch.Tensor] | None = None
        self._to_replay: Iterator[torch.Tensor] | None = None
        self.is_training = False  # Then the coordinator expects progress.
        self.needs_fsdp_reset = False  # A fault came within a micro-batch.
        register_secret(os.environ[RECOVERY_TOKEN])
        hello = {"rank": self.rank, "pid": os.getpid(), "token": os.environ[RECOVERY_TOKEN]}
        self._client = CoordinatorClient(self._coordinator, hang_seconds, hello, self._handle_message, self._heartbeat)

    def _join(self) -> None:
        """Do nothing, because `rendezvous` creates the process group."""

    def _heartbeat(self) -> Message:
        return {"progress": self._gather_count if self.is_training else None}

    def _handle_message(self, message: Message) -> None:
        if message["kind"] == "start":
            self._client.clear_sticky()
            self._latest_groups = ProcessGroups(message["port"])
            self._replies.put(self._latest_groups)
        elif message["kind"] in ("broken", "lost"):
            self._latest_groups.abort()
            self._replies.put(message)
        elif message["kind"] == "finished":
            self._replies.put(message)

    @property
    def is_broken(self) -> bool:
        return self._groups.is_broken

    def rendezvous(self, stop_requested: Callable[[], bool]) -> None:
        """Wait for a worker of every rank, and create the default process group."""
        if self.rank == 0 and self.rank_info.num_nodes == 1:
            self._store = loopback_store()
        elif self.rank == 0:
            self._store = dist.TCPStore(LOOPBACK, 0, is_master=True, wait_for_workers=False)
        self._client.send_sticky("ready", port=self._store and self._store.port)
        deadline = time.monotonic() + self._rendezvous_seconds
        while True:
            try:
                reply = self._replies.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if stop_requested() or time.monotonic() > deadline:
                    raise RendezvousFailed from None
                continue
            if isinstance(reply, ProcessGroups):
                break
            if reply["kind"] == "finished":
                raise GroupFinished(reply["state"])
        self._groups = reply
        with reply.creating():
            # A peer may die now too, and gloo would wait for it to connect. So this has a short timeout.
            store = dist.TCPStore(address_of(self._coordinator)[0], reply.port, timeout=self._setup_timeout)
            self._init_process_group(store=store, timeout=self._setup_timeout)
            world: Any = dist.group.WORLD
            world.set_timeout(self._timeout)

    def _new_group(self, groups: list[list[int]], backend: str | None = None) -> Any:
        self.barrier()  # All ranks begin together, as the timeout is short.
        with self._groups.creating():
            own, _ = dist.new_subgroups_by_enumeration(groups, timeout=self._setup_timeout, backend=backend)
        own.set_timeout(self._timeout)
        return own

    def _warm_up(self, group: Any, *, all_to_all: bool = False) -> None:
        with self._groups.exit_if_stuck(self._setup_timeout.total_seconds()), self._groups.creating():
            super()._warm_up(group, all_to_all=all_to_all)

    def _destroy(self, group: Any) -> None:
        with self._groups.exit_if_stuck(self._setup_timeout.total_seconds()):
            super()._destroy(group)

    def abort_groups(self) -> None:
        """Make every collective in this worker's groups fail at once, those of other threads too."""
        self.is_training = False
        self._groups.abort()

    def destroy_groups(self) -> None:
        if not dist.is_initialized():
            # torch numbers its groups, and all ranks must count alike. Destroying a world resets the count.
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        dist.destroy_process_group()
        self.fsdp_mesh = self.checkpoint_mesh = self._replicate_group = self._world_group = self._store = None
        self._cp_group = self._cp_host_group = None

    def confirm_finish(self, state: str) -> None:
        """Wait until all workers are done. Or a fault in the last collective would leave some waiting for the rest."""
        self._client.send("done", state=state)
        reply = self._replies.get()
        if isinstance(reply, ProcessGroups) or reply["kind"] != "finished":
            raise Broken

    def all_gather(self, *values: float) -> torch.Tensor:
        if self._to_replay is not None:
            return next(self._to_replay)
        self._groups.raise_if_broken()
        self._gather_count += 1
        table = super().all_gather(*values)
        if self._recorded is not None:
            self._recorded.append(table.clone())
        return table

    @contextmanager
    def record_or_replay_gathers(self, earlier: list[torch.Tensor] | None) -> Iterator[list[torch.Tensor]]:
        """Yield the results of `all_gather` in this block. A replacement replays them, so it can set up alone."""
        self._recorded = []
        self._to_replay = None if earlier is None else iter(earlier)
        try:
            yield self._recorded if earlier is None else earlier
        finally:
            self._recorded = self._to_replay = None

    @contextmanager
    def _deferring_faults(self) -> Iterator[None]:
        """End the block at a peer's fault, and let the next `all_gather` raise it. So FSDP's state stays valid."""
        try:
            yield
        except (Broken, RuntimeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            if not (self.is_broken or lost_a_peer(error)):
                logger.warning("A collective failed: %s", error)
            self._groups.abort()
            self.needs_fsdp_reset = True

    def fsdp_collective(self, collective: Callable[..., Any], *tensors: torch.Tensor, **options: Any) -> Any:
        """Send a collective, or give zeros after a fault."""
        assert self.fsdp_mesh
        with self._deferring_faults():
            self._groups.raise_if_broken()
            send = partial(collective, *tensors, **options | {"group": self.fsdp_mesh.get_group()})
            return send() if self.device.type == "cuda" else self._groups.call_until_broken(send)
        tensors[0].zero_()
        return None

    def cp_collective(
        self, collective: Callable[..., Any], *tensors: torch.Tensor, on_host: bool = False, **options: Any
    ) -> None:
        """Send a collective, or give zeros after a fault."""
        with self._deferring_faults():
            self._groups.raise_if_broken()
            send = partial(super().cp_collective, collective, *tensors, on_host=on_host, **options)
            if tensors[0].is_cuda:
                send()
            else:
                self._groups.call_until_broken(send)
            return
        tensors[0].zero_()

    def start_sum_over_replicas(self, tensors: list[torch.Tensor]) -> dist.Work | None:
        """Start the all-reduce, or leave the tensors as they are after a fault."""
        with self._deferring_faults():
            self._groups.raise_if_broken()
            return super().start_sum_over_replicas(tensors)
        return None

    def copy_between_replicas(self, tensors: Iterable[torch.Tensor], source: int, target: int) -> None:
        """Copy tensors from rank `source` to rank `target`. Only those two call it."""
        operation, peer = (dist.isend, target) if self.rank == source else (dist.irecv, source)
        for tensor in tensors:
            # A plain `send` would make NCCL create one more communicator, now that the GPU is full.
            for work in dist.batch_isend_irecv([dist.P2POp(operation, tensor, peer, self._replicate_group)]):
                work.wait()
        if self.device.type == "cuda":
            torch.cuda.synchronize()
