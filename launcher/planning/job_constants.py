"""Sizes that the training job uses and the planner counts. They live here, since the planner cannot import torch."""

ALL_REDUCE_BUCKET_ELEMENTS = 2**24  # Gradients are summed over the replicas in buckets of this size.
MAX_FLASH_HEAD_SIZE = 256  # Larger heads cannot use the flash attention kernel.
FLASH_HEAD_ALIGNMENT = 8  # The flash kernel takes head sizes that are multiples of this.
MIN_QUERY_BLOCK = 512  # Under an explicit mask, attention runs on blocks of at least this many queries.
# A narrower model's kernels are so short that calling a compiled function takes about as long as it saves.
MIN_COMPILED_HIDDEN_SIZE = 1024
# A longer example exceeds any micro-batch that `auto` packs, and attention starts to dominate its time and memory.
MAX_SHORT_TOKENS = 16384
MLP_TILE_TOKENS = 8192  # With `tiled_mlp`, the tokens that an MLP, the experts or a norm take at a time.
OFFLOAD_BLOCK_BYTES = 2**26  # With `activation_offload`, host memory is pinned in blocks of this size.
DELTA_RULE_CHUNK_SIZE = 64  # Tokens that a recurrent layer's scan handles with one state.
MAMBA_CHUNK_SIZE = 128
SCAN_KERNEL_CHUNK_SIZE = 64  # The same in flash-linear-attention's kernels, for both kinds of layer.
SCAN_WINDOW = 16384  # The tokens of a scan that the backward pass recomputes at a time.
# Mamba 2's kernel holds the states of all chunks at once, so a larger micro-batch takes the torch scan.
MAX_MAMBA_KERNEL_TOKENS = 16384
ADAM_8BIT_BLOCK = 256  # Values that share one scale in bitsandbytes' 8-bit optimizer state.
# With shared prefixes, a micro-batch holds at most this many times `micro_batch_tokens`, counting every repeat.
MAX_SHARING_FACTOR = 16
# The endings of the keys in a model's config.json that set a rate of dropout or of router jitter.
DROPOUT_KEY_SUFFIXES = ("dropout", "pdrop", "jitter_noise")
MIN_FP8_CAPABILITY = 9  # Hopper's compute capability.
PREFILL_TOKENS = 8192  # That the built-in generator prefills at a time, unless one prompt is longer.
_RECURRENT_PREFILL_SHARE = 8
_MIN_RECURRENT_PREFILL = 4
VLLM_MAX_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # The values that vLLM's `max_lora_rank` can have.
VLLM_MAX_SEQUENCES = 256  # That one vLLM engine generates at a time, unless `rollout_batch_size` is set.
VLLM_SERVER_MEMORY_SHARE = 0.9  # Of each GPU, that a vLLM server takes.


def max_recurrent_prefill(slots: int) -> int:
    """Return how many prompts a recurrent model prefills at a time. Their states come on top of the cache's slots."""
    return max(_MIN_RECURRENT_PREFILL, slots // _RECURRENT_PREFILL_SHARE)


def takes_fp8(in_features: int, out_features: int) -> bool:
    """Tell whether a linear layer runs in FP8. The kernel needs multiples of 16, and a narrow layer gains nothing."""
    return all(size % 16 == 0 and size >= 128 for size in (in_features, out_features))
