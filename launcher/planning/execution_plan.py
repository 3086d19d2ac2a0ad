"""The execution plan: the value that a job uses for each `auto` setting."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class ExecutionPlan:
    """How a job divides its work. It changes only rounding, unless `layout_dependent_settings` names a setting."""

    strategy: Literal["ddp", "fsdp", "hsdp"]
    shard_size: int  # Processes that share one copy of the model: 1 under ddp, all of them under fsdp.
    dtype: Literal["bfloat16", "float32"]
    micro_batch_tokens: int
    activation_checkpointing: bool
    cpu_offload: bool
    logit_chunk_tokens: int  # Tokens whose logits exist at one time.
    predicted_peak_memory_gib: float | None = None
    checkpointed_layers: int | None = None  # Under activation checkpointing: the first N layers, or None for all.
    share_prefixes: bool = False
    reduce_once: bool = False  # A sharded rank keeps unsharded gradients until the step's last micro-batch.
    tiled_mlp: bool = False
    activation_offload: bool = False  # The checkpointed layers' inputs wait in host memory.
    context_parallel: int = 1  # Ranks that divide each micro-batch's tokens.
    vllm: Literal["none", "colocate", "server"] = "none"  # Where vLLM generates the rollouts.
    vllm_tensor_parallel: int = 1  # GPUs that share one copy of the model in vLLM.
    vllm_memory_share: float = 0.0  # Of each GPU, that a colocated vLLM holds while it is awake.
    vllm_sleep: bool = False  # A colocated vLLM gives its memory back while the model trains.

    def checkpointed(self, layers: int) -> int:
        """Return how many of a model's layers are recomputed."""
        return (self.checkpointed_layers or layers) if self.activation_checkpointing else 0

    def data_parallel(self, ranks: int) -> int:
        """Return how many groups of ranks have micro-batches of their own."""
        return max(1, ranks // self.context_parallel)

    @property
    def compute_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def sharded(self) -> bool:
        return self.shard_size > 1 or self.cpu_offload
