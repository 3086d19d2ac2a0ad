"""A divergence between two models' next-token distributions, computed from their LM heads one chunk at a time."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from launcher.recipe.schema.techniques.distill import Divergence
from launcher.training.model.compiling import Compiled
from launcher.training.model.lm_head import ChunkedHeadOutput, HeadOutput, LogitsLoss, PlainHeadOutput

# Uncompiled, the loss holds up to eight float32 tensors as wide as the vocabulary. So it takes a chunk in this many
# parts, and they add up to about one float32 chunk.
_EAGER_PARTS = 8
_CPU_ROWS = 8  # Few enough to stay in the cache.
_PLAIN_CHUNK_TOKENS = 256


@dataclass(frozen=True)
class DivergenceSettings:
    """A label's loss is `weight` times the divergence, plus `cross_entropy_weight` times its cross-entropy."""

    kind: Divergence = "forward_kl"
    temperature: float = 1.0  # The cross-entropy has none.
    jsd_beta: float = 0.5
    weight: float = 1.0
    cross_entropy_weight: float = 0.0
    vocabulary: int | None = None  # The divergence compares only the first so many tokens. None is all.


def _capped(logits: torch.Tensor, soft_cap: float | None) -> torch.Tensor:
    return torch.tanh(logits.float() / soft_cap) * soft_cap if soft_cap else logits.float()


def _log_probs(logits: torch.Tensor, settings: DivergenceSettings) -> torch.Tensor:
    compared = logits[:, : settings.vocabulary]
    return (compared if settings.temperature == 1 else compared / settings.temperature).log_softmax(dim=1)


def _divergence_and_gradient(
    student: torch.Tensor, teacher: torch.Tensor, settings: DivergenceSettings
) -> tuple[torch.Tensor, torch.Tensor]:
    """From log-probabilities, return each row's divergence and its gradient with respect to the student's logits."""
    if settings.kind == "forward_kl":
        teacher_probs = teacher.exp()
        return (teacher_probs * (teacher - student)).sum(dim=1), student.exp() - teacher_probs
    student_probs = student.exp()
    beta = settings.jsd_beta
    target = teacher
    if settings.kind == "jsd":
        target = torch.logaddexp(student + math.log(1 - beta), teacher + math.log(beta))
    log_ratio = student - target
    reverse_kl = (student_probs * log_ratio).sum(dim=1)
    gradient = student_probs * (log_ratio - reverse_kl[:, None])
    if settings.kind == "reverse_kl":
        return reverse_kl, gradient
    # The two terms' gradients through the mixture add up to a constant, which the softmax removes.
    forward_kl = (teacher.exp() * (teacher - target)).sum(dim=1)
    return beta * forward_kl + (1 - beta) * reverse_kl, gradient * (1 - beta)


def _loss_of_rows(
    logits: torch.Tensor,
    teacher_logits: torch.Tensor,
    labels: torch.Tensor,
    soft_cap: float | None,
    teacher_soft_cap: float | None,
    settings: DivergenceSettings,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return each row's divergence and cross-entropy, and the loss's gradient. `labels` is (rows, 1)."""
    capped = _capped(logits, soft_cap)
    student = _log_probs(capped, settings)
    teacher = _log_probs(_capped(teacher_logits, teacher_soft_cap), settings)
    divergence, gradient = _divergence_and_gradient(student, teacher, settings)
    if settings.weight != settings.temperature:
        gradient = gradient * (settings.weight / settings.temperature)
    is_whole = student.shape == logits.shape
    if not is_whole:
        gradient = torch.nn.functional.pad(gradient, (0, logits.shape[1] - student.shape[1]))
    log_probs = student if is_whole and settings.temperature == 1 else capped.log_softmax(dim=1)
    if settings.cross_entropy_weight:
        is_label = torch.arange(logits.shape[1], device=logits.device) == labels
        gradient = gradient + (log_probs.exp() - is_label.float()) * settings.cross_entropy_weight
    if soft_cap:
        gradient = gradient * (1 - (capped / soft_cap).square())
    return divergence, -log_probs.gather(1, labels)[:, 0], gradient.to(logits.dtype)


_fused_loss_of_rows = Compiled(_loss_of_rows, split_reductions=False)


class _LossOfPlainLogits(torch.autograd.Function):
    """`ChunkedHeadOutput.logits_loss` for a model's own logits."""

    @staticmethod
    def forward(ctx: Any, loss: LogitsLoss, needs_grad: bool, logits: torch.Tensor) -> torch.Tensor:
        ctx.gradient = logits.clone()
        total = logits.new_zeros((), dtype=torch.float32)
        for start in range(0, len(logits), _PLAIN_CHUNK_TOKENS):
            chunk = slice(start, start + _PLAIN_CHUNK_TOKENS)
            total += loss(ctx.gradient[chunk], chunk, needs_grad)[0]  # It overwrites them with their gradient.
        return total

    @staticmethod
    def backward(ctx: Any, *output_grads: torch.Tensor) -> tuple[None, None, torch.Tensor]:
        gradient = ctx.gradient
        ctx.gradient = None
        return None, None, gradient.mul_(output_grads[0].view(1))


def _logits_of(output: HeadOutput, chunk: slice) -> torch.Tensor:
    if isinstance(output, PlainHeadOutput):
        return output.logits[chunk]
    assert isinstance(output, ChunkedHeadOutput)
    return output.logits(output.hidden[chunk])


def _soft_cap_of(output: HeadOutput) -> float | None:
    return output.soft_cap if isinstance(output, ChunkedHeadOutput) else None  # A model's own logits have it already.


def divergence_loss(
    student: HeadOutput, teacher: HeadOutput, settings: DivergenceSettings
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the differentiable loss, and the unweighted divergence and cross-entropy as (2,). All are sums."""
    assert isinstance(student, ChunkedHeadOutput | PlainHeadOutput)
    sums = torch.zeros(2, device=student.labels.device)
    is_fused = isinstance(student, ChunkedHeadOutput) and student.fused
    loss_of_rows = _fused_loss_of_rows if is_fused else _loss_of_rows
    soft_caps = (_soft_cap_of(student), _soft_cap_of(teacher))

    def loss_of_chunk(logits: torch.Tensor, chunk: slice, needs_grad: bool) -> tuple[torch.Tensor, torch.Tensor | None]:
        rows = len(logits)
        if not is_fused:
            rows = math.ceil(rows / _EAGER_PARTS) if logits.is_cuda else _CPU_ROWS
        tensors = (logits, _logits_of(teacher, chunk), student.labels[chunk, None])
        values = []
        for own, of_teacher, labels in zip(*(tensor.split(rows) for tensor in tensors), strict=True):
            divergence, cross_entropy, gradient = loss_of_rows(own, of_teacher, labels, *soft_caps, settings)
            values.append(torch.stack([divergence, cross_entropy]))
            if is_fused:
                logits = gradient
            else:
                own.copy_(gradient)
        of_chunk = torch.cat(values, dim=1).sum(dim=1)
        sums.add_(of_chunk)
        loss = settings.weight * of_chunk[0] + settings.cross_entropy_weight * of_chunk[1]
        return loss, logits if needs_grad else None

    if isinstance(student, ChunkedHeadOutput):
        return student.logits_loss(loss_of_chunk), sums
    return _LossOfPlainLogits.apply(loss_of_chunk, torch.is_grad_enabled(), student.logits), sums
