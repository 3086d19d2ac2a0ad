"""Generation by the model runner's own model, with its current weights and sharding, sized to the free memory."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Literal

import psutil
import torch
from torch.distributed.fsdp import FSDPModule

from launcher.planning.estimation.generation import fit_generation, kv_cache_bytes
from launcher.planning.model.lookup import shape_for
from launcher.planning.model.shape import CannotEstimate
from launcher.recipe.schema.optimizations import Optimization
from launcher.training.batching.micro_batch import MicroBatch
from launcher.training.failures import Interrupted
from launcher.training.generation.check import checked
from launcher.training.generation.decoding import Decoder
from launcher.training.generation.generator import Completion, GenerationRequest, SamplingParams
from launcher.training.generation.weights import cast_weights, prepacked_weights
from launcher.training.model.fp8 import without_fp8
from launcher.training.model.optimizations import compiled_only_if
from launcher.training.model.structure import decoder_blocks
from launcher.training.model_runner import ModelRunner, is_out_of_memory, release_cached_memory, zero_loss

logger = logging.getLogger(__name__)
_PASSES_BEFORE_PREPACKING = 8  # Prepacking takes as long as several forward passes, which short answers do not repay.
Gather = Literal["auto", "whole", "blocks"]


def _free_bytes(runner: ModelRunner) -> float:
    """Return the free memory of the rank that has the least."""
    mesh = runner.context.mesh
    if mesh.device.type == "cuda":
        free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    else:
        free = psutil.virtual_memory().available // mesh.world_size
    return float(mesh.all_gather(free).min())


def _weights_copy_bytes(runner: ModelRunner) -> int:
    """Return the size of the weights that generation holds a second time: gathered, or cast to the compute dtype."""
    itemsize = runner.model.dtype.itemsize
    weights = [weight for weight in runner.model.parameters() if not weight.is_meta]
    if not runner.sharding.active:
        weights = [weight for weight in weights if weight.requires_grad and weight.element_size() > itemsize]
    return sum(weight.numel() * min(itemsize, weight.element_size()) for weight in weights)


def plan_generation(
    runner: ModelRunner, longest: int, batch_size: int | Literal["auto"] = "auto", gather: Gather = "auto"
) -> tuple[bool, int]:
    """Return whether to gather the model block by block, and the batch size. All ranks call it together."""
    kv_cache = None
    if batch_size == "auto":
        with suppress(CannotEstimate):
            kv_cache = kv_cache_bytes(shape_for(runner.context.config), longest, runner.model.dtype.itemsize)
    by_blocks, fitting = fit_generation(
        free=_free_bytes(runner),
        weights_copy=_weights_copy_bytes(runner),
        kv_cache=kv_cache,
        sharded=runner.sharding.active,
        gather=gather,
    )
    return by_blocks, fitting if batch_size == "auto" else batch_size


@contextmanager
def unsharded(runner: ModelRunner, *, with_blocks: bool) -> Iterator[None]:
    """Gather the embeddings and the LM head, and optionally all blocks, for inference. All ranks enter together."""
    model = runner.model.eval()
    blocks = [each for each in decoder_blocks(model.network).values() if with_blocks and isinstance(each, FSDPModule)]
    with torch.no_grad(), compiled_only_if(False), without_fp8(model):
        if isinstance(model, FSDPModule):
            # FSDP takes the first module that it ever runs for the root.
            runner.sharding.begin_micro_batch()
            model(MicroBatch([], runner.context.mesh.device), zero_loss)
            model.unshard()
        for block in blocks:
            block.set_reshard_after_forward(False)
            block.unshard()
        if with_blocks:
            runner.sharding.enter_root_forward()
        try:
            yield
        finally:  # A peer may die in the middle.
            for block in blocks:
                block.set_reshard_after_forward(True)
                block.reshard()
            runner.sharding.reset()


def _can_use_own_cache(runner: ModelRunner) -> bool:
    """Tell whether the optimizations that our own cache is built on are all on."""
    model = runner.model
    # Dropout keeps training from sharing prefixes, but not generation.
    shares = (
        runner.context.config.recipes.training.share_prefixes and Optimization.SHARED_PREFIXES not in model.disabled
    )
    return shares and model.uses(Optimization.VARLEN_ATTENTION)


class _StopRequested(Exception):
    """This rank has had a stop signal."""


class ModelGenerator:
    """A `Generator` for sequences of up to `max_length` tokens. All ranks build it together."""

    overlaps_training = False

    def __init__(
        self,
        runner: ModelRunner,
        stop_ids: Collection[int],
        max_length: int,
        batch_size: int | Literal["auto"] = "auto",
        gather: Gather = "auto",
        on_token: Callable[[int, int], None] | None = None,
    ) -> None:
        self._runner = runner
        self._model = model = runner.model
        self._mesh = runner.context.mesh
        self._by_blocks, batch_size = plan_generation(runner, max_length, batch_size, gather)
        own_cache = _can_use_own_cache(runner)
        can_capture = own_cache and self._mesh.device.type == "cuda" and not self._by_blocks
        self._decoder = Decoder(
            model.network,
            self._mesh.device,
            stop_ids,
            batch_size,
            self._before_forward,
            own_cache=own_cache,
            recurrent_layers=model.recurrent_layers,
            cuda_graphs=can_capture and model.uses(Optimization.CUDA_GRAPHS),
            chunked_prefill=model.packs and not model.is_recurrent,
            on_token=on_token,
            image_encoder=model.image_encoder,
        )
        self._is_checked = False
        self._weights = ExitStack()  # Restores the weights that training uses.
        self._forward_passes = 0
        in_float32_on_cpu = self._mesh.device.type == "cpu" and model.dtype == torch.float32
        self._prepacks = in_float32_on_cpu and not self._by_blocks and model.uses(Optimization.PREPACKED_WEIGHTS)
        how = ", gathering the model block by block for every token, which is slow" if self._by_blocks else ""
        logger.info("Generating up to %d sequences at a time%s", batch_size, how)

    def _before_forward(self) -> None:
        if self._runner.context.stop_requested():
            raise _StopRequested
        if self._by_blocks:
            self._mesh.any(True)  # Ranks that have finished then run an idle forward pass, to send their shards.
        if self._prepacks and self._forward_passes == _PASSES_BEFORE_PREPACKING:
            model = self._model
            self._weights.enter_context(prepacked_weights(model.network, self._mesh.world_size, model.image_encoder))
        self._forward_passes += 1

    @contextmanager
    def _weights_for_generation(self) -> Iterator[None]:
        model = self._model
        mixed_precision = model.dtype != torch.float32
        self._forward_passes = 0
        with unsharded(self._runner, with_blocks=not self._by_blocks), self._weights:
            if not self._by_blocks:
                self._weights.enter_context(cast_weights(model.network, model.dtype))
            with torch.autocast(self._mesh.device.type, model.dtype, enabled=mixed_precision, cache_enabled=False):
                yield

    @contextmanager
    def generating(self) -> Iterator[None]:
        done = False
        with self._weights_for_generation():
            with suppress(_StopRequested):
                yield
                done = True
            while self._by_blocks and self._mesh.any(False):
                self._decoder.idle_forward()
        if self._decoder.cuda_graphs:
            torch.cuda.empty_cache()  # Training cannot reuse the memory that the graphs had.
        if self._mesh.any(not done):
            raise Interrupted

    def generate(self, requests: Sequence[GenerationRequest], sampling: SamplingParams) -> list[list[int]]:
        return [completion.ids for completion in sorted(self.stream(requests, sampling))]

    def stream(self, requests: Sequence[GenerationRequest], sampling: SamplingParams) -> Iterator[Completion]:
        """Yield each completion as it ends. If memory runs out, the unfinished ones start again in smaller batches.

        When blocks are gathered one at a time there is no second try, because the ranks would be out of step.
        """
        if requests and not self._is_checked:
            self._decoder = checked(self._decoder)
            self._is_checked = True
        unfinished = dict(enumerate(requests))
        while indices := list(unfinished):
            try:
                for completion in self._decoder.stream([requests[index] for index in indices], sampling):
                    index = indices[completion.request_index]
                    del unfinished[index]
                    yield completion._replace(request_index=index)
                return
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                batch_size = min(self._decoder.batch_size, len(indices))
                if self._by_blocks or batch_size == 1:
                    error.add_note(
                        f"Generation ran out of memory with {batch_size} sequence(s). Lower recipes.technique."
                        "rollout_batch_size or .max_new_tokens, or set recipes.technique.gather=blocks."
                    )
                    raise
            release_cached_memory()  # Only now, as the error's traceback held the cache.
            self._decoder.batch_size = batch_size // 2
            logger.warning("Out of memory in generation; going on with rollout_batch_size=%d.", batch_size // 2)

    def close(self) -> None:
        pass
