"""A micro-batch: examples packed end to end without padding, as tensors on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from launcher.data.examples import Example, TokenSequence
from launcher.data.prefixes import PrefixTree, TokenIds

PrefixKeys = Callable[[TokenSequence], TokenIds]  # Returns what to compare in place of its ids, to share a prefix.


def content_keys(sequence: TokenSequence) -> TokenIds:
    """Return a sequence's ids, with each picture's placeholders replaced by numbers from its content."""
    return sequence.keys


def on_device(values: Sequence[int] | np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy integers to the device as int64. Only a copy from pinned memory lets the host run ahead of the GPU."""
    tensor = torch.from_numpy(np.asarray(values, np.int64))
    return (tensor.pin_memory() if torch.device(device).type == "cuda" else tensor).to(device, non_blocking=True)


@dataclass(frozen=True)
class PaddedBatch:
    """A batch with one sequence per row. It is padded on the right, so no real token of a causal model sees padding."""

    ids: torch.Tensor  # (sequences, tokens)
    attention_mask: torch.Tensor | None  # None if no row has padding.
    logit_indices: torch.Tensor  # (labels,): the token that predicts each label, as an index into the flattened rows.
    sequences: Sequence[TokenSequence]
    token_indices: Sequence[np.ndarray]  # For each sequence, where the flattened rows have its tokens.


class MicroBatch:
    """Sequences packed end to end. With `share`, a prefix that several of them have in common is there only once."""

    def __init__(
        self,
        examples: Sequence[Example],
        device: torch.device,
        *,
        share: bool = False,
        indices: Sequence[int] = (),
        keys: PrefixKeys = content_keys,
    ) -> None:
        self.examples = examples
        self.indices = list(indices)  # Each example's index in its dataset, by which a loss looks up its values.
        # A rank with no examples runs a dummy sequence, because FSDP needs all ranks in every forward pass.
        dummy = [TokenSequence(np.zeros(2, np.int32), np.array([False, True]))]
        self.sequences = sequences = [sequence for example in examples for sequence in example.sequences] or dummy
        # A sequence's last token is only ever a label, so it is not an input.
        tree = PrefixTree([keys(sequence)[:-1] for sequence in sequences], share=share)
        loss_mask = np.concatenate([sequence.loss_mask[1:] for sequence in sequences])
        logit_indices = np.concatenate(tree.token_indices)[loss_mask]
        self.label_counts = [int(sequence.loss_mask[1:].sum()) for sequence in sequences]
        self.lengths = tree.lengths
        self.paths = tree.paths
        self.token_indices = tree.token_indices  # For each sequence, where `ids` has its tokens.
        self.host_logit_indices = logit_indices
        self.ids = on_device(tree.flatten([sequence.ids[:-1] for sequence in sequences]), device)  # (tokens,)
        self.positions = on_device(tree.positions, device)  # (tokens,)
        self.labels = on_device(np.concatenate([sequence.ids[1:] for sequence in sequences])[loss_mask], device)
        self.logit_indices = on_device(logit_indices, device)  # (labels,): the token that predicts each label.
        self.output_indices = on_device(np.unique(logit_indices), device)  # The tokens whose output is used at all.

    def padded(self) -> PaddedBatch:
        """Return the same sequences and labels, padded, for a model that cannot be packed."""
        lengths = np.array([len(sequence.ids) - 1 for sequence in self.sequences])
        is_token = np.arange(lengths.max()) < lengths[:, None]
        ids = np.zeros(is_token.shape, np.int64)
        ids[is_token] = np.concatenate([sequence.ids[:-1] for sequence in self.sequences])
        predicts_label = np.zeros_like(is_token)
        predicts_label[is_token] = np.concatenate([sequence.loss_mask[1:] for sequence in self.sequences])
        device = self.ids.device
        attention_mask = None if is_token.all() else on_device(is_token, device)
        logit_indices = on_device(np.flatnonzero(predicts_label), device)
        token_indices = [row * lengths.max() + np.arange(length) for row, length in enumerate(lengths)]
        return PaddedBatch(on_device(ids, device), attention_mask, logit_indices, self.sequences, token_indices)
