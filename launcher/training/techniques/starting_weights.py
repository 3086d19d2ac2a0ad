"""The reference for a KL term: this rank's part of the trained weights as they started, in host memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from launcher.training.model.scorer import Scorer
from launcher.training.sharding import local


class StartingWeights:
    """New adapters start as no change, so for them this is the model with the adapters off."""

    def __init__(self, model: Scorer) -> None:
        self._weights = list(model.trained_parameters().values())
        self._held = [local(weight).to("cpu", copy=True) for weight in self._weights]

    def _swap(self) -> None:
        for index, weight in enumerate(self._weights):
            current = local(weight).to("cpu", copy=True)
            local(weight).copy_(self._held[index])
            self._held[index] = current

    @contextmanager
    def in_place(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()
