"""Generation by the vLLM servers that the job has started itself."""

import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from launcher.recipe.schema.techniques.rollouts import RolloutConfig
from launcher.training.generation.generator import Completion, GenerationRequest, SamplingParams
from launcher.training.generation.vllm.adapter import Adapter, unmerged_layers
from launcher.training.generation.vllm.engine import engine_options
from launcher.training.generation.vllm.remote_generation import (
    POLL_SECONDS,
    RemoteGeneration,
    in_background,
    server_timeout_seconds,
)
from launcher.training.generation.vllm.server_addresses import ServerAddresses
from launcher.training.generation.vllm.server_client import ServerClient
from launcher.training.generation.vllm.weights import MergedWeights
from launcher.training.model_runner import ModelRunner

_MAX_SENDERS = 8  # Ranks that send weights at the same time. A serving node holds one block for each.


class PromptRouter:
    """Gives each new prompt the next server. A request that starts with a known prompt follows it, for the cache.

    The ranks take turns, as they do over a step's prompts, so all servers get about as many.
    """

    def __init__(self, servers: int, rank: int, ranks: int) -> None:
        self._servers = servers
        self._ranks = ranks
        self._next = rank
        self._by_length: dict[int, dict[tuple[int, ...], int]] = {}
        self._lock = threading.Lock()

    def server_for(self, ids: tuple[int, ...]) -> int:
        with self._lock:
            for length, known in self._by_length.items():
                if (server := known.get(ids[:length])) is not None:
                    return server
            server = self._next % self._servers
            self._by_length.setdefault(len(ids), {})[ids] = server
            self._next += self._ranks
            return server


def _call_all(calls: Sequence[Callable[[], None]]) -> None:
    """Make the calls at the same time, and raise the first error as soon as it comes."""
    for future in wait([in_background(call) for call in calls], return_when="FIRST_EXCEPTION").done:
        future.result()


class OwnServersGenerator:
    """A `Generator` that sends the servers what training has changed, each time that it gets ready to generate."""

    overlaps_training = True

    def __init__(self, runner: ModelRunner, settings: RolloutConfig, stop_ids: list[int], max_length: int) -> None:
        self._context = context = runner.context
        self._stop_ids = stop_ids
        addresses = ServerAddresses.from_environment()
        timeout = server_timeout_seconds(context.config)
        self._nodes = [[ServerClient(url, addresses.token, timeout) for url in urls] for urls in addresses.urls_by_node]
        self._servers = [server for servers in self._nodes for server in servers]
        # This rank's place among those that share these servers.
        info = context.mesh.rank_info
        self._rank = info.local_rank if addresses.are_local else info.rank
        self._ranks = info.local_world_size if addresses.are_local else info.world_size
        self._router = PromptRouter(len(self._servers), self._rank, self._ranks)
        self._generation = RemoteGeneration(context)

        unmerged = unmerged_layers(runner)
        self._weights = MergedWeights(runner, unmerged)
        self._adapter = Adapter(runner, unmerged, self._weights) if unmerged else None
        self._has_weights = False
        options = engine_options(runner, max_length, settings.rollout_batch_size)
        if self._adapter:
            options |= self._adapter.engine_options()
        # The engines start while the trainer checks itself and loads its checkpoint.
        self._starting = self._on_first_rank(self._start_engines, self._files_of(self._weights.save_config), options)

    def _files_of(self, write: Callable[[Path], None]) -> dict[str, bytes]:
        """Return the files that `write` puts into a folder."""
        with tempfile.TemporaryDirectory(prefix="hyperlaunch-vllm-") as folder:
            write(Path(folder))
            return {path.name: path.read_bytes() for path in Path(folder).iterdir()}

    def _on_first_rank(self, call: Callable[..., None], *arguments: Any) -> Future[None] | None:
        return in_background(partial(call, *arguments)) if self._rank == 0 else None

    def _wait_on_all_ranks(self, future: Future[None] | None) -> None:
        """Wait until every rank's call has ended. Raises its error, or Interrupted after a stop signal."""
        while True:
            if future and wait([future], POLL_SECONDS).done:
                future.result()
                future = None
            self._context.raise_if_stop_requested()
            if not self._context.mesh.any(future is not None):
                return

    def _upload(self, folder: str, files: dict[str, bytes]) -> None:
        """Send files to each serving node once, however many servers it has."""
        for name, content in files.items():
            _call_all([partial(first.upload, f"{folder}/{name}", content) for first, *_ in self._nodes])

    def _post_to_all(self, path: str) -> None:
        _call_all([partial(server.post, path) for server in self._servers])

    def _start_engines(self, config_files: dict[str, bytes], options: dict[str, Any]) -> None:
        self._upload("model", config_files)
        # Compiling may take longer than anything that a running engine does.
        timeout = self._context.config.recipes.trainer.timeout_minutes * 60
        patient = [replace(server, timeout_seconds=timeout) for server in self._servers]
        _call_all([partial(server.post, "/start/model", **options) for server in patient])

    def _send_block(self, number: int, tensors: dict[str, torch.Tensor]) -> None:
        name = f"{number}.safetensors"
        content = save(tensors)
        tensors.clear()
        self._upload("blocks", {name: content})
        self._post_to_all(f"/weights/blocks/{name}")
        _call_all([partial(first.delete, f"blocks/{name}") for first, *_ in self._nodes])

    def _send_blocks(self) -> None:
        """Send the blocks that have changed. All ranks gather each block, so they take turns to send one."""
        senders = min(self._ranks, _MAX_SENDERS)
        sending = None
        for number, tensors in enumerate(self._weights.blocks(trained_only=self._has_weights)):
            if number % senders == self._rank:
                if sending:
                    sending.result()
                on_host = {
                    name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
                    for name, tensor in tensors.items()
                }
                sending = in_background(partial(self._send_block, number, on_host))
            tensors.clear()  # Before the next block is gathered.
            self._context.raise_if_stop_requested()
        self._wait_on_all_ranks(sending)
        self._has_weights = True

    def _finish_update(self, adapter_files: dict[str, bytes]) -> None:
        if adapter_files:
            self._upload("adapter", adapter_files)
            self._post_to_all("/adapter/adapter")
        self._post_to_all("/finish_update")

    def _send_weights(self) -> None:
        self._wait_on_all_ranks(self._starting)
        self._send_blocks()
        adapter_files = {}
        if self._adapter and self._rank == 0:
            adapter_files = self._files_of(self._adapter.save)
        elif self._adapter:
            self._adapter.save(None)
        self._wait_on_all_ranks(self._on_first_rank(self._finish_update, adapter_files))

    @contextmanager
    def generating(self) -> Iterator[None]:
        self._send_weights()
        self._router = PromptRouter(len(self._servers), self._rank, self._ranks)
        with self._generation.generating():
            yield

    def stream(self, requests: Sequence[GenerationRequest], sampling: SamplingParams) -> Iterator[Completion]:
        by_server: dict[int, dict[int, GenerationRequest]] = {}
        for index, request in enumerate(requests):
            by_server.setdefault(self._router.server_for(request.ids), {})[index] = request
        sources = [self._servers[server].generate(own, sampling, self._stop_ids) for server, own in by_server.items()]
        return self._generation.gather(sources, len(requests))

    def close(self) -> None:
        self._generation.close()
