"""How fast this machine multiplies matrices, and how many such operations a job cannot do without."""

import time
from typing import Any

import torch


def matmul_flops_per_second(dtype: str) -> float:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = 8192 if device == "cuda" else 2048
    matrix, best = torch.randn(size, size, device=device, dtype=getattr(torch, dtype)), float("inf")
    for _ in range(12):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best


def frozen_flops_per_token(shape: Any, labelled: float) -> float:
    """A Llama's frozen matrices, forward and backward: the blocks at each token, and the head at each label."""
    attention = 2 * shape.head_dim * (shape.num_attention_heads + shape.num_key_value_heads)
    blocks = shape.num_hidden_layers * shape.hidden_size * (attention + 3 * shape.intermediate_size)
    return float(4 * (blocks + labelled * shape.vocab_size * shape.hidden_size))
