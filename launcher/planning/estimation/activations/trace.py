"""Adds up the memory of a forward pass, for the operations that all kinds of sublayer have."""

from dataclasses import dataclass

from launcher.planning.job_constants import MAX_SHORT_TOKENS, takes_fp8
from launcher.planning.model.shape import Block, Linear, Norm
from launcher.planning.model.weights import FLOAT32, TuningSpec


@dataclass(frozen=True)
class MicroBatchSpec:
    """The size of a micro-batch, and how the model runs it."""

    tokens: int
    max_sequence_length: int
    tuning: TuningSpec
    compute_bytes: int
    sharded: bool
    on_gpu: bool
    packs: bool
    prequantized: bool
    compiled: bool  # The functions of training/model/fused are.
    fp8: bool
    tiled: bool = False
    context_parallel: int = 1  # `tokens` are then one rank's.

    @property
    def is_long(self) -> bool:
        """Whether attention is likely to hold a block's peak, and not the MLP."""
        return self.tiled or self.context_parallel > 1 or self.tokens > MAX_SHORT_TOKENS

    @property
    def has_compute_copies(self) -> bool:
        """Whether blocks run on copies of their weights that are not FSDP's. `MemoryModel` counts those."""
        return self.tuning.full and not self.sharded and self.compute_bytes != FLOAT32


class MemoryTrace:
    """The bytes that the operations of one block have saved and used so far."""

    def __init__(self, block: Block, batch: MicroBatchSpec) -> None:
        self.batch = batch
        self.tuning = batch.tuning.in_layer(block.number)
        self.column = batch.tokens * batch.compute_bytes  # The bytes of an activation that is one element wide.
        self.operations: list[tuple[float, float]] = []  # Bytes in use, and the weight gradients of earlier ones.
        self.saved = 0.0  # For the backward pass.
        self.gradients = 0.0  # Unsharded ones, which wait for FSDP's reduce-scatter.
        self.largest_tensor = 0.0  # Among the activations and gradients that the backward pass makes and frees.
        self.stored_kv = 0.0  # Keys and values that outlive the block's forward pass.
        self.stored_graph = 0.0  # What their autograd graph holds once the block has been recomputed.
        self.experts_no_grad_peak = 0.0
        self.largest_temporary = 0.0

    def operation(self, saved: float = 0, temporary: float = 0, gradient: float = 0) -> None:
        self.saved += saved
        self.operations.append((self.saved + temporary, self.gradients))
        self.gradients += gradient
        self.largest_temporary = max(self.largest_temporary, temporary)

    def norm(self, norm: Norm) -> None:
        input_bytes = self.batch.compute_bytes
        elements = self.batch.tokens * norm.width
        if norm.kind == "layer":
            self.operation(elements * input_bytes, 2 * elements * input_bytes)
            return
        if self.batch.on_gpu:  # The fused kernel. Its backward pass reads one gradient and writes another.
            self.operation(elements * input_bytes, 3 * elements * input_bytes)
            return
        self.operation(elements * FLOAT32, 5 * elements * FLOAT32)
        normed = elements * (FLOAT32 if norm.kind == "rms_float32" else input_bytes)
        self.operation(normed if self.tuning.full and norm.other_parameters else 0, 3 * normed)

    def _weight(self, linear: Linear) -> tuple[float, float, float]:
        """Return the copies of a weight that its layer saves and needs briefly, and the gradient left for FSDP."""
        batch = self.batch
        dense = linear.numel * batch.compute_bytes
        in_full = self.tuning.trains_in_full(linear.path)
        if batch.has_compute_copies or (in_full and batch.sharded and self.tuning.method != "qlora"):
            self.largest_tensor = max(self.largest_tensor, dense)
            return 0, 0, dense
        if in_full:
            gradient = linear.numel * FLOAT32
            return (dense if batch.compute_bytes != FLOAT32 else 0), gradient, gradient if batch.sharded else 0
        adapter = self.tuning.adapter_parameters(linear)
        in_nf4 = self.tuning.in_nf4(linear)
        # FSDP casts adapters as it gathers them, except beside 4-bit weights. Otherwise autocast does, at each use.
        adapter_bytes = batch.compute_bytes if batch.sharded and self.tuning.method != "qlora" else FLOAT32
        cast = adapter * batch.compute_bytes if adapter_bytes != batch.compute_bytes else 0
        gradient = adapter * adapter_bytes if batch.sharded else 0
        if batch.prequantized:  # Autograd saves a dequantized AWQ or GPTQ weight.
            return cast + dense, dense, gradient
        return cast, (dense + linear.numel / 16 if in_nf4 else 0), gradient

    def _dora(self, linear: Linear, pending: float) -> None:
        batch = self.batch
        dense = linear.numel * batch.compute_bytes
        output = self.column * linear.out_features
        if self.tuning.dropout:  # PEFT's own code, which finds the adapter's weight by feeding it an identity matrix.
            adapter_bytes = batch.compute_bytes if batch.sharded else FLOAT32
            self.operation(temporary=linear.in_features**2 * (adapter_bytes + batch.compute_bytes) + dense)
            self.operation(output, 3 * dense)
        self.operation(temporary=dense)  # The adapted weight, for its norms.
        if batch.compiled and not self.tuning.dropout:
            self.operation(output, 2 * output + pending)
            return
        scaled = batch.tokens * linear.out_features * FLOAT32
        self.operation(output, 3 * scaled + pending)
        self.largest_tensor = max(self.largest_tensor, scaled + output)  # With its cast.

    def linears(self, *linears: Linear, input_is_saved: bool = False, gated: bool = False) -> None:
        """Trace layers that read the same input. With `gated`, an activation saves the first one's output."""
        batch = self.batch
        pending = 0  # The outputs of the earlier layers.
        for linear in linears:
            adapted = self.tuning.adapter_parameters(linear) > 0
            inputs = self.column * linear.in_features
            outputs = self.column * linear.out_features
            saved, temporary, gradient = self._weight(linear)
            if adapted and self.tuning.dropout:  # CUDA's dropout mask takes one byte per element.
                saved += inputs + (batch.tokens * linear.in_features if batch.on_gpu else inputs)
            elif (adapted or self.tuning.trains_in_full(linear.path)) and not input_is_saved:
                saved += inputs
                input_is_saved = True
            if batch.fp8 and takes_fp8(linear.in_features, linear.out_features):
                temporary += linear.numel + batch.tokens * linear.out_features  # The weight and the gradient, cast.
            if adapted:
                saved += self.column * self.tuning.rank
                if self.tuning.dropout or batch.prequantized:  # Otherwise all gradients of the input add up in place.
                    temporary += inputs
            self.operation(saved, temporary + inputs + outputs + pending, gradient)
            self.largest_tensor = max(self.largest_tensor, outputs)
            if adapted and self.tuning.method == "dora":
                self._dora(linear, 2 * pending if gated else pending)
            pending += outputs
