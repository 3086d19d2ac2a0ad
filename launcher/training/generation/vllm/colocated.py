"""Generation by vLLM on the training GPUs. Neighbouring ranks of a node share one tensor-parallel engine."""

import logging
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import torch.distributed as dist

from launcher.recipe.schema.techniques.rollouts import RolloutConfig
from launcher.support.errors import Refusal
from launcher.training.distributed.serialization import all_gather_values
from launcher.training.failures import Interrupted
from launcher.training.generation.generator import Completion, GenerationRequest, SamplingParams
from launcher.training.generation.vllm.adapter import Adapter, unmerged_layers
from launcher.training.generation.vllm.engine import Engine, engine_options
from launcher.training.generation.vllm.weights import MergedWeights
from launcher.training.model_runner import ModelRunner

logger = logging.getLogger(__name__)
_STEPS_BETWEEN_STOP_CHECKS = 32


class _StopRequested(Exception):
    """A rank of this engine has had a stop signal."""


class ColocatedGenerator:
    """A `Generator` that gives vLLM the current weights each time that it gets ready to generate."""

    overlaps_training = False

    def __init__(self, runner: ModelRunner, settings: RolloutConfig, stop_ids: list[int], max_length: int) -> None:
        self._context = runner.context
        self._mesh = mesh = runner.context.mesh
        self._stop_ids = stop_ids
        plan = runner.plan
        if mesh.rank_info.local_world_size % plan.vllm_tensor_parallel:
            raise Refusal(
                f"recipes.technique.vllm_tensor_parallel: {plan.vllm_tensor_parallel} does not divide the "
                f"{mesh.rank_info.local_world_size} processes of a node."
            )
        options = engine_options(runner, max_length, settings.rollout_batch_size)
        options["gpu_memory_utilization"] = plan.vllm_memory_share
        options["enable_sleep_mode"] = plan.vllm_sleep and mesh.device.type == "cuda"
        unmerged = unmerged_layers(runner)
        self._weights = MergedWeights(runner, unmerged)
        self._adapter = Adapter(runner, unmerged, self._weights) if unmerged else None
        if self._adapter:
            options |= self._adapter.engine_options()
        self._sleeps = plan.vllm_sleep
        # QLoRA's weights are dequantized again instead, as their 16-bit copy may be too large for the host as well.
        is_lora = self._context.config.recipes.tuning.method == "lora"
        self._sleeps_in_host_memory = is_lora and not self._weights.trained_blocks
        self._has_weights = False

        self._writes_files = mesh.rank_info.local_rank == 0
        self._folder = self._create_node_folder()
        try:
            if self._writes_files:
                self._weights.save_config(self._folder)
            mesh.barrier()
            self._engine = Engine(mesh, self._folder, options)
        except BaseException:
            self._remove_folder()
            raise
        self._release_memory()

    def _create_node_folder(self) -> Path:
        """Return a temporary folder that this node's ranks share, for the files that vLLM reads."""
        own = {self._mesh.rank: tempfile.mkdtemp(prefix="hyperlaunch-vllm-")} if self._writes_files else {}
        return Path(self._mesh.all_gather_dict(own)[self._mesh.rank_info.first_rank_of_node])

    def _remove_folder(self) -> None:
        if self._writes_files:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _release_memory(self) -> None:
        if self._sleeps:
            self._has_weights &= self._sleeps_in_host_memory
            self._engine.sleep(keep_weights=self._has_weights)

    def _send_weights(self) -> None:
        if self._sleeps:
            self._engine.wake_up("weights")
        blocks = self._weights.blocks(trained_only=self._has_weights)
        self._engine.load_weights(blocks, complete=not self._has_weights)
        self._has_weights = True
        if self._adapter:
            self._adapter.save(self._folder / "adapter" if self._writes_files else None)
            self._mesh.barrier()
            self._engine.load_adapter(self._folder / "adapter")
        if self._sleeps:
            self._engine.wake_up("kv_cache")  # Only now, so that a gathered block has room.
        self._engine.reset_prefix_cache()

    @contextmanager
    def generating(self) -> Iterator[None]:
        self._send_weights()
        stopped = False
        try:
            yield
        except _StopRequested:
            stopped = True
        self._release_memory()
        if self._mesh.any(stopped):
            raise Interrupted

    def stream(self, requests: Sequence[GenerationRequest], sampling: SamplingParams) -> Iterator[Completion]:
        """Run the requests of all of the engine's ranks together, and yield the completions of this rank's."""
        group = self._engine.cpu_group
        by_rank = all_gather_values([(each.ids, each.max_tokens, each.seed) for each in requests], group)
        first = sum(map(len, by_rank[: dist.get_rank(group)]))
        shared = [GenerationRequest(*fields) for of_rank in by_rank for fields in of_rank]
        self._engine.add_requests(shared, sampling, self._stop_ids)
        for step in count():
            if not self._engine.has_unfinished_requests():
                return
            if step % _STEPS_BETWEEN_STOP_CHECKS == 0 and any(all_gather_values(self._context.stop_requested(), group)):
                self._engine.abort_requests(len(shared))
                raise _StopRequested
            for completion in self._engine.step():
                if 0 <= (index := completion.request_index - first) < len(requests):
                    yield completion._replace(request_index=index)

    def close(self) -> None:
        self._engine.close()
        self._remove_folder()
