"""The messages between the launcher, which never imports torch, and the process that runs a model for it.

Each is a JSON object. The launcher sends a `Request`. The model's process replies with any number of `{"text"}` pieces,
and then `{"answers"}` or `{"error", "refused"}`. An empty object from the launcher ends the answer in progress.
"""

import json
import math
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from launcher.support.errors import Refusal

DEFAULT_MAX_NEW_TOKENS = 512


@dataclass(frozen=True)
class Sampling:
    """How answers are generated."""

    max_new_tokens: int
    temperature: float  # 0 is greedy decoding.
    top_p: float
    seed: int

    def __post_init__(self) -> None:
        if not isinstance(self.max_new_tokens, int) or self.max_new_tokens < 1:
            raise Refusal(f"max_new_tokens must be a whole number of at least 1, not {self.max_new_tokens}.")
        if not 0 <= self.temperature < math.inf:
            raise Refusal(f"temperature must be 0 or more, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise Refusal(f"top_p must be above 0 and at most 1, not {self.top_p}.")
        if self.top_p < 1 and not self.temperature:
            raise Refusal("top_p has no effect on greedy decoding. Set a temperature above 0 too.")


@dataclass(frozen=True)
class ModelInput:
    """A conversation to answer, or a raw text to continue."""

    content: list[Any] | str
    number: int  # With the seed, it decides the answer's random stream.
    tools: list[Any] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)  # They override the run's.


@dataclass(frozen=True)
class Request:
    """One batch to generate."""

    inputs: list[ModelInput]
    sampling: Sampling
    stream: bool = False  # For a batch of one.


@dataclass(frozen=True)
class Answer:
    """The model's answer to one input."""

    text: str = ""
    truncated: bool = False
    problem: str | None = None  # Why the input got no answer.


def send_message(connection: Connection, message: dict[str, Any]) -> None:
    connection.send_bytes(json.dumps(message, default=str).encode())


def receive_message(connection: Connection) -> dict[str, Any]:
    return dict(json.loads(connection.recv_bytes()))
