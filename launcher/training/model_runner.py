"""Runs the model on a set of examples, in micro-batches and on all ranks. If memory runs out, it retries with less."""

import gc
import logging
import resource
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from launcher.data.examples import Dataset, Example
from launcher.data.prefixes import tree_size
from launcher.planning.execution_plan import ExecutionPlan
from launcher.recipe.schema.optimizations import Optimization
from launcher.training.batching.micro_batch import MicroBatch
from launcher.training.batching.packing import (
    Assignment,
    largest_micro_batch,
    pack_and_assign,
    pack_with_shared_prefixes,
)
from launcher.training.context import JobContext
from launcher.training.distributed.gradient_reducer import GradientReducer
from launcher.training.distributed.parallel_dims import ParallelDims
from launcher.training.failures import DoesNotFit, Interrupted, lost_a_peer
from launcher.training.model.activation_offload import ActivationOffload
from launcher.training.model.build import build_model
from launcher.training.model.compute_copies import ComputeCopies
from launcher.training.model.lm_head import HeadOutput
from launcher.training.model.optimizations import compiled_only_if, usable
from launcher.training.model.source import ModelSource
from launcher.training.model.structure import in_backward_order
from launcher.training.model.untrained_tokens import requested_token_ids
from launcher.training.model.wrapper import LossFunction
from launcher.training.objectives.base import NextTokenLoss, Objective, ObjectiveHooks

logger = logging.getLogger(__name__)


class OptimizationFailed(Exception):
    """The fast path raised an error on some rank. It is raised on all ranks together."""


def is_out_of_memory(error: Exception) -> bool:
    # torch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def zero_loss(output: HeadOutput, _: MicroBatch) -> torch.Tensor:
    """Return a loss of 0, for a sharded rank that has no examples but must send FSDP's collectives."""
    return output.loss(lambda log_probs, _: log_probs * 0)


def release_cached_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


@dataclass(frozen=True)
class _RunOptions:
    loss: LossFunction
    denominator: float
    backward: bool
    interruptible: bool = True
    share_prefixes: bool = False
    reduce_gradients: bool = False
    optimizations: Collection[Optimization] | None = None  # In place of the model's own.
    hooks: ObjectiveHooks | None = None


def _hooks_of(objective: Objective) -> ObjectiveHooks | None:
    return objective if isinstance(objective, ObjectiveHooks) else None


class ModelRunner:
    """Builds and shards a model, and runs its forward and backward passes. Training, RL and evaluation share it.

    All ranks call each method together. With `frozen`, the model gets no adapters and nothing in it trains.
    `token_ids` are the trainable tokens, by default those that the recipe asks for.
    """

    def __init__(
        self,
        context: JobContext,
        plan: ExecutionPlan,
        source: ModelSource,
        token_ids: Sequence[int] | None = None,
        *,
        frozen: bool = False,
    ) -> None:
        self.context = context
        self.plan = plan
        self.source = source
        self._mesh = context.mesh
        recipe = context.config.recipes
        if token_ids is None:
            token_ids = requested_token_ids(recipe, source)
        self.model, self.sharding = build_model(recipe, plan, self._mesh, source, token_ids, frozen=frozen)
        self.reducer = GradientReducer(in_backward_order(self.model.network, sharded=plan.sharded), self._mesh)
        # Offloaded gradients are still on their way to the host when their hooks run.
        # With context parallelism, a rank that ran out of memory would send buckets where its peers send all-to-alls.
        self._can_overlap = self._mesh.dims.dp_replicate > 1 and not plan.cpu_offload and plan.context_parallel == 1
        self._compute_copies = ComputeCopies(self.model.network, self.model.dtype)
        self.activation_offload = ActivationOffload(self.model.network, self._mesh.device)
        self._micro_batch_tokens = plan.micro_batch_tokens
        self._checkpoints_all_layers = plan.activation_checkpointing and plan.checkpointed_layers is None

    @property
    def max_tokens(self) -> int:
        """The most tokens in a micro-batch of several examples. It is 1 for a model that cannot be packed."""
        return self._micro_batch_tokens if self.model.packs else 1

    @property
    def _dims(self) -> ParallelDims:
        """The mesh's axes. If the self-check has turned context parallelism off, each rank has its own examples."""
        return self._mesh.dims if self.model.cp_group else replace(self._mesh.dims, cp=1)

    def state_dict(self) -> dict[str, Any]:
        """Return the two settings that running out of memory changes."""
        return {"micro_batch_tokens": self._micro_batch_tokens, "checkpoints_all_layers": self._checkpoints_all_layers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._micro_batch_tokens = state["micro_batch_tokens"]
        if state["checkpoints_all_layers"] and not self._checkpoints_all_layers:
            self.model.enable_activation_checkpointing()
        self._checkpoints_all_layers = state["checkpoints_all_layers"]

    def forward_backward(
        self,
        dataset: Dataset,
        indices: Sequence[int],
        objective: Objective | None = None,
        *,
        interruptible: bool = True,
        reduce_gradients: bool = False,
    ) -> float:
        """Return the loss of these examples, and leave each rank with its part of the gradient.

        The default objective is the next-token loss. If `interruptible`, a stop signal between two micro-batches
        raises Interrupted. With `reduce_gradients`, the replicas may sum their gradients during the last backward pass,
        so nothing may add to them before the optimizer's step.
        """
        objective = objective or NextTokenLoss()
        return self._run(
            dataset, indices, objective, backward=True, interruptible=interruptible, reduce_gradients=reduce_gradients
        )

    def forward(self, dataset: Dataset, indices: Sequence[int], objective: Objective | None = None) -> float:
        """Return the loss of these examples, in eval mode and with no gradient."""
        return self._run(dataset, indices, objective or NextTokenLoss(), backward=False, interruptible=True)

    def probe_memory(self, dataset: Dataset, batch_size: int, objective: Objective | None = None) -> None:
        """Run the largest micro-batch of the run now, so that an out-of-memory error comes before step 1.

        It runs twice, so that the gradients are in memory too. It shares no prefix, so that it has the most tokens.
        """
        limits = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
        if self._mesh.device.type == "cpu" and all(limit == resource.RLIM_INFINITY for limit in limits):
            return  # Running out of host memory raises no error to act on: the kernel kills the process.
        ranks = self._dims.dp_size

        def assign() -> Assignment:
            largest = largest_micro_batch(dataset.lengths, batch_size, ranks, self.max_tokens)
            return [[largest] * ranks] * 2

        objective = objective or NextTokenLoss()
        options = _RunOptions(objective.loss, denominator=1.0, backward=True, hooks=_hooks_of(objective))
        self._accumulate(dataset, assign, options)
        self.model.zero_grad()

    def try_micro_batch(
        self, examples: Sequence[Example], loss: LossFunction, optimizations: Collection[Optimization]
    ) -> bool:
        """Run one forward and backward pass with just these optimizations. Returns whether it fitted on all ranks.

        If it raises another error on any rank, and there are optimizations, all ranks raise OptimizationFailed.
        """
        self.sharding.prepare_backward(last=True)
        share = Optimization.SHARED_PREFIXES in usable(optimizations)
        # Every rank gets these examples. A group that divides them must give as much gradient as its ranks would alone.
        denominator = 1 / self._mesh.dims.cp if Optimization.CONTEXT_PARALLEL in usable(optimizations) else 1.0
        options = _RunOptions(loss, denominator, backward=True, share_prefixes=share, optimizations=optimizations)
        fitted = False
        problem = None
        try:
            fitted = self._micro_batch_loss(examples, options) is not None
        except Exception as error:  # Kernel libraries raise errors of many types.
            if not optimizations or is_out_of_memory(error) or lost_a_peer(error):
                raise
            problem = f"{type(error).__name__}: {error}"
        if problem:
            with self.model.using(()):
                self.sharding.send_missed_collectives(lambda: self._run_micro_batch([], options))
        self._compute_copies.clear()
        any_failed, any_lacked_memory = self._mesh.all_gather(bool(problem), not fitted).any(dim=0)
        if any_failed:
            problems = self._mesh.all_gather_dict({self._mesh.rank: problem} if problem else {})
            logger.warning("An optimization failed on rank %d: %s", *next(iter(problems.items())))
            raise OptimizationFailed
        return not any_lacked_memory

    def _run(
        self,
        dataset: Dataset,
        indices: Sequence[int],
        objective: Objective,
        *,
        backward: bool,
        interruptible: bool,
        reduce_gradients: bool = False,
    ) -> float:
        share = self.model.uses(Optimization.SHARED_PREFIXES)
        ranks = self._dims.dp_size

        def assign() -> Assignment:
            if share:
                examples = [dataset[index] for index in indices]
                packed = pack_with_shared_prefixes(examples, ranks, self.max_tokens, self.model.prefix_keys)
            else:
                packed = pack_and_assign(dataset.lengths[list(indices)].tolist(), ranks, self.max_tokens)
            return [[[indices[member] for member in batch] for batch in by_rank] for by_rank in packed]

        denominator = objective.denominator(dataset, indices)
        options = _RunOptions(
            objective.loss,
            denominator,
            backward,
            interruptible,
            share_prefixes=share,
            reduce_gradients=reduce_gradients and self._can_overlap,
            hooks=_hooks_of(objective),
        )
        return self._accumulate(dataset, assign, options)

    def _accumulate(self, dataset: Dataset, assign: Callable[[], Assignment], options: _RunOptions) -> float:
        """Run all gradient accumulation steps, and start over with less memory until they fit."""
        self.model.train(options.backward)
        while True:
            self._drop_unreduced_gradients(options)
            if options.backward:
                self.reducer.reset()
            if options.hooks:
                options.hooks.begin_attempt()
            try:
                loss = self._try_accumulate(dataset, assign(), options)
            finally:
                self._compute_copies.clear()
            if loss is not None:
                return loss

    def _try_accumulate(self, dataset: Dataset, assignment: Assignment, options: _RunOptions) -> float | None:
        """Return the loss summed over all ranks. If any runs out of memory, lower the limits and return None."""
        dims = self._dims
        total = torch.zeros((), device=self._mesh.device)
        for number, by_rank in enumerate(assignment, start=1):
            is_last = number == len(assignment)
            self.sharding.prepare_backward(last=is_last or not options.backward)
            indices = by_rank[dims.dp_rank(self._mesh.rank)]
            with self.reducer.overlapping() if is_last and options.reduce_gradients else nullcontext():
                loss = self._micro_batch_loss([dataset[index] for index in indices], options, indices)
            failed, stop = self._mesh.all_gather(loss is None, self.context.stop_requested()).bool().T
            # After the gather, because checkpointless recovery blames a stall on the rank that has not reached it.
            self.reducer.wait()
            if loss is None or failed.any():
                too_large = [by_rank[dims.dp_rank(rank)] for rank, has_failed in enumerate(failed) if has_failed]
                self._reduce_memory_use(dataset, too_large, options)
                return None
            # A long step would outlast the time between the stop signal and the kill.
            if stop.any() and options.interruptible and not is_last:
                raise Interrupted
            total += loss
        if options.backward and assignment:
            self.sharding.has_unreduced_gradients = False
        return float(self._mesh.all_gather(float(total)).sum()) / dims.cp  # Each rank has its whole group's loss.

    def _drop_unreduced_gradients(self, options: _RunOptions) -> None:
        """Drop the gradients of a step that was cut short. FSDP releases them only by reducing them."""
        if options.backward and self.sharding.reduces_once and self._mesh.any(self.sharding.has_unreduced_gradients):
            self.sharding.prepare_backward(last=True)
            self.sharding.begin_micro_batch()
            self._run_micro_batch([], options)
            self.model.zero_grad()
            self.sharding.has_unreduced_gradients = False

    def _mixed_precision(self) -> AbstractContextManager[None]:
        if Optimization.COMPUTE_COPIES not in self.model.applicable:
            return nullcontext()
        return self._compute_copies.applied(fast=self.model.uses(Optimization.COMPUTE_COPIES))

    def _offloading(self) -> AbstractContextManager[None]:
        return self.activation_offload.applied() if self.model.uses(Optimization.ACTIVATION_OFFLOAD) else nullcontext()

    def _run_micro_batch(
        self, examples: Sequence[Example], options: _RunOptions, indices: Sequence[int] = ()
    ) -> torch.Tensor:
        keys = self.model.prefix_keys
        batch = MicroBatch(examples, self._mesh.device, share=options.share_prefixes, indices=indices, keys=keys)
        compiled = bool(examples) and self.model.compiles(self._mesh.device, backward=options.backward)
        self.reducer.begin_micro_batch()
        with (
            torch.set_grad_enabled(options.backward),
            compiled_only_if(compiled),
            self._mixed_precision(),
            self._offloading(),
        ):
            with options.hooks.around_forward(batch) if options.hooks else nullcontext():
                loss: torch.Tensor = self.model(batch, options.loss if examples else zero_loss) / options.denominator
            if options.backward:
                loss.backward()
            else:
                self.sharding.reset()
        return loss.detach()

    def _micro_batch_loss(
        self, examples: Sequence[Example], options: _RunOptions, indices: Sequence[int] = ()
    ) -> torch.Tensor | None:
        """Run one micro-batch, and return its loss, or None if memory ran out."""
        self.sharding.begin_micro_batch()
        try:
            if examples or self.sharding.active:
                with (
                    nullcontext() if options.optimizations is None else self.model.using(options.optimizations),
                    self.model.cp_group.running_together() if self.model.cp_group and examples else nullcontext(),
                ):
                    loss = self._run_micro_batch(examples, options, indices)
            else:
                loss = torch.zeros((), device=self._mesh.device)
            self.reducer.send_remaining()
            return loss
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        self._compute_copies.clear()
        release_cached_memory()  # Outside the handler, the traceback no longer holds the micro-batch's tensors.
        # The dummy batch ignores `options.optimizations`, because the plain computation may not fit even for it.
        self.sharding.send_missed_collectives(lambda: self._run_micro_batch([], options))
        self.reducer.send_missed()
        return None

    def _reduce_memory_use(self, dataset: Dataset, failed: list[list[int]], options: _RunOptions) -> None:
        """Make micro-batches smaller. If one example alone did not fit, turn on activation checkpointing."""
        self.model.zero_grad()
        smallest = min(failed, key=lambda batch: (len(batch) > 1, dataset.lengths[batch].sum()))
        tokens = int(dataset.lengths[smallest].sum())
        if options.share_prefixes:
            tokens = tree_size([self.model.prefix_keys(each) for i in smallest for each in dataset[i].sequences])
        if len(smallest) > 1:
            self._micro_batch_tokens = max(min(self.max_tokens, tokens) * 2 // 3, 1)
            logger.warning("Out of memory at %d tokens; going on with micro_batch_tokens=%d.", tokens, self.max_tokens)
        elif not self._checkpoints_all_layers:
            self._checkpoints_all_layers = True
            self.model.enable_activation_checkpointing()
            logger.warning("Out of memory at %d tokens; going on with activation checkpointing.", tokens)
        else:
            what = f"The example at {dataset[smallest[0]].origin} ({tokens} tokens)" if smallest else "The model"
            # The weights of a pre-quantized model cannot be sharded.
            remedy = "use" if self.source.quantization else "shard it (recipes.trainer.strategy=fsdp) over more or"
            unused = [name for name in ("tiled_mlp", "activation_offload") if not getattr(self.plan, name)]
            options_to_try = "".join(f"set recipes.training.{name}=true; " for name in unused if smallest)
            if smallest and self._dims.dp_size > 1 and self.model.packs and not self.model.is_recurrent:
                options_to_try += "raise recipes.trainer.context_parallel; "
            raise DoesNotFit(
                f"{what} does not fit in memory, even alone and with activation checkpointing. To continue this run, "
                f"{options_to_try}{remedy} larger GPUs; or lower recipes.data.max_length."
            )
