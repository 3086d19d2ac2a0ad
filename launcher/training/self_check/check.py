"""Compare the fast path with the plain computation, and find the optimizations that disagree with it."""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from launcher.data.examples import Dataset, Example, TokenSequence
from launcher.data.prefixes import MIN_PREFIX_TOKENS, TokenIds
from launcher.recipe.schema.optimizations import Optimization
from launcher.support.errors import Failure
from launcher.training.metrics import finite_or_none
from launcher.training.model.fp8 import fp8_layers, without_fp8
from launcher.training.model.optimizations import usable
from launcher.training.model_runner import ModelRunner, OptimizationFailed
from launcher.training.self_check.image_samples import with_images, without_images
from launcher.training.self_check.measurement import (
    Comparison,
    Distance,
    Measurement,
    OutOfMemory,
    compare,
    distance,
    measure,
    nonzero_adapters,
)

logger = logging.getLogger(__name__)
# Rounding can send a token to another expert, which looks like a fault. A real fault shows in every sample.
_MAX_SAMPLES = 5
NOISE_SAMPLES = 2  # Measured before any comparison. In one alone, such a token would widen the tolerance.
_MAX_USEFUL_TOLERANCE = 0.5  # Above it, a gradient that is only half its size would pass.
# FP8 is meant to round coarsely, so only a gradient that is wrong by nearly its own size is taken for a fault.
_MAX_FP8_GRADIENT_ERROR = 0.9
_FAILED = Comparison(np.nan, np.nan, np.nan, np.nan)  # Of a fast path that raised an error.
_SAMPLE_LENGTHS = (64, 56, 48, 40)  # Uneven, as packed examples are.
_START_TOKENS = MIN_PREFIX_TOKENS // 2


def _shorten(ids: TokenIds, length: int) -> TokenIds:
    """Keep the first tokens, which models rely on, and the last. Between them is often a common system prompt."""
    if len(ids) <= length:
        return ids
    return np.concatenate([ids[:_START_TOKENS], ids[_START_TOKENS - length :]])


def _branching_from(trunk: TokenIds, other: TokenIds) -> TokenIds:
    """Join the first half of `trunk` and the end of `other`. The result is no longer than `trunk`, so it fits."""
    shared = len(trunk) // 2
    return np.concatenate([trunk[:shared], other[shared - len(trunk) :]])


def sample_examples(data: Dataset, number: int) -> list[Example]:
    """Cut four short examples from the data, two with a shared prefix. All ranks get the same for each `number`."""
    count = len(_SAMPLE_LENGTHS)
    chosen = [data[int(i)] for i in np.random.default_rng(number).choice(len(data), count, replace=len(data) < count)]
    texts = [without_images(each.sequences[0]) for each in chosen]
    sequences = [_shorten(ids, length) for ids, length in zip(texts, _SAMPLE_LENGTHS, strict=True)]
    sequences[1] = _branching_from(sequences[0], sequences[1])
    examples = []
    for example, ids in zip(chosen, sequences, strict=True):
        # Labels begin at once, where a leak from the example before shows most. Every fourth token has none.
        loss_mask = np.arange(len(ids)) % 4 != 0
        examples.append(Example((TokenSequence(ids, loss_mask),), example.origin))
    return examples


@dataclass(frozen=True)
class SelfCheckResult:
    passed: bool | None  # None if nothing could be compared.
    comparison: Comparison | None = None  # Of the fast path before anything was turned off.
    disabled: tuple[Optimization, ...] = ()
    finite: bool = True  # Whether any path gave a finite loss and gradient.

    def to_json(self) -> dict[str, Any]:
        """Return the `self_check` entry of state.json. A number that is missing or not finite is None."""
        errors: dict[str, float | None] = {"loss_error": None, "gradient_error": None}
        if self.comparison:
            errors |= finite_or_none(asdict(self.comparison))
        return {"passed": self.passed, **errors, "disabled": [each.value for each in self.disabled]}


class SelfCheck:
    """Finds the faulty optimizations, on all ranks together. It changes no weight, and turns nothing off itself."""

    def __init__(self, runner: ModelRunner, data: Dataset) -> None:
        self._runner = runner
        self._model = runner.model
        self._mesh = runner.context.mesh
        self._tuning = runner.context.config.recipes.tuning
        self._samples = [sample_examples(data, number) for number in range(_MAX_SAMPLES)]
        if encoder := self._model.image_encoder:
            self._samples = [with_images(sample, encoder.processor) for sample in self._samples]
        self._references: dict[int, Measurement | None] = {}
        self._noise: list[Distance] = []

    def _is_finite(self, *measurements: Measurement) -> bool:
        return not self._mesh.any(not all(each.is_finite() for each in measurements))

    def _reference(self, sample: int) -> Measurement | None:
        """Return the plain computation's result on a sample, or None if it is not finite. Record its noise."""
        if sample not in self._references:
            plain = measure(self._runner, self._samples[sample], optimizations=())
            perturbed = measure(self._runner, self._samples[sample], optimizations=(), perturb=True)
            self._references[sample] = None
            if self._is_finite(plain, perturbed):
                self._references[sample] = plain
                self._noise.append(distance(perturbed, plain, self._mesh))
        return self._references[sample]

    def _compare(self, optimizations: Collection[Optimization]) -> Comparison | None:
        """Compare on one sample after another, until one agrees. Returns None if none has a reference."""
        comparison = None
        try:
            for sample in range(_MAX_SAMPLES):
                if plain := self._reference(sample):
                    error = distance(measure(self._runner, self._samples[sample], optimizations), plain, self._mesh)
                    comparison = compare(error, self._noise, self._model.dtype)
                    if comparison.agrees:
                        break
        except OptimizationFailed:
            return _FAILED
        except OutOfMemory:
            if comparison is None:  # A mismatch that was found stands.
                raise
        return comparison

    def _agrees(self, optimizations: Collection[Optimization]) -> bool:
        try:
            comparison = self._compare(optimizations)
        except OutOfMemory:
            return False
        return comparison is not None and comparison.agrees

    def _find_faulty(self) -> tuple[Optimization, ...]:
        """Add the optimizations to the plain path one by one, and keep those with which it still agrees."""
        kept: set[Optimization] = set()
        faulty = []
        for candidate in Optimization:
            if candidate in self._model.available and candidate in usable({*kept, candidate}):
                if self._agrees({*kept, candidate}):
                    kept.add(candidate)
                else:
                    faulty.append(candidate)
        return tuple(faulty)

    def _check(self) -> SelfCheckResult:
        for sample in range(NOISE_SAMPLES):
            self._reference(sample)
        fast = self._model.available  # The same on all ranks, whatever an earlier check turned off on some.
        comparison = self._compare(fast)
        if comparison is None:
            if not self._is_finite(measure(self._runner, self._samples[0], fast)):
                return SelfCheckResult(passed=False, finite=False)
            logger.warning("The self-check has nothing to compare with: plain transformers gives no finite result.")
            return SelfCheckResult(passed=None)
        if comparison.agrees:
            logger.info("The self-check passed: %s", comparison)
            if comparison.gradient_tolerance > _MAX_USEFUL_TOLERANCE:
                logger.warning("This model rounds so coarsely that the self-check can miss a wrong gradient.")
            return SelfCheckResult(passed=True, comparison=comparison)
        faulty = self._find_faulty()
        if faulty:
            outcome = f"Training goes on without {', '.join(faulty)}, and may be slower."
        else:
            outcome = "The difference did not come back, so the device may be faulty."
        finding = "The self-check found that the fast path differs from plain transformers on this hardware"
        logger.warning("%s: %s. %s", finding, "it raised an error" if comparison is _FAILED else comparison, outcome)
        return SelfCheckResult(passed=False, comparison=comparison, disabled=faulty)

    def _check_fp8(self, optimizations: Collection[Optimization]) -> None:
        """Raise Failure if FP8 is far from the plain computation. It is part of the run, so it cannot be turned off."""
        errors = []
        for sample, plain in self._references.items():
            if plain:
                error = distance(measure(self._runner, self._samples[sample], optimizations), plain, self._mesh)
                is_finite = error.loss.isfinite().all() and error.gradients.isfinite().all()
                errors.append(float(error.gradients.median(dim=1).values.max()) if is_finite else np.inf)
        if errors and min(errors) > _MAX_FP8_GRADIENT_ERROR:
            raise Failure(
                f"In FP8, the gradient is off by {min(errors):.2g} times its size on this hardware. "
                "Remove recipes.training.fp8, or use other versions of torch and torchao."
            )
        if errors:
            logger.info("FP8 changes the gradient by %.0f%%", 100 * min(errors))

    def run(self) -> SelfCheckResult:
        try:
            with nonzero_adapters(self._model, self._tuning):
                with without_fp8(self._model):
                    result = self._check()
                if fp8_layers(self._model):
                    with suppress(OutOfMemory):  # What the first comparison found must stand.
                        self._check_fp8(self._model.available - set(result.disabled))
                return result
        except OptimizationFailed:
            raise Failure(
                "The self-check found no way around the error above. If recipes.training.fp8 is on, remove it. "
                "Otherwise name the failing optimization in recipes.training.disabled_optimizations."
            ) from None
        except OutOfMemory:
            logger.warning("The self-check ran out of memory, so the fast path is not checked on this hardware.")
            return SelfCheckResult(passed=None)
