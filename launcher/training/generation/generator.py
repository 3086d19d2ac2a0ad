"""The interface of whatever generates completions with the model's current weights, and the requests that it takes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from launcher.data.examples import ImageSpan


class GenerationRequest(NamedTuple):
    """One completion to sample."""

    ids: tuple[int, ...]
    max_tokens: int
    seed: int
    should_stop: Callable[[list[int]], bool] | None = None  # Gets the completion so far, after each token.
    images: tuple[ImageSpan, ...] = ()  # In `ids`. Only the built-in generator takes them.


class Completion(NamedTuple):
    """What was sampled for one request."""

    request_index: int
    ids: list[int]  # With the stop token, if it reached one.
    log_probs: list[float]  # The sampler's, of each token, at the sampling temperature. Empty if it is greedy.


@dataclass(frozen=True)
class SamplingParams:
    temperature: float  # 0 is greedy decoding.
    top_p: float = 1.0
    top_k: int = 0


class Generator(Protocol):
    overlaps_training: bool  # Other GPUs generate, so `stream` may run in a thread while the model trains.

    def generating(self) -> AbstractContextManager[None]:
        """Get ready to generate with the current weights. All ranks enter and leave together."""

    def stream(self, requests: Sequence[GenerationRequest], sampling: SamplingParams) -> Iterator[Completion]:
        """Yield a completion for each request, as soon as it ends.

        Within `generating`, all ranks call it equally often, even with no requests, and read it to its end.
        """

    def close(self) -> None: ...
