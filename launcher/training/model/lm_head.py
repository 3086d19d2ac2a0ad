"""The LM head's output: the labels' log-probabilities and losses over them, without ever holding all the logits."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.functional import linear

from launcher.training.model.fused.cross_entropy import label_log_probs, logits_gradient

# It takes the log-probabilities of some labels, and which slice of all labels they are. It returns a loss per label.
# Each label is in one call, and the calls may come in any order.
TokenLoss = Callable[[torch.Tensor, slice], torch.Tensor]
# It takes the logits of some labels before any soft cap, which slice of all labels they are, and whether a gradient is
# needed. It returns their summed loss, and its gradient with respect to the logits, which it may overwrite.
LogitsLoss = Callable[[torch.Tensor, slice, bool], tuple[torch.Tensor, torch.Tensor | None]]


class HeadOutput(Protocol):
    """What the model hands to a loss function."""

    def loss(self, token_loss: TokenLoss) -> torch.Tensor:
        """Return the sum of `token_loss` over the labels. It is differentiable."""


@dataclass(frozen=True)
class PlainHeadOutput:
    """The model's own logits, for an architecture whose LM head we do not know."""

    logits: torch.Tensor  # (labels, vocabulary)
    labels: torch.Tensor  # (labels,)

    def loss(self, token_loss: TokenLoss) -> torch.Tensor:
        log_probs = self.logits.float().log_softmax(dim=-1).gather(1, self.labels[:, None])[:, 0]
        return token_loss(log_probs, slice(None)).sum()


def _refuse_second_backward(_: torch.Tensor) -> None:
    raise TypeError(
        "A loss was built from log-probabilities that were kept outside `token_loss`, so no gradient would reach the "
        "model. For a loss over whole sequences, use `sequence_loss`."
    )


def _loss_and_gradient(
    log_probs: torch.Tensor, chunk: slice, token_loss: TokenLoss, needs_grad: bool
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return a chunk's loss, and its gradient with respect to the (labels, 1) log-probabilities."""
    with torch.enable_grad():
        loss = token_loss(log_probs.requires_grad_()[:, 0], chunk).sum()
    if not needs_grad:
        return loss.detach(), None
    (log_probs_grad,) = torch.autograd.grad(loss, log_probs)
    log_probs.register_hook(_refuse_second_backward)
    return loss.detach(), log_probs_grad


@dataclass(frozen=True)
class ChunkedHeadOutput:
    """The LM head's input and weight, from which logits are computed `chunk_tokens` labels at a time."""

    hidden: torch.Tensor  # (labels, hidden size)
    weight: torch.Tensor  # (vocabulary, hidden size)
    labels: torch.Tensor  # (labels,)
    soft_cap: float | None
    chunk_tokens: int
    dtype: torch.dtype
    fused: bool = field(default=False, kw_only=True)  # Run eagerly, the fused form would be the slower one.

    def loss(self, token_loss: TokenLoss) -> torch.Tensor:
        return self.logits_loss(
            lambda logits, chunk, needs_grad: self.chunk_loss(logits, chunk, token_loss, needs_grad)
        )

    def logits_loss(self, loss: LogitsLoss) -> torch.Tensor:
        """Return the sum over the chunks of a loss that needs the whole vocabulary. It is differentiable."""
        return _ChunkedLoss.apply(self, loss, torch.is_grad_enabled(), self.hidden, self.weight)

    @property
    def is_frozen(self) -> bool:
        """Whether only the hidden states get a gradient."""
        return not self.weight.requires_grad

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Return the logits of some of the hidden states, before any soft cap."""
        return linear(hidden.to(self.dtype), self.weight.to(self.dtype))

    def chunk_loss(
        self, logits: torch.Tensor, chunk: slice, token_loss: TokenLoss, needs_grad: bool
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return one chunk's loss, and its gradient with respect to the chunk's logits. Those may be overwritten."""
        labels = self.labels[chunk, None]
        if self.fused:
            log_probs, log_sum_exp = label_log_probs(logits, labels, self.soft_cap)
            loss, log_probs_grad = _loss_and_gradient(log_probs, chunk, token_loss, needs_grad)
            if log_probs_grad is None:
                return loss, None
            return loss, logits_gradient(logits, labels, log_sum_exp, log_probs_grad.contiguous(), self.soft_cap)
        logits = logits.float()
        cap_derivative = None
        if self.soft_cap:
            cap_derivative = 1 - logits.div_(self.soft_cap).tanh_().square()
            logits.mul_(self.soft_cap)
        all_log_probs = logits.log_softmax(dim=-1)
        del logits
        loss, log_probs_grad = _loss_and_gradient(all_log_probs.gather(1, labels), chunk, token_loss, needs_grad)
        if log_probs_grad is None:
            return loss, None
        logits_grad = all_log_probs.exp_().mul_(-log_probs_grad).scatter_add_(1, labels, log_probs_grad)
        if cap_derivative is not None:
            logits_grad.mul_(cap_derivative)
        return loss, logits_grad.to(self.dtype)


class _ChunkedLoss(torch.autograd.Function):
    """Computes each chunk's gradient in the forward pass, so that its logits are neither kept nor recomputed."""

    @staticmethod
    def forward(
        ctx: Any,
        head: ChunkedHeadOutput,
        loss: LogitsLoss,
        needs_grad: bool,
        hidden: torch.Tensor,
        weight: torch.Tensor,
    ) -> torch.Tensor:
        hidden_grad = torch.empty_like(hidden) if needs_grad else None
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if needs_grad and weight.requires_grad else None
        cast_weight = weight.to(head.dtype)
        total = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(hidden), head.chunk_tokens):
            chunk = slice(start, start + head.chunk_tokens)
            chunk_loss, logits_grad = loss(linear(hidden[chunk].to(head.dtype), cast_weight), chunk, needs_grad)
            total += chunk_loss
            if logits_grad is not None and hidden_grad is not None:
                hidden_grad[chunk] = logits_grad @ cast_weight
                if weight_grad is not None:
                    weight_grad += logits_grad.T @ hidden[chunk].to(head.dtype)
            del logits_grad
        ctx.gradients = hidden_grad, None if weight_grad is None else weight_grad.to(weight.dtype)
        return total

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = ctx.gradients
        ctx.gradients = None
        scale = output_grads[0].view(1)  # With no dimension, it would first be rounded to the gradient's dtype.
        return None, None, None, *(None if each is None else each.mul_(scale) for each in gradients)


@dataclass(frozen=True)
class AdaptedHeadOutput(ChunkedHeadOutput):
    """The input of an LM head that has LoRA or trainable tokens. The layer itself computes each chunk's logits."""

    layer: nn.Module

    @property
    def is_frozen(self) -> bool:
        return False

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        with torch.autocast(hidden.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            return self.layer(hidden.to(self.dtype))

    def logits_loss(self, loss: LogitsLoss) -> torch.Tensor:
        trainable = [weight for weight in self.layer.parameters() if weight.requires_grad]
        return _AdaptedChunkedLoss.apply(self, loss, torch.is_grad_enabled(), self.hidden, *trainable)


class _AdaptedChunkedLoss(_ChunkedLoss):
    """Like `_ChunkedLoss`, but autograd takes each chunk's gradient from the logits back through the layer."""

    @staticmethod
    def forward(
        ctx: Any, head: ChunkedHeadOutput, loss: LogitsLoss, needs_grad: bool, hidden: torch.Tensor, *weights: Any
    ) -> torch.Tensor:
        hidden_grad = torch.empty_like(hidden)
        weight_grads = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights if needs_grad]
        total = hidden.new_zeros((), dtype=torch.float32)
        for start in range(0, len(hidden), head.chunk_tokens):
            chunk = slice(start, start + head.chunk_tokens)
            with torch.set_grad_enabled(needs_grad):
                inputs = hidden.detach()[chunk].requires_grad_(needs_grad)
                logits = head.logits(inputs)
            chunk_loss, logits_grad = loss(logits.detach(), chunk, needs_grad)
            total += chunk_loss
            if logits_grad is not None:
                hidden_grad[chunk], *chunk_grads = torch.autograd.grad(logits, [inputs, *weights], logits_grad)
                for weight_grad, chunk_grad in zip(weight_grads, chunk_grads, strict=True):
                    weight_grad += chunk_grad
            del logits, logits_grad
        ctx.gradients = hidden_grad, *weight_grads
        return total
