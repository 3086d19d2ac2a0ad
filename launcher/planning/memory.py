"""The peak memory of one process: the largest of the moments at which the loop holds the most."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import add
from typing import Literal, NamedTuple

from launcher.planning.activations import Pass, block_memory
from launcher.planning.shape import Attention, Recurrent, Shape
from launcher.planning.weights import FLOAT32, Group, Method, weights_of
from launcher.planning.workload import MOST_SHARING, Workload

GIB = 2**30
_BUCKET_BYTES = 2**24 * FLOAT32  # Of the all-reduce between replicas.
_MOMENT_BYTES = {"adamw": 2 * FLOAT32, "adamw_8bit": 2 * (1 + FLOAT32 / 256)}


@dataclass(frozen=True)
class Choices:
    """How a job lays its work out. None of it changes the result, but for the rounding of `dtype`."""

    strategy: Literal["ddp", "fsdp", "hsdp"]
    shard_size: int  # Processes that share one copy of the model: 1 under ddp, all of them under fsdp.
    dtype: Literal["bfloat16", "float32"]
    micro_batch_tokens: int
    activation_checkpointing: bool
    cpu_offload: bool
    logit_chunk_tokens: int  # Labels whose logits exist at one time.
    predicted_peak_memory_gib: float | None = None
    checkpointed_layers: int | None = None  # Under activation checkpointing: the first so many, or all.
    share_prefixes: bool = False
    reduce_once: bool = False  # A sharded rank keeps whole gradients until the step's last pass.

    def checkpointed(self, layers: int) -> int:
        """How many of a model's layers are recomputed."""
        return (self.checkpointed_layers or layers) if self.activation_checkpointing else 0

    @property
    def compute_bytes(self) -> int:
        return FLOAT32 if self.dtype == "float32" else 2

    @property
    def sharded(self) -> bool:
        return self.shard_size > 1 or self.cpu_offload


@dataclass(frozen=True)
class Task:
    """All that decides memory and time, besides the hardware and the choices."""

    shape: Shape
    method: Method
    optimizer: str
    workload: Workload
    outer_state: bool = False  # DiLoCo's shared weights and momentum, on the host.


class Tensors(NamedTuple):
    """Bytes at one moment."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0
    logits: float = 0
    communication: float = 0
    generation: float = 0

    def plus(
        self, *, weights: float = 0, gradients: float = 0, activations: float = 0, logits: float = 0,
        communication: float = 0, generation: float = 0,
    ) -> "Tensors":  # fmt: skip
        return Tensors(*map(add, self, (weights, gradients, 0, activations, logits, communication, generation)))


class Footprint:
    def __init__(self, task: Task, choices: Choices, ranks: int, on_gpu: bool) -> None:
        shape, workload = task.shape, task.workload
        self._task, self._choices, self._replicated = task, choices, ranks > choices.shard_size
        self._weights = weights_of(shape, task.method, choices.compute_bytes, choices.shard_size)
        tokens = workload.heaviest_pass(ranks, choices.micro_batch_tokens if shape.packs else 1)
        self._pass = Pass(
            tokens, workload.sequence, task.method, choices.compute_bytes, choices.sharded, on_gpu, shape.packs,
            prequantized=shape.quantization is not None,
        )  # fmt: skip
        self._stream = tokens * shape.hidden * self._pass.stream_bytes
        self._blocks = [block_memory(block, self._pass) for block in shape.block_counts]
        self._checkpointed = choices.checkpointed(len(shape.blocks))
        kept: list[float] = [self._stream] * self._checkpointed
        kept += [self._blocks[kind].kept for kind in shape.block_kinds[self._checkpointed :]]
        side_inputs = tokens * shape.side_input_width * (FLOAT32 + self._pass.stream_bytes)
        # What the blocks below each one keep; the last entry is for them all.
        self._kept_below = list(accumulate(kept, initial=side_inputs))
        total, share = self._weights.total, 1 / choices.shard_size
        trained = total.trained * share
        self.state = Tensors(total.stored_bytes * share, trained * FLOAT32, trained * _MOMENT_BYTES[task.optimizer])
        resident = Tensors() if choices.cpu_offload and on_gpu else self.state
        self._resting = resident.plus(
            weights=total.unsharded_bytes, gradients=total.trained * FLOAT32 * choices.reduce_once
        )
        self._root = self._gathered(self._weights.root)
        self._path_copies = self._copies_along_paths(ranks) if on_gpu and shape.packs else 0

    def _copies_along_paths(self, ranks: int) -> float:
        """With shared prefixes, one layer at a time holds each sequence's keys and values, and their gradients.

        The flash kernel first makes those gradients for every query head.
        """
        work, shape = self._task.workload, self._task.shape
        repeats = min(MOST_SHARING, work.mean / max(1, work.mean - work.shared)) - 1
        tokens = min(self._pass.tokens * repeats, work.batch / ranks * work.shared)
        parts = [part for block in shape.block_counts for part in block.parts if isinstance(part, Attention)]
        widths = (2 * part.head_size * (2 * part.kv_heads + part.heads) for part in parts)
        return tokens * max(widths, default=0) * self._choices.compute_bytes

    def _gathered(self, group: Group) -> float:
        return group.gathered_bytes(self._choices.compute_bytes) if self._choices.sharded else 0

    def _in_flight(self, group: Group) -> float:
        """An all-gather's output, from which the weights are then copied out."""
        return self._gathered(group) if self._choices.shard_size > 1 else 0

    def _scattered(self, group: Group) -> float:
        return group.trained * FLOAT32 if self._choices.sharded else 0

    @property
    def largest_read(self) -> float:
        """Weights are read a block at a time, and the embeddings together with the head."""
        shape = self._task.shape
        largest = max(shape.root_parameters, *(block.parameters for block in shape.block_counts))
        return largest * (FLOAT32 if self._task.method.full else self._choices.compute_bytes)

    def _loading(self) -> Iterator[Tensors]:
        if self._choices.sharded:
            yield Tensors(self._resting.weights + self.largest_read)

    def _places(self) -> Iterator[tuple[int, Group, Group | None, Group | None]]:
        groups = self._weights.blocks
        for (below, own, above), index in self._task.shape.neighbourhoods.items():
            yield index, groups[own], None if below is None else groups[below], None if above is None else groups[above]

    def _forward(self) -> Iterator[Tensors]:
        for index, group, below, _ in self._places() if self._choices.sharded else ():
            block = self._blocks[self._task.shape.block_kinds[index]]
            gathered = self._root + self._gathered(group) + self._in_flight(group)
            moment = self._resting.plus(activations=self._kept_below[index] + self._stream, communication=gathered)
            # An all-gather's output lives until the next one has been copied out.
            yield moment.plus(communication=self._in_flight(below or self._weights.root))
            yield moment.plus(activations=block.unkept if index < self._checkpointed else block.kept)

    def _loss(self) -> Iterator[Tensors]:
        shape, run, choices = self._task.shape, self._pass, self._choices
        # One pass may be richer in labels than the data as a whole.
        labels = run.tokens * min(1.0, 2 * self._task.workload.label_share)
        chunk, head = min(labels, choices.logit_chunk_tokens) * shape.vocabulary, shape.head_parameters
        last_norm = run.tokens * shape.hidden * FLOAT32 + self._stream * (2 if run.method.full else 1)
        moment = self._resting.plus(
            activations=self._kept_below[-1] + last_norm + 2 * self._stream * labels / run.tokens,
            communication=self._root + self._in_flight(self._weights.blocks[shape.block_kinds[-1]]),
        )
        if run.method.full:
            cast = head * run.compute_bytes if run.stream_bytes != run.compute_bytes else 0
            moment = moment.plus(weights=cast, gradients=head * FLOAT32)
            yield moment.plus(gradients=head * run.compute_bytes, logits=chunk * run.compute_bytes)
        yield moment.plus(logits=chunk * FLOAT32 * (3 if shape.soft_cap else 2))

    def _backward(self) -> Iterator[Tensors]:
        shape, run, kinds, groups = self._task.shape, self._pass, self._task.shape.block_kinds, self._weights.blocks
        head = shape.head_parameters * run.stream_bytes if run.method.full else 0
        # The head's gradient waits for FSDP, or for that of the embeddings that it is tied to.
        base = self._resting.plus(gradients=head if run.sharded or shape.tied else 0, communication=self._root)
        for index, group, below, above in self._places():
            block = self._blocks[kinds[index]]
            prefetched = self._in_flight(below) if below else 0
            scattering = self._scattered(above) if above else 0
            flowing = self._stream * (2 if index < self._checkpointed else 1) + self._path_copies
            moment = base.plus(activations=self._kept_below[index] + flowing, communication=prefetched)
            yield moment.plus(
                activations=block.peak - block.gradients_at_peak,
                gradients=block.gradients_at_peak,
                communication=self._gathered(group) + scattering,
            )
            if run.sharded:
                yield moment.plus(gradients=block.gradients, communication=self._scattered(group))
        if run.method.full:
            embeddings = (shape.root_parameters - shape.head_parameters * (not shape.tied)) * run.stream_bytes
            scattering = self._scattered(groups[kinds[0]])
            yield base.plus(gradients=embeddings, activations=self._stream, communication=scattering)
            if run.sharded:
                root = self._weights.root
                largest = max(run.compute_bytes, FLOAT32 / self._choices.shard_size)
                yield self._resting.plus(gradients=root.trained * largest, communication=self._scattered(root))

    def _update(self) -> Iterator[Tensors]:
        yield self._resting.plus(communication=min(_BUCKET_BYTES, self._resting.gradients) * self._replicated)

    def generating(self) -> Tensors:
        """Between steps there are no gradients. One sequence is being read, with its block gathered."""
        gathered = max(self._gathered(group) + 2 * self._in_flight(group) for group in self._weights.blocks)
        alone = replace(self._pass, tokens=self._pass.sequence)
        reading = max(block_memory(block, alone).unkept for block in self._task.shape.block_counts)
        return self._resting._replace(gradients=0).plus(activations=reading, communication=self._root + gathered)

    def moments(self) -> list[Tensors]:
        return [*self._loading(), *self._forward(), *self._loss(), *self._backward(), *self._update()]

    def peak(self) -> Tensors:
        return max(self.moments(), key=sum)


def cache_bytes(shape: Shape, length: int, compute_bytes: int) -> float:
    """What generation keeps of one sequence: keys and values, or a recurrent state."""
    total = 0
    for block, count in shape.block_counts.items():
        for part in block.parts:
            if isinstance(part, Attention) and part.caches:
                total += count * 2 * part.kv_heads * part.head_size * min(length, part.window or length) * compute_bytes
            elif isinstance(part, Recurrent):
                total += count * part.heads * part.key_size * part.value_size * FLOAT32
    return total
