"""The names of the training core's optimizations. docs/reference/self-check.md says what each does."""

from enum import StrEnum


class Optimization(StrEnum):
    """An optimization. Each is listed after the one that it requires. The values are stored in state.json."""

    LORA_LAYERS = "lora_layers"
    COMPUTE_COPIES = "compute_copies"
    FUSED_NORMS = "fused_norms"
    FUSED_MLP = "fused_mlp"
    GROUPED_EXPERTS = "grouped_experts"
    CHUNKED_LOSS = "chunked_loss"
    IMAGE_CACHE = "image_cache"
    PACKING = "packing"
    FUSED_ROPE = "fused_rope"
    VARLEN_ATTENTION = "varlen_attention"
    FLASH_ATTENTION_3 = "flash_attention_3"
    SHARED_PREFIXES = "shared_prefixes"
    SCAN_KERNEL = "scan_kernel"
    LAST_MLP_AT_LABELS = "last_mlp_at_labels"
    TILED_MLP = "tiled_mlp"
    ACTIVATION_OFFLOAD = "activation_offload"
    CONTEXT_PARALLEL = "context_parallel"
    COMPILE = "compile"
    # These two serve generation, which checks them itself.
    CUDA_GRAPHS = "cuda_graphs"
    PREPACKED_WEIGHTS = "prepacked_weights"
