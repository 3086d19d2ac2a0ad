"""Predicts the peak memory of one process, from snapshots at the points where a step holds the most."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

from launcher.planning.estimation.activations.block import block_memory
from launcher.planning.estimation.activations.trace import MicroBatchSpec
from launcher.planning.estimation.allocator import CUBLAS_WORKSPACE_BYTES, PAGE_ROUNDING_BYTES, all_gather_pool_bytes
from launcher.planning.estimation.workload import JobProfile
from launcher.planning.execution_plan import ExecutionPlan
from launcher.planning.job_constants import (
    ADAM_8BIT_BLOCK,
    ALL_REDUCE_BUCKET_ELEMENTS,
    MAX_FLASH_HEAD_SIZE,
    MAX_SHARING_FACTOR,
    MIN_COMPILED_HIDDEN_SIZE,
)
from launcher.planning.model.shape import Attention, Experts, ModelShape, Recurrent
from launcher.planning.model.weights import FLOAT32, ParamGroup, TuningSpec, saved_root_parameters, weights_of
from launcher.recipe.schema.model import EMBED_TOKENS, LM_HEAD

_OPTIMIZER_BYTES = {"adamw": 2 * FLOAT32, "adamw_8bit": 2 * (1 + FLOAT32 / ADAM_8BIT_BLOCK)}  # Per parameter.


class Tensors(NamedTuple):
    """The bytes of the live tensors, by category. The names are keys of plan.json."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0
    logits: float = 0
    communication: float = 0
    generation: float = 0

    def plus(self, **sizes: float) -> "Tensors":
        return self._replace(**{name: getattr(self, name) + size for name, size in sizes.items()})


class Snapshot(NamedTuple):
    """The live tensors at one point of a step, and how they lie in the CUDA allocator's pools."""

    tensors: Tensors
    all_gather: float = 0  # The part of `tensors` that is in the all-gather stream's pool.
    gaps: float = 0  # Free blocks in the compute stream's pool that are too small for the next allocation.


@lru_cache(maxsize=256)
def _all_gather_pool(shape: ModelShape, tuning: TuningSpec, compute_bytes: int, shards: int, offload: bool) -> float:
    def input_and_output(group: ParamGroup) -> tuple[float, float]:
        # A rank's shard is copied before an all-gather if it has to be cast, or uploaded from the host.
        cast = 0 if group.keeps_dtypes or compute_bytes == FLOAT32 else group.trainable * compute_bytes
        uploaded = group.stored_bytes if offload else 0
        return (cast + uploaded) / shards, group.gathered_bytes(compute_bytes)

    weights = weights_of(shape, tuning, compute_bytes, shards)
    return all_gather_pool_bytes(map(input_and_output, (weights.root, *weights.blocks)))


class MemoryModel:
    """The memory of one rank that runs a job's largest micro-batch under an execution plan. Sizes are in bytes."""

    def __init__(self, job: JobProfile, plan: ExecutionPlan, ranks: int, on_gpu: bool) -> None:
        self._shape = shape = job.shape
        self._work = job.workload
        self._tuning = job.tuning
        self._plan = plan
        self._ranks = ranks
        self._weights = weights_of(shape, job.tuning, plan.compute_bytes, plan.shard_size)
        self._groups = plan.data_parallel(ranks)
        tokens = job.workload.largest_micro_batch(self._groups, plan.micro_batch_tokens if shape.packs else 1)
        tokens = math.ceil(tokens / plan.context_parallel)
        self._batch = MicroBatchSpec(
            tokens=tokens,
            max_sequence_length=job.workload.max_sequence_length,
            tuning=job.tuning,
            compute_bytes=plan.compute_bytes,
            sharded=plan.sharded,
            on_gpu=on_gpu,
            packs=shape.packs,
            prequantized=shape.quantization is not None,
            compiled=on_gpu and shape.hidden_size >= MIN_COMPILED_HIDDEN_SIZE,
            fp8=job.fp8,
            tiled=plan.tiled_mlp,
            context_parallel=plan.context_parallel,
        )
        self._trained_bytes = plan.compute_bytes if plan.sharded else FLOAT32  # Of a trainable weight, as it is used.
        self._hidden_states = tokens * shape.hidden_size * self._batch.compute_bytes
        self._final_norm = self._hidden_states  # What it saves.
        if not on_gpu:
            self._final_norm = tokens * shape.hidden_size * FLOAT32 + self._hidden_states * (
                2 if job.tuning.full else 1
            )
        kinds = [block_memory(block, self._batch) for block in shape.block_counts]
        self._blocks = [kinds[kind] for kind in shape.block_kinds]
        self._checkpointed = plan.checkpointed(len(shape.blocks))
        self._offloads = plan.activation_offload and on_gpu
        self.offloaded_activations = self._checkpointed * self._hidden_states if self._offloads else 0  # On the host.
        saved = [self._hidden_states + block.stored_kv for block in self._blocks[: self._checkpointed]]
        if self._offloads:  # Only the last input stays on the GPU.
            saved[:-1] = [size - self._hidden_states for size in saved[:-1]]
        saved += [block.saved for block in self._blocks[self._checkpointed :]]
        per_layer_inputs = tokens * shape.per_layer_input_width * (FLOAT32 + self._batch.compute_bytes)
        self._images = images = job.images
        self._image_activations = 0.0
        if images:  # Under context parallelism, each rank encodes all of its group's pictures.
            all_tokens = tokens * plan.context_parallel
            checkpointed = plan.activation_checkpointing
            self._image_activations = images.saved(shape, all_tokens, plan.compute_bytes, checkpointed=checkpointed)
        # The activations that the blocks before each one have saved. The last entry is for all blocks.
        before_blocks = per_layer_inputs + self._rope_angles() + self._image_activations
        self._saved_before = list(accumulate(saved, initial=before_blocks))

        total = self._weights.total
        trainable = total.trainable / plan.shard_size
        optimizer = trainable * _OPTIMIZER_BYTES[job.optimizer]
        self.model_state = Tensors(total.stored_bytes / plan.shard_size, trainable * FLOAT32, optimizer)
        state = Tensors() if plan.cpu_offload and on_gpu else self.model_state
        self._sharded_gradients = state.gradients if plan.sharded else 0
        if plan.reduce_once:  # Each block's shard of the gradient appears as its unsharded gradient is freed.
            state = state._replace(gradients=total.trainable * FLOAT32)
        # What stays on the device between micro-batches.
        self._resident = state.plus(weights=total.unsharded_bytes, activations=CUBLAS_WORKSPACE_BYTES if on_gpu else 0)
        self._reference = job.reference
        if job.reference:
            self._resident = self._resident.plus(weights=job.reference.resident_bytes(plan, on_gpu=on_gpu))
        self._gathered_root = self._gathered(self._weights.root)
        # Blocks that are not checkpointed keep their compute copies through a step.
        self._kept_copies = sum(map(self._compute_copies, self._weights.blocks[self._checkpointed :]))

    def _rope_angles(self) -> float:
        """Return the cosines and sines of each kind of attention layer. They are negligible for short examples."""
        if not self._batch.is_long:
            return 0
        layers = [each for block in self._shape.block_counts for each in block.sublayers if isinstance(each, Attention)]
        return 2 * self._batch.tokens * sum({layer.head_dim for layer in layers}) * self._batch.compute_bytes

    def _compute_copies(self, group: ParamGroup) -> float:
        return group.trainable * self._plan.compute_bytes if self._batch.has_compute_copies else 0

    def _gathered(self, group: ParamGroup) -> float:
        return group.gathered_bytes(self._plan.compute_bytes) if self._plan.sharded else 0

    def _all_gather_output(self, group: ParamGroup) -> float:
        """Return the size of the buffer that FSDP gathers into, and then copies the weights out of."""
        return self._gathered(group) if self._plan.shard_size > 1 else 0

    def _reduce_scatter_input(self, group: ParamGroup) -> float:
        return group.trainable * FLOAT32 if self._plan.sharded else 0

    def _shared_prefix_copies(self) -> float:
        """Return the keys and values that the flash kernel needs copied for each sequence, with their gradients.

        It first makes those gradients for every query head. One layer at a time holds them.
        """
        work = self._work
        if not (self._batch.on_gpu and self._shape.packs) or self._plan.compute_bytes == FLOAT32:
            return 0
        repeats = min(MAX_SHARING_FACTOR, work.mean_length / max(1, work.mean_length - work.shared_tokens)) - 1
        tokens = min(self._batch.tokens * repeats, work.batch_size / self._ranks * work.shared_tokens)
        layers = [each for block in self._shape.block_counts for each in block.sublayers if isinstance(each, Attention)]
        layers = [layer for layer in layers if layer.head_dim <= MAX_FLASH_HEAD_SIZE]
        widths = (2 * layer.head_dim * (2 * layer.kv_heads + layer.heads) for layer in layers)
        return tokens * max(widths, default=0) * self._plan.compute_bytes

    @property
    def largest_read(self) -> float:
        """The most weights that the job reads at a time: one block, or the embeddings with the head."""
        largest = max(self._shape.root_parameters, *(block.parameters for block in self._shape.block_counts))
        return largest * (FLOAT32 if self._tuning.full else self._plan.compute_bytes)

    def _vision_tower(self) -> Iterator[Snapshot]:
        """Encode the largest picture: before the first block, and after it in the backward pass."""
        if self._images:
            activations = self._image_activations + self._images.encoding(self._plan.compute_bytes)
            gradients = self._shape.trainable_vision_parameters * self._trained_bytes
            if self._plan.sharded and self._tuning.full:  # The root's gradients wait for FSDP.
                gradients += self._shape.root_parameters * self._trained_bytes
            held = self._resident.plus(weights=self._kept_copies, communication=self._gathered_root)
            yield Snapshot(held.plus(activations=activations, gradients=gradients))

    def _sharded_forward(self) -> Iterator[Snapshot]:
        groups = self._weights.blocks
        for index in self._shape.peak_candidates:
            output = self._all_gather_output(groups[index])
            held = self._resident.plus(
                activations=self._saved_before[index] + self._hidden_states,
                communication=self._gathered_root + self._gathered(groups[index]) + output,
            )
            # An all-gather's output lives until the next one has been copied out.
            previous = self._all_gather_output(groups[index - 1] if index else self._weights.root)
            yield Snapshot(held.plus(communication=previous), all_gather=output + previous)
            block = self._blocks[index]
            activations = block.no_grad_peak if index < self._checkpointed else block.saved
            prefetched = self._all_gather_output(groups[index + 1]) if index + 1 < len(groups) else 0
            yield Snapshot(held.plus(activations=activations, communication=prefetched), all_gather=output + prefetched)

    def _loss(self) -> Iterator[Snapshot]:
        batch = self._batch
        # One micro-batch may have a larger share of labels than the data as a whole.
        labels = batch.tokens * min(1.0, 2 * self._work.label_share)
        logits = min(labels, self._plan.logit_chunk_tokens) * self._shape.vocab_size
        all_gather = self._all_gather_output(self._weights.blocks[-1])
        held = self._resident.plus(
            weights=self._kept_copies,
            activations=self._saved_before[-1] + self._final_norm + 2 * self._hidden_states * labels / batch.tokens,
            communication=self._gathered_root + all_gather,
        )
        if self._plan.context_parallel > 1:  # The final norm's output, from which the ranks have exchanged labels.
            held = held.plus(activations=self._hidden_states)
        head = self._shape.head_parameters
        if self._tuning.trains_in_full(LM_HEAD):
            cast = head * batch.compute_bytes if self._trained_bytes != batch.compute_bytes else 0
            held = held.plus(weights=cast, gradients=head * FLOAT32)
            computing = held.plus(gradients=head * batch.compute_bytes, logits=logits * batch.compute_bytes)
            # Compiled, the logits are freed only once their gradient exists. The head's gradient may not fit there.
            leaves_gap = batch.compiled and head > logits
            yield Snapshot(computing, all_gather, logits * batch.compute_bytes if leaves_gap else 0)
        elif self._tuning.adapts(LM_HEAD) or self._tuning.trainable_tokens:  # The layer's output stays for autograd.
            if self._tuning.adapts(LM_HEAD) and self._tuning.method == "dora":
                held = held.plus(logits=2 * logits * batch.compute_bytes)
                yield Snapshot(held.plus(weights=head * batch.compute_bytes), all_gather)  # For the norms.
                yield Snapshot(held.plus(logits=(3 if batch.compiled else 4) * logits * FLOAT32), all_gather)
            elif batch.compute_bytes != FLOAT32:
                held = held.plus(logits=logits * batch.compute_bytes)
        if batch.compiled:  # The logits and their gradient.
            chunk = logits * batch.compute_bytes
            block = self._gathered(self._weights.blocks[-1])  # Its place is free, but may be too small for a chunk.
            gaps = max(0, block - 3 * self._hidden_states) if block < chunk else 0
            yield Snapshot(held.plus(logits=2 * chunk), all_gather, gaps)
            return
        copies = 3 if self._shape.soft_cap else 2
        yield Snapshot(held.plus(logits=copies * logits * FLOAT32), all_gather, self._gaps_below_logits(logits))

    def _with_reference(self, through_the_loss: list[Snapshot]) -> list[Snapshot]:
        """Add a frozen model's forward pass. Its hidden states and its LM head then stay until the loss is computed."""
        reference = self._reference
        if reference is None:
            return through_the_loss
        batch = self._batch
        root = reference.gathered_root_bytes(self._plan)
        block = reference.gathered_block_bytes(self._plan)
        all_gather = max(2 * block, block + root) if self._plan.shard_size > 1 else 0
        forward = self._resident.plus(
            weights=self._kept_copies,
            activations=reference.forward_bytes(batch),
            communication=(root or self._gathered_root) + block + all_gather,
        )
        labels = batch.tokens * min(1.0, 2 * self._work.label_share)
        hidden = labels * reference.shape.hidden_size * batch.compute_bytes
        logits = min(labels, self._plan.logit_chunk_tokens) * reference.shape.vocab_size * batch.compute_bytes
        found = [Snapshot(forward, all_gather)]
        for each in through_the_loss:
            held = each.tensors.plus(
                activations=hidden, communication=root, logits=logits if each.tensors.logits else 0
            )
            found.append(each._replace(tensors=held))
        return found

    def _gaps_below_logits(self, logits: float) -> float:
        """Return the free space that is too small for a chunk of this many logits in float32.

        That is the place of the chunk in bfloat16, and under FSDP that of the last block's gathered weights, which its
        output cuts off from the top of the pool. Smaller tensors split the latter in two or more.
        """
        low_precision = logits * self._plan.compute_bytes if self._plan.compute_bytes != FLOAT32 else 0
        sizes = {self._gathered(self._weights.blocks[index]) for index in self._shape.peak_candidates}
        block = max(sizes)
        if 2 * logits * FLOAT32 <= block:
            return low_precision
        free = max(0, block - self._final_norm - 2 * self._hidden_states)  # The loss's inputs take part of it.
        # Where blocks differ in size, the smaller ones leave their outputs in that place, and split it further.
        return free if low_precision <= free and len(sizes) == 1 else free + low_precision

    def _backward(self) -> Iterator[Snapshot]:
        shape = self._shape
        base = self._resident.plus(weights=self._kept_copies, communication=self._gathered_root)
        trains_head = self._tuning.trains_in_full(LM_HEAD)
        shares_weight = shape.tied and not self._tuning.unties_head
        if trains_head and (self._plan.sharded or shares_weight):
            # The head's gradient waits for FSDP, or for that of the embeddings that it is tied to.
            base = base.plus(gradients=shape.head_parameters * self._trained_bytes)
        held = base.plus(activations=self._shared_prefix_copies())
        for index in shape.peak_candidates:
            yield from self._block_backward(index, held)
        embeddings = shape.other_root_parameters if self._tuning.full else saved_root_parameters(shape, self._tuning)
        if self._tuning.trains_in_full(EMBED_TOKENS):
            embeddings += shape.head_parameters
        if embeddings:
            base = base.plus(gradients=embeddings * self._trained_bytes, activations=self._hidden_states)
            yield Snapshot(base.plus(communication=self._reduce_scatter_input(self._weights.blocks[0])))
        if self._plan.sharded and (trains_head or embeddings or shape.trainable_vision_parameters):
            yield from self._root_reduce_scatter()
        if self._tuning.adapts(EMBED_TOKENS) and self._tuning.method == "dora":
            # Before the first block, PEFT builds the adapter's matrix, scales it and adds it to the embeddings.
            matrices = 3 * shape.head_parameters * self._plan.compute_bytes
            yield Snapshot(self._resident.plus(weights=matrices, communication=self._gathered_root))

    @cached_property
    def _gaps_per_largest_tensor(self) -> int:
        """The gaps that tensors of several sizes leave as they come and go, in a block's largest tensors."""
        layers = [layer for block in self._shape.block_counts for layer in block.sublayers]
        if len({layer.head_dim for layer in layers if isinstance(layer, Attention)}) > 1:
            return 2
        # In a dense model with fused adapters, each tensor finds the place of an earlier one of its size.
        is_fused = self._batch.compiled and not (self._tuning.full or self._tuning.dropout)
        is_fused = is_fused and self._plan.context_parallel == 1
        return 0 if is_fused and not any(isinstance(layer, Experts | Recurrent) for layer in layers) else 1

    def _block_backward(self, index: int, base: Tensors) -> Iterator[Snapshot]:
        groups = self._weights.blocks
        block = self._blocks[index]
        prefetched = self._all_gather_output(groups[index - 1]) if index else 0
        # The reduce-scatter of the block above is still running.
        previous_input = self._reduce_scatter_input(groups[index + 1]) if index + 1 < len(groups) else 0
        # The output's gradient, and a checkpoint's input. On a GPU, the first norm's saved input is that same tensor.
        hidden_states = self._hidden_states * (2 if index < self._checkpointed and not self._batch.on_gpu else 1)
        if self._offloads and 0 < index < self._checkpointed:  # The next block's input arrives early.
            hidden_states += self._hidden_states
        stored = sum(later.stored_kv + later.stored_graph for later in self._blocks[index + 1 : self._checkpointed])
        held = base.plus(activations=self._saved_before[index] + hidden_states + stored, communication=prefetched)
        activations = block.backward_peak - block.gradients_at_peak
        gathered = self._gathered(groups[index])
        computing = held.plus(
            activations=activations, gradients=block.gradients_at_peak, communication=gathered + previous_input
        )
        if index < self._checkpointed:
            computing = computing.plus(weights=self._compute_copies(groups[index]))
        gaps = block.largest_tensor * self._gaps_per_largest_tensor
        yield Snapshot(computing, prefetched, gaps)
        if self._plan.sharded:
            own_input = self._reduce_scatter_input(groups[index])
            if self._tuning.full and previous_input < own_input:
                # With no earlier buffer's place to take, it goes above the weights and activations just freed.
                gaps = gathered + activations
            yield Snapshot(held.plus(gradients=block.gradients, communication=own_input), prefetched, gaps)

    def _root_reduce_scatter(self) -> Iterator[Snapshot]:
        """Copy the gradients of the embeddings and the head into one float32 buffer, and then reduce it."""
        root = self._weights.root
        buffer = self._reduce_scatter_input(root)
        copying = self._resident.plus(gradients=root.trainable * self._plan.compute_bytes, communication=buffer)
        yield Snapshot(copying, gaps=self._gaps_below_head_gradient(buffer))
        yield Snapshot(self._resident.plus(gradients=buffer / self._plan.shard_size, communication=buffer))

    def _gaps_below_head_gradient(self, buffer: float) -> float:
        """Return the free space that the root's reduce-scatter buffer cannot use, or 0 if the buffer fits into it.

        An untied head's gradient was allocated last of all in the forward pass, so it lies at the top of the pool. The
        embeddings' gradient splits the space below it: under it the root's weights were, and over it the activations,
        a gathered block and the head's gradient in float32.
        """
        shape = self._shape
        embeddings = (shape.root_parameters - shape.head_parameters) * self._plan.compute_bytes
        block = self._gathered(self._weights.blocks[-1])
        upper = self._saved_before[-1] + self._final_norm + block + shape.head_parameters * FLOAT32 - embeddings
        # The first block's reduce-scatter buffer is alive at that time. If it and the block's gradients had room in the
        # place of that float32 gradient, it pushes the split up by its own size. Otherwise it lies above the head's.
        last_input = self._reduce_scatter_input(self._weights.blocks[0])
        fits = upper - (last_input if last_input + block <= shape.head_parameters * FLOAT32 else 0) >= buffer
        lies_low = block >= shape.head_parameters * self._plan.compute_bytes  # It then takes the place of a block.
        return 0 if shape.tied or fits or lies_low else self._gathered_root + upper

    @cached_property
    def snapshots(self) -> list[Snapshot]:
        """The points at which memory may peak, from loading the model to the all-reduce between replicas."""
        found = []
        if self._plan.sharded:
            found = [Snapshot(Tensors(weights=self._resident.weights + self.largest_read)), *self._sharded_forward()]
        found = [*self._with_reference([*found, *self._loss()]), *self._backward(), *self._vision_tower()]
        if self._ranks > self._plan.shard_size and not self._batch.on_gpu:  # gloo copies a bucket, and NCCL does not.
            bucket = min(ALL_REDUCE_BUCKET_ELEMENTS * FLOAT32, self._resident.gradients)
            found.append(Snapshot(self._resident.plus(communication=bucket)))
        return found

    def peak(self) -> Tensors:
        """Predict `torch.cuda.max_memory_allocated`, by category."""
        return max((snapshot.tensors for snapshot in self.snapshots), key=sum)

    def _fsdp_pools(self) -> float:
        """Return what FSDP's all-gather and reduce-scatter streams reserve, besides the sharded gradients."""
        plan = self._plan
        # From the second micro-batch on, a reduce-scatter's output exists beside the gradient that it is added to.
        groups = (self._weights.root, *(self._weights.blocks[index] for index in self._shape.peak_candidates))
        pools = max(map(self._reduce_scatter_input, groups)) / plan.shard_size
        if plan.reduce_once:
            pools = self._sharded_gradients
        if plan.shard_size > 1:
            pools += _all_gather_pool(self._shape, self._tuning, plan.compute_bytes, plan.shard_size, plan.cpu_offload)
        if plan.shard_size > 1 and (frozen := self._reference) and frozen.is_second_model:  # It has its own streams.
            pools += _all_gather_pool(
                frozen.shape, frozen.tuning, plan.compute_bytes, plan.shard_size, plan.cpu_offload
            )
        return pools

    def reserved(self) -> float:
        """Predict `torch.cuda.max_memory_reserved` on a GPU with memory to spare. See allocator.py."""
        compute_pool = max(sum(each.tensors) - each.all_gather + each.gaps for each in self.snapshots)
        if self._tuning.full and not self._plan.sharded:
            # Gradients outlive the activations that they were allocated among. Each layer's leave a gap, of between
            # nothing and one hidden state.
            compute_pool += len(self._blocks) * self._hidden_states / 2
        return compute_pool + self._fsdp_pools() + PAGE_ROUNDING_BYTES

    def no_grad_activations(self, tokens: int) -> float:
        """Predict the peak of a forward pass over this many tokens that saves nothing."""
        batch = replace(self._batch, tokens=tokens, tiled=False, context_parallel=1)
        return max(block_memory(block, batch).no_grad_peak for block in self._shape.block_counts)

    def prefill(self) -> Tensors:
        """Predict the tensors between two steps, while one sequence is read with its block gathered."""
        gathered = max(self._gathered(group) + 2 * self._all_gather_output(group) for group in self._weights.blocks)
        activations = self.no_grad_activations(self._batch.max_sequence_length)
        idle = self._resident._replace(gradients=0)
        return idle.plus(activations=activations, communication=self._gathered_root + gathered)
