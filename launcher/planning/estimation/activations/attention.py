"""The activation memory of attention."""

from launcher.planning.context_parallel import HeadSplit
from launcher.planning.estimation.activations.trace import MemoryTrace
from launcher.planning.job_constants import FLASH_HEAD_ALIGNMENT, MAX_FLASH_HEAD_SIZE, MIN_QUERY_BLOCK
from launcher.planning.model.shape import Attention
from launcher.planning.model.weights import FLOAT32

_MAX_32_BIT_BYTES = 2**31


def trace_attention(memory: MemoryTrace, attention: Attention) -> None:
    batch = memory.batch
    length = batch.max_sequence_length
    *inputs, output = attention.linears
    memory.linears(*inputs)
    for norm in attention.norms:
        memory.norm(norm)
    if attention.stores_kv:  # Their graph holds the block's input, and the inputs of three norms.
        kv_width = 2 * attention.kv_heads * attention.head_dim
        memory.stored_kv = memory.column * kv_width
        hidden = inputs[0].in_features
        memory.stored_graph = memory.column * (hidden + kv_width)
        if not batch.on_gpu:  # There a norm saves a copy in float32.
            memory.stored_graph = batch.tokens * (hidden * batch.compute_bytes + (hidden + kv_width) * FLOAT32)
    takes_flash = batch.compute_bytes != FLOAT32 and attention.head_dim <= MAX_FLASH_HEAD_SIZE
    several = batch.packs and batch.tokens > length
    # One call of the variable-length kernel serves all sequences, and applies a window without a mask.
    varlen = batch.on_gpu and batch.packs and takes_flash
    padded = attention.sinks and not varlen
    head_dim = attention.head_dim + (FLASH_HEAD_ALIGNMENT if padded else 0)
    masked = attention.window is not None and length > attention.window and not varlen
    mask_width = length if masked else 0
    overlap = 1.0
    if masked and attention.window and batch.packs:  # Queries run in blocks, whose keys overlap.
        block = max(attention.window, MIN_QUERY_BLOCK)
        mask_width = min(length, block + attention.window * (length - block) // length)
        overlap = max(1, mask_width / block)
    # A rank of a context-parallel group has all tokens of some heads, which is as much as its tokens of these.
    degree = batch.context_parallel
    split = HeadSplit(attention.heads, attention.kv_heads, degree)
    queries = split.heads_per_rank * degree * head_dim
    keys = split.kv_heads_per_rank * degree * head_dim if attention.owns_kv or degree > 1 else 0
    if (batch.on_gpu and (masked or not takes_flash)) or (masked and not batch.packs):
        keys = int(queries * overlap)  # Only the flash kernel takes grouped heads.
    tensors = memory.column * (2 * queries + 2 * keys)  # Queries, keys, values and the output.
    saved = tensors + memory.column * mask_width + batch.tokens * attention.heads * FLOAT32
    temporary = tensors + (batch.tokens * queries * FLOAT32 if batch.on_gpu else 0)
    if varlen and batch.is_long and split.heads_per_rank > split.kv_heads_per_rank:
        temporary += 2 * memory.column * queries  # The keys' and the values' gradients, for each query head.
        if memory.column * queries > _MAX_32_BIT_BYTES:  # torch then sums them in pieces, into a float32 buffer.
            temporary += batch.tokens * keys * FLOAT32
    if batch.is_long and attention.gated:
        temporary += 2 * memory.column * queries  # The gate, which lies beside the queries, and its gradient.
    if batch.is_long and inputs[0].name == "query_key_value":  # Falcon's.
        # The values are a view of all three, and the gradient of the MLP that runs beside attention waits.
        saved += memory.column * queries if degree == 1 else 0
        temporary += memory.column * output.out_features
    memory.operation(saved, temporary)
    if attention.gated:
        memory.operation(memory.column * queries, 3 * memory.column * queries)
    in_one_piece = (varlen or not several) and not (masked and batch.packs) and not padded and degree == 1
    memory.linears(output, input_is_saved=in_one_piece and not attention.gated)
