"""The activation memory of a whole block, and its peak in the backward pass."""

from dataclasses import replace
from functools import lru_cache

from launcher.planning.estimation.activations.attention import trace_attention
from launcher.planning.estimation.activations.experts import trace_experts
from launcher.planning.estimation.activations.mlp import trace_mlp
from launcher.planning.estimation.activations.recurrent import trace_recurrent
from launcher.planning.estimation.activations.trace import MemoryTrace, MicroBatchSpec
from launcher.planning.job_constants import MLP_TILE_TOKENS
from launcher.planning.model.shape import Attention, Block, Experts, Mlp, Norm, Recurrent, Sublayer
from launcher.planning.model.weights import FLOAT32


class BlockMemory(MemoryTrace):
    """The bytes that one block needs for one micro-batch, added up by walking through its forward pass."""

    def __init__(self, block: Block, batch: MicroBatchSpec) -> None:
        super().__init__(block, batch)
        self._layer_number = block.number
        for sublayer in block.sublayers:
            self._sublayer(sublayer)
        # The peak of a forward pass that saves nothing.
        self.no_grad_peak = max(min(self.saved, self.largest_temporary), self.experts_no_grad_peak)
        # When the backward pass reaches an operation, the gradients of all later ones exist.
        backward = [(used, self.gradients - earlier) for used, earlier in self.operations]
        # The peak includes the saved tensors, and the gradients that exist by then.
        self.backward_peak, self.gradients_at_peak = max((used + gradients, gradients) for used, gradients in backward)

    def _tiled_mlp(self, mlp: Mlp) -> None:
        """Trace an MLP that saves only its input. Its backward pass runs each tile again, and sums in float32."""
        tile_batch = replace(self.batch, tokens=min(self.batch.tokens, MLP_TILE_TOKENS), tiled=False)
        tile = block_memory(Block((mlp,), self._layer_number), tile_batch)
        hidden_states = self.column * mlp.linears[0].in_features
        trained = sum(
            linear.numel if self.tuning.trains_in_full(linear.path) else self.tuning.adapter_parameters(linear)
            for linear in mlp.linears
        )
        temporary = hidden_states + trained * FLOAT32 + tile.backward_peak - tile.gradients
        self.operation(hidden_states, temporary, tile.gradients)
        self.largest_tensor = max(self.largest_tensor, hidden_states)

    def _sublayer(self, sublayer: Sublayer) -> None:
        match sublayer:
            case Mlp() if self.batch.tiled:
                self._tiled_mlp(sublayer)
            case Norm():
                self.norm(sublayer)
            case Attention():
                trace_attention(self, sublayer)
            case Experts():
                trace_experts(self, sublayer)
            case Mlp():
                trace_mlp(self, sublayer)
            case Recurrent():
                trace_recurrent(self, sublayer)
            case _:
                self.linears(*sublayer.linears)


block_memory = lru_cache(maxsize=1024)(BlockMemory)
