"""One rank's part of a micro-batch under context parallelism. All slicing of tokens and labels is here."""

import math

import numpy as np
import torch

from launcher.training.batching.micro_batch import MicroBatch, on_device
from launcher.training.distributed.context_parallel import ContextParallelGroup


class TokenShard:
    """An equal, contiguous range of the packed tokens for the layers, and one of the labels for the LM head.

    If the degree does not divide the tokens, padding is added at the end. It is a sequence of its own, with no label.
    """

    def __init__(self, batch: MicroBatch, group: ContextParallelGroup) -> None:
        self.group = group
        self.total_tokens = len(batch.ids)
        self._size = math.ceil(self.total_tokens / group.size)
        start = group.rank * self._size
        self.tokens = range(self.total_tokens)[start : start + self._size]  # Without the padding, so it may be empty.
        self.ids = self.own_values(batch.ids)
        self.positions = self.own_values(batch.positions)

        # Of the whole micro-batch with its padding, as attention sees it.
        padding = np.arange(self.total_tokens, self._size * group.size)
        self.lengths = [*batch.lengths, len(padding)] if len(padding) else batch.lengths
        self.paths = [*batch.paths, padding] if len(padding) else batch.paths

        label_count = len(batch.labels)
        labels_per_rank = max(1, math.ceil(label_count / group.size))
        own_labels = range(label_count)[group.rank * labels_per_rank : (group.rank + 1) * labels_per_rank]
        self.labels = slice(own_labels.start, own_labels.stop)

        device = batch.ids.device
        sources = batch.host_logit_indices // self._size  # For each label, the rank whose token predicts it.
        sent_labels = np.flatnonzero(sources == group.rank)
        sent_tokens = batch.host_logit_indices[sent_labels] - start
        self.logit_indices = on_device(sent_tokens, device)  # Among its own tokens, for each label that they predict.
        self._send_counts = np.bincount(sent_labels // labels_per_rank, minlength=group.size).tolist()
        own_sources = sources[self.labels]
        self._receive_counts = np.bincount(own_sources, minlength=group.size).tolist()
        self._label_order = None
        if (np.diff(own_sources) < 0).any():  # Shared prefixes put the tokens in another order than their labels.
            self._label_order = on_device(np.argsort(np.argsort(own_sources, kind="stable")), device)
        # At least one, so that the last MLP never gets an empty input.
        self.output_indices = on_device(np.unique(sent_tokens) if len(sent_tokens) else [0], device)

    def own_values(self, per_token: torch.Tensor) -> torch.Tensor:
        """Return this rank's rows of a (tokens, ...) tensor of the whole micro-batch, with zeros for the padding."""
        own = per_token[self.tokens.start : self.tokens.stop]
        return torch.cat([own, own.new_zeros(self._size - len(own), *own.shape[1:])])

    def to_own_labels(self, rows: torch.Tensor) -> torch.Tensor:
        """Exchange the ranks' outputs at their `logit_indices` for those that predict each rank's own labels."""
        received = self.group.all_to_all(rows, self._send_counts, self._receive_counts)
        return received if self._label_order is None else received.index_select(0, self._label_order)
