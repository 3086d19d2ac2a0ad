"""The parts of a model that need other ranks' tokens under context parallelism: attention, and the losses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad

from launcher.planning.context_parallel import HeadSplit
from launcher.training.batching.token_shard import TokenShard
from launcher.training.distributed.context_parallel import ContextParallelGroup
from launcher.training.model.attention import PackedAttention
from launcher.training.model.lm_head import HeadOutput, TokenLoss


def _with_zero_heads(values: torch.Tensor, split: HeadSplit) -> torch.Tensor:
    """Pad each KV head's query heads, in a (tokens, heads, head size) tensor."""
    if split.padded_group_size == split.group_size:
        return values
    groups = values.unflatten(1, (split.kv_heads, split.group_size))
    return pad(groups, (0, 0, 0, split.padded_group_size - split.group_size)).flatten(1, 2)


def _without_zero_heads(values: torch.Tensor, split: HeadSplit) -> torch.Tensor:
    if split.padded_group_size == split.group_size:
        return values
    return values.unflatten(1, (split.kv_heads, split.padded_group_size))[:, :, : split.group_size].flatten(1, 2)


class UlyssesAttention:
    """An `AttentionFunction` that trades some tokens of all heads for all tokens of some heads, and back.

    In between it runs the whole micro-batch's packed attention. See DeepSpeed Ulysses, arXiv 2309.14509.
    """

    def __init__(self, attention: PackedAttention, shard: TokenShard) -> None:
        self._attention = attention
        self._shard = shard
        self._group = shard.group

    def positions(self, device: torch.device) -> torch.Tensor:
        return self._shard.positions

    def in_chunks(self, size: int) -> "UlyssesAttention":
        return UlyssesAttention(self._attention.in_chunks(size), self._shard)

    def _to_own_heads(self, values: torch.Tensor) -> torch.Tensor:
        """Turn (own tokens, heads, head size) into (1, own heads, tokens, head size)."""
        by_rank = values.unflatten(1, (self._group.size, -1)).transpose(0, 1)
        return self._group.all_to_all(by_rank).flatten(0, 1).transpose(0, 1)[None]

    def _to_own_tokens(self, values: torch.Tensor) -> torch.Tensor:
        """Turn (1, tokens, own heads, head size) into (own tokens, heads, head size)."""
        by_rank = values.squeeze(0).unflatten(0, (self._group.size, -1))
        return self._group.all_to_all(by_rank).transpose(0, 1).flatten(1, 2)

    def __call__(
        self,
        layer: nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        *,
        sinks: torch.Tensor | None,
        **options: Any,
    ) -> torch.Tensor:
        split = HeadSplit(query.shape[1], key.shape[1], self._group.size)
        query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
        query = _with_zero_heads(query, split)
        if split.kv_copies > 1:
            key, value = (each.repeat_interleave(split.kv_copies, dim=1) for each in (key, value))
        if sinks is not None:
            sinks = _with_zero_heads(sinks.view(1, -1, 1), split).view(self._group.size, -1)[self._group.rank]
        query, key, value = map(self._to_own_heads, (query, key, value))
        output = self._attention(layer, query, key, value, sinks=sinks, **options)
        return _without_zero_heads(self._to_own_tokens(output), split)[None]


@dataclass(frozen=True)
class ShardedHeadOutput:
    """The LM head's output, of which each rank computes a range of the labels.

    To a loss function it is the whole micro-batch's. Each rank gets the whole loss, with its own labels' gradient.
    """

    own: HeadOutput
    own_labels: slice
    label_count: int
    group: ContextParallelGroup
    device: torch.device

    def gather(self, own_values: torch.Tensor) -> torch.Tensor:
        """Join each rank's (own labels, ...) values into (labels, ...), with no gradient."""
        values = own_values.new_zeros(self.label_count, *own_values.shape[1:])
        values[self.own_labels] = own_values.detach()
        return self.group.sum(values)

    def loss(self, token_loss: TokenLoss) -> torch.Tensor:
        """Call `token_loss` on this rank's labels, and then on the others', so that it can record all of them."""
        start, stop = self.own_labels.start, self.own_labels.stop
        own_log_probs = torch.empty(stop - start, device=self.device)

        def own_loss(log_probs: torch.Tensor, chunk: slice) -> torch.Tensor:
            own_log_probs[chunk] = log_probs.detach()
            first = start + (chunk.start or 0)
            return token_loss(log_probs, slice(first, first + len(log_probs)))

        total = self.own.loss(own_loss)
        log_probs = self.gather(own_log_probs)
        for others in (slice(0, start), slice(stop, self.label_count)):
            if others.start < others.stop:
                total = total + token_loss(log_probs[others], others).sum().detach()
        return total


def load_balancing_loss(router_logits: Sequence[torch.Tensor], top_k: int, shard: TokenShard) -> torch.Tensor:
    """Return transformers' auxiliary loss over all ranks' tokens, from each layer's (own tokens, experts) logits."""
    experts = router_logits[0].shape[-1]
    counts = router_logits[0].new_zeros(experts, dtype=torch.int64)
    probability_sums = router_logits[0].new_zeros(experts, dtype=torch.float32)
    for logits in router_logits:
        probabilities = logits[: len(shard.tokens)].softmax(dim=-1)
        chosen = probabilities.topk(top_k, dim=-1).indices.flatten()
        counts.scatter_add_(0, chosen, torch.ones_like(chosen))
        probability_sums = probability_sums + probabilities.float().sum(dim=0)
    sums = shard.group.sum(torch.stack([counts.float(), probability_sums]))
    token_shares, mean_probabilities = sums / (len(router_logits) * shard.total_tokens)
    return experts * (token_shares.detach() * mean_probabilities).sum()
