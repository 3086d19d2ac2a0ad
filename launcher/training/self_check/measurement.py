"""Run one forward and backward pass, and compare it with the plain one within a tolerance that follows the noise."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from launcher.data.examples import Example
from launcher.recipe.schema.model import Tuning
from launcher.recipe.schema.optimizations import Optimization
from launcher.training.batching.micro_batch import MicroBatch
from launcher.training.distributed.mesh import Mesh
from launcher.training.distributed.sharding import local_shard
from launcher.training.model.lm_head import HeadOutput
from launcher.training.model.wrapper import ModelWrapper
from launcher.training.model_runner import ModelRunner
from launcher.training.self_check.plain_experts import room_for_plain_experts

_SKETCH_SIZE = 1021  # A prime, so that no column of a weight always lands in the same place.
_ADAPTER_STRENGTH = 0.05  # What the temporary adapters add to a layer's output, for inputs of size 1.
_MAX_CHUNK_TOKENS = 64  # So that a sample's loss takes several chunks and its MLPs several tiles, as in a step.
_RANDOM_RATE = re.compile(r"\w*(dropout|drop_?rate|pdrop|layerdrop|jitter_noise)\w*")
_STARTS_AT_ZERO = re.compile(r"\.lora_(B|embedding_A)\.")  # In the embeddings, A and B have swapped roles.
NOISE_MULTIPLE = 4.0  # docs/reference/self-check.md has the margins on both sides of it.
_MIN_ERROR = 1e-4  # Kernels in float32 can differ by more than their rounding, and no error this small matters.
_MIN_GRADIENT_SHARE = 0.01  # Of the global gradient norm. A smaller gradient may be nothing but rounding.


class OutOfMemory(Exception):
    """A micro-batch of the self-check did not fit on some rank. It is raised on all ranks together."""


@dataclass(frozen=True)
class Measurement:
    """The result of one forward and backward pass, on the host."""

    log_probs: torch.Tensor  # (labels,)
    # For each kind of weight, such as every layer's q_proj.lora_A: a sketch of this rank's gradient shards.
    gradients: dict[str, torch.Tensor]

    def is_finite(self) -> bool:
        return all(bool(values.isfinite().all()) for values in (self.log_probs, *self.gradients.values()))


def _sketch(gradient: torch.Tensor, signs: torch.Tensor) -> torch.Tensor:
    """Fold a gradient into a short vector, by adding up its pieces with random signs.

    Two sketches are about as far apart as their gradients, so no gradient has to be kept while the next is made.
    """
    values = gradient.flatten().float()
    pieces = len(values) // _SKETCH_SIZE
    head, rest = values.tensor_split([pieces * _SKETCH_SIZE])
    sketch = signs[:pieces].to(values.device) @ head.view(pieces, _SKETCH_SIZE)
    sketch[: len(rest)] += rest
    return sketch


def sketch_gradients(weights: Mapping[str, nn.Parameter]) -> dict[str, torch.Tensor]:
    """Sketch each gradient, and join the sketches of weights whose names differ only by a layer's number."""
    max_pieces = max(local_shard(weight).numel() for weight in weights.values()) // _SKETCH_SIZE
    signs = torch.randint(2, (max_pieces,), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    by_kind = defaultdict(list)
    for name, weight in weights.items():
        gradient = local_shard(weight).new_zeros(0) if weight.grad is None else local_shard(weight.grad)
        by_kind[re.sub(r"\.\d+\.", ".", name)].append(_sketch(gradient, signs))
    return {kind: torch.cat(sketches).cpu().double() for kind, sketches in by_kind.items()}


@contextmanager
def nonzero_adapters(model: ModelWrapper, tuning: Tuning) -> Iterator[None]:
    """Give each LoRA B that is zero small random values within the block. With B at zero, A would get no gradient."""
    weights = model.trainable_parameters()
    zeros = [weight for name, weight in weights.items() if _STARTS_AT_ZERO.search(name)]
    zeros = [weight for weight in zeros if not local_shard(weight).any()]
    generator = torch.Generator().manual_seed(0)
    std = _ADAPTER_STRENGTH * math.sqrt(tuning.rank) / tuning.alpha  # The adapter is scaled by alpha / rank.
    try:
        for weight in zeros:
            local_shard(weight).copy_(torch.randn(local_shard(weight).shape, generator=generator) * std)
        yield
    finally:
        for weight in zeros:
            local_shard(weight).zero_()


@contextmanager
def _perturbed_embeddings(model: ModelWrapper) -> Iterator[None]:
    """Move the input embeddings by about one rounding error, so that every later operation rounds differently."""
    epsilon = torch.finfo(model.dtype).eps

    def perturb(_module: nn.Module, _inputs: object, embeddings: torch.Tensor) -> torch.Tensor:
        noise = torch.empty(embeddings.shape).uniform_(-epsilon, epsilon, generator=torch.Generator().manual_seed(0))
        return (embeddings * (1 + noise.to(embeddings.device))).to(embeddings.dtype)

    with model.network.get_input_embeddings().register_forward_hook(perturb):
        yield


def _random_rates(network: nn.Module) -> list[tuple[object, str, float]]:
    """Find each rate of dropout or router jitter, with its owner and name. Some modules read theirs from the config."""
    modules = list(network.modules())
    configs = {id(module.config): module.config for module in modules if hasattr(module, "config")}
    rates: list[tuple[object, str, float]] = [(each, "p", each.p) for each in modules if isinstance(each, nn.Dropout)]
    for owner in (*modules, *configs.values()):
        for name, value in vars(owner).items():
            if isinstance(value, float) and _RANDOM_RATE.fullmatch(name):
                rates.append((owner, name, value))
    return rates


@contextmanager
def _deterministic_training_mode(model: ModelWrapper) -> Iterator[None]:
    """Put the model in training mode with nothing random in it. In eval mode, it would run other code than a step."""
    rates = _random_rates(model.network)
    chunk_tokens = model.chunk_tokens
    tile_tokens = model.tiling.tile_tokens
    model.train()
    model.training = False  # For the root alone, which then leaves out the router's auxiliary loss.
    model.chunk_tokens = min(chunk_tokens, _MAX_CHUNK_TOKENS)
    model.tiling.tile_tokens = min(tile_tokens, _MAX_CHUNK_TOKENS)
    for owner, name, _ in rates:
        setattr(owner, name, 0.0)
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            yield
    finally:
        for owner, name, rate in rates:
            setattr(owner, name, rate)
        model.chunk_tokens = chunk_tokens
        model.tiling.tile_tokens = tile_tokens
        model.train()


def measure(
    runner: ModelRunner, examples: Sequence[Example], optimizations: Collection[Optimization], *, perturb: bool = False
) -> Measurement:
    """Run the examples as one micro-batch with just these optimizations, on all ranks. Raises OutOfMemory."""
    model = runner.model
    mesh = runner.context.mesh
    chunks: dict[int, torch.Tensor] = {}  # By their first label.

    def token_loss(log_probs: torch.Tensor, labels: slice) -> torch.Tensor:
        chunks[labels.start or 0] = log_probs.detach()
        return -log_probs

    def mean_loss(output: HeadOutput, batch: MicroBatch) -> torch.Tensor:
        return output.loss(token_loss) / len(batch.labels)

    try:
        perturbation = _perturbed_embeddings(model) if perturb else nullcontext()
        with _deterministic_training_mode(model), perturbation, room_for_plain_experts(model, optimizations):
            if not runner.try_micro_batch(examples, mean_loss, optimizations):
                raise OutOfMemory
        sketches = sketch_gradients(model.trainable_parameters())
        if mesh.dims.cp_spans_replicas:  # Each replica then has the gradient of only some of the tokens.
            mesh.sum_over_replicas(sketches.values())
        return Measurement(torch.cat([chunks[start] for start in sorted(chunks)]).cpu().double(), sketches)
    finally:
        model.zero_grad()


@dataclass(frozen=True)
class Distance:
    """How far a measurement is from the plain one. For a plain run that only rounds differently, it is the noise."""

    loss: torch.Tensor  # (ranks, 1)
    gradients: torch.Tensor  # (replicas, kinds of weight)


@dataclass(frozen=True)
class Comparison:
    """Errors and their tolerances, each of the rank and the kind of weight that come closest to failing."""

    loss_error: float  # The root mean square difference of the labels' log-probabilities.
    loss_tolerance: float
    gradient_error: float  # The norm of the difference, relative to the gradient's.
    gradient_tolerance: float

    @property
    def agrees(self) -> bool:
        """Whether both errors are within their tolerances. NaN is not."""
        return self.loss_error <= self.loss_tolerance and self.gradient_error <= self.gradient_tolerance

    def __str__(self) -> str:
        loss = f"loss error {self.loss_error:.2g} (allowed: {self.loss_tolerance:.2g})"
        return f"{loss}, gradient error {self.gradient_error:.2g} (allowed: {self.gradient_tolerance:.2g})"


def _worst(errors: torch.Tensor, noise: torch.Tensor, dtype: torch.dtype) -> tuple[float, float]:
    """Return the error that is largest for its tolerance, and that tolerance."""
    tolerances = (NOISE_MULTIPLE * noise).clamp(min=max(torch.finfo(dtype).eps, _MIN_ERROR))
    index = (errors / tolerances).nan_to_num(nan=torch.inf).argmax()
    return float(errors.flatten()[index]), float(tolerances.flatten()[index])


def _norms(mesh: Mesh, shards: list[torch.Tensor]) -> torch.Tensor:
    """Return the norms of sharded vectors, as (replicas, vectors)."""
    return mesh.sum_over_shards(*(float(shard.square().sum()) for shard in shards)).sqrt()


def distance(measured: Measurement, plain: Measurement, mesh: Mesh) -> Distance:
    """Return how far `measured` is from `plain`. All ranks call this together, and get the same answer."""
    scale = _norms(mesh, list(plain.gradients.values()))
    scale = scale.maximum(_MIN_GRADIENT_SHARE * scale.norm(dim=1, keepdim=True)).clamp(min=torch.finfo().tiny)
    return Distance(
        loss=mesh.all_gather(float((measured.log_probs - plain.log_probs).square().mean().sqrt())),
        gradients=_norms(mesh, [measured.gradients[kind] - each for kind, each in plain.gradients.items()]) / scale,
    )


def compare(error: Distance, noises: Sequence[Distance], dtype: torch.dtype) -> Comparison:
    """Compare an error with the least noise of any sample, so that one noisy sample cannot hide a fault."""
    loss_noise = torch.stack([noise.loss for noise in noises]).amin(dim=0)
    gradient_noise = torch.stack([noise.gradients for noise in noises])
    # A small kind of weight may round alike by chance.
    gradient_noise = gradient_noise.maximum(gradient_noise.median(dim=2, keepdim=True).values).amin(dim=0)
    return Comparison(*_worst(error.loss, loss_noise, dtype), *_worst(error.gradients, gradient_noise, dtype))
