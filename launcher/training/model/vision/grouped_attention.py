"""Attention in which each group of queries has its own keys: those of a picture, or those that a picture sees."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from launcher.training.batching.micro_batch import on_device
from launcher.training.model.attention import repeated_unless_flash


class GroupedAttention:
    """`queries` and `keys` have each group's token indices. No query is in two groups."""

    def __init__(self, queries: Sequence[np.ndarray], keys: Sequence[np.ndarray], device: torch.device) -> None:
        self._query_counts = [len(each) for each in queries]
        self._key_counts = [len(each) for each in keys]
        self._queries = on_device(np.concatenate(queries), device)
        self._keys = on_device(np.concatenate(keys), device)

    def overwrite(
        self, output: torch.Tensor, tensors: Sequence[torch.Tensor], window: int | None, **options: Any
    ) -> torch.Tensor:
        """Return `output`, (1, tokens, heads, head size), with the rows of the groups' queries replaced.

        `tensors` are the queries, keys and values, as (1, heads, tokens, head size). With a `window`, a group's
        queries are its last keys, and each sees the keys after it and only `window - 1` before it.
        """
        query, key, value = tensors
        queries = query.index_select(2, self._queries).split(self._query_counts, dim=2)
        keys, values = (each.index_select(2, self._keys).split(self._key_counts, dim=2) for each in (key, value))
        parts = [_attend(*group, window, **options) for group in zip(queries, keys, values, strict=True)]
        return output.index_copy(1, self._queries, torch.cat(parts, dim=1).to(output.dtype))


def _attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int | None, **options: Any
) -> torch.Tensor:
    mask = None
    if window and key.shape[2] > window:
        positions = torch.arange(key.shape[2], device=key.device)
        mask = positions > positions[-query.shape[2] :, None] - window
    key, value = repeated_unless_flash(query, key, value, mask)
    return scaled_dot_product_attention(query, key, value, mask, enable_gqa=True, **options).transpose(1, 2)
