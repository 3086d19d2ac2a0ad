"""The labels' log-probabilities themselves, as reference models, evaluation and DPO need them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray

from launcher.data.examples import Dataset
from launcher.training.batching.micro_batch import MicroBatch
from launcher.training.model.context_parallel import ShardedHeadOutput
from launcher.training.model.lm_head import ChunkedHeadOutput, HeadOutput, PlainHeadOutput

PerLabel = dict[int, NDArray[np.float32]]  # By an example's index, a value for each of its labels.


def at_temperature(output: HeadOutput, temperature: float) -> HeadOutput:
    """Return the output with its logits divided by `temperature`."""
    if temperature == 1:
        return output
    if isinstance(output, ShardedHeadOutput):
        return replace(output, own=at_temperature(output.own, temperature))
    if isinstance(output, PlainHeadOutput):
        return replace(output, logits=output.logits.float() / temperature)
    assert isinstance(output, ChunkedHeadOutput)
    # c tanh(x / c) / T is the same cap with both x and c divided by T.
    soft_cap = output.soft_cap / temperature if output.soft_cap else None
    return replace(output, hidden=output.hidden / temperature, soft_cap=soft_cap)


def _log_probs_and_sum(output: HeadOutput) -> tuple[torch.Tensor, torch.Tensor]:
    chunks = []

    def record(log_probs: torch.Tensor, _: slice) -> torch.Tensor:
        chunks.append(log_probs.detach())
        return log_probs

    total = output.loss(record)
    return torch.cat(chunks) if chunks else total.new_zeros(0), total  # A rank may have none of the labels.


def label_log_probs(output: HeadOutput) -> torch.Tensor:
    """Return the log-probabilities as (labels,), with no gradient."""
    if isinstance(output, ShardedHeadOutput):
        return output.gather(label_log_probs(output.own))
    with torch.no_grad():
        return _log_probs_and_sum(output)[0]


def _log_probs_for_weighting(output: HeadOutput) -> tuple[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]]:
    """Return the log-probabilities, and a function from a weight per label to a scalar with their weighted gradient.

    A frozen LM head runs once, because each label's gradient can be scaled later. A trainable one runs a second time.
    """
    if isinstance(output, ShardedHeadOutput):
        own_log_probs, own_weighted_sum = _log_probs_for_weighting(output.own)
        return output.gather(own_log_probs), lambda weights: own_weighted_sum(weights[output.own_labels])
    if not (isinstance(output, ChunkedHeadOutput) and torch.is_grad_enabled() and output.is_frozen):
        return label_log_probs(output), lambda weights: output.loss(lambda values, chunk: values * weights[chunk])
    detached = replace(output, hidden=output.hidden.detach().requires_grad_())
    log_probs, total = _log_probs_and_sum(detached)
    (hidden_grad,) = torch.autograd.grad(total, detached.hidden)  # (labels, hidden size)
    return log_probs, lambda weights: (output.hidden * (hidden_grad * weights[:, None])).sum()


def sequence_loss(
    output: HeadOutput, batch: MicroBatch, loss_of: Callable[[torch.Tensor], torch.Tensor]
) -> torch.Tensor:
    """Return `loss_of` the sequences' summed log-probabilities, with a gradient that reaches the model.

    `loss_of` gets (sequences,) in float64 on the CPU, and returns a scalar. A pair's chosen sequence comes first.
    """
    counts = batch.label_counts
    # A token's weight in the gradient depends on whole sequences, so all log-probabilities come first.
    token_log_probs, weighted_sum = _log_probs_for_weighting(output)  # (labels,)
    sequence_log_probs = torch.stack([each.sum() for each in token_log_probs.cpu().double().split(counts)])
    with torch.enable_grad():
        total = loss_of(sequence_log_probs.requires_grad_())
    loss = total.detach().float().to(batch.labels.device)
    if not torch.is_grad_enabled():
        return loss
    (sequence_weights,) = torch.autograd.grad(total, sequence_log_probs)
    surrogate = weighted_sum(sequence_weights.repeat_interleave(torch.tensor(counts)).float().to(loss.device))
    return loss + (surrogate - surrogate.detach())  # The value of the loss, and the gradient of the surrogate.


def split_by_example(values: torch.Tensor, batch: MicroBatch) -> PerLabel:
    """Split a (labels, ...) tensor among the batch's examples, and move it to the host."""
    per_example = len(batch.examples[0].sequences)
    ends = np.cumsum(batch.label_counts)[per_example - 1 :: per_example]
    return dict(zip(batch.indices, np.split(values.cpu().numpy(), ends[:-1]), strict=True))


@dataclass
class LogProbCollector:
    """An objective for forward passes only. It records the log-probabilities of each example's labels."""

    temperature: float = 1.0
    log_probs: PerLabel = field(default_factory=dict)

    def loss(self, output: HeadOutput, batch: MicroBatch) -> torch.Tensor:
        log_probs = label_log_probs(at_temperature(output, self.temperature))
        self.log_probs |= split_by_example(log_probs, batch)
        return -log_probs.sum()

    def denominator(self, dataset: Dataset, indices: Sequence[int]) -> float:
        return 1.0
