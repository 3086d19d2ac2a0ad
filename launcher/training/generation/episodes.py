"""An episode is one sampled answer to a prompt: a single turn, or several with tool results between them."""

import hashlib
from dataclasses import dataclass, field

import numpy as np

from launcher.data.examples import Example, ImageSpan, TokenSequence
from launcher.data.formats.messages import Turn
from launcher.data.formats.prompts import Prompt


def derive_seed(*parts: object) -> int:
    """Return a seed that depends only on `parts`, and so is the same on every rank and after a restart."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest(), "little")


@dataclass(frozen=True)
class RewardFailure:
    """Why a reward gave an episode no score."""

    message: str


Score = float | RewardFailure | None  # None where the reward does not apply.


@dataclass
class Episode:
    number: int  # Its index within the step.
    prompt: Prompt
    origin: str
    seed: int
    ids: list[int] = field(default_factory=list)
    sampled: list[bool] = field(default_factory=list)  # For each token, whether the model sampled it: the loss mask.
    turns: list[Turn] = field(default_factory=list)  # Those after the prompt.
    truncated: bool = False  # By a limit on tokens or turns.
    tool_errors: int = 0
    error: str | None = None  # Why it could not be completed. It is then not scored.
    scores: dict[str, Score] = field(default_factory=dict)  # By the reward's name.
    reward: float | None = None  # The weighted sum of the scores, or None if it is left out of training.
    sampler_log_probs: list[float] = field(default_factory=list)  # For each sampled token. Empty if it was greedy.
    image_spans: list[tuple[str, int, int]] = field(default_factory=list)  # Plain tuples, which ranks can exchange.

    @property
    def images(self) -> tuple[ImageSpan, ...]:
        """The prompt's pictures, and where they are in `ids`."""
        return tuple(ImageSpan(*span) for span in self.image_spans)

    def extend(self, ids: list[int], *, sampled: bool) -> None:
        self.ids += ids
        self.sampled += [sampled] * len(ids)

    @property
    def completion_ids(self) -> list[int]:
        return self.ids[self.sampled.index(True) :]

    def example(self) -> Example:
        sequence = TokenSequence(np.array(self.ids, np.int32), np.array(self.sampled, np.bool_), self.images)
        return Example((sequence,), self.origin)


Group = list[Episode]  # The episodes of one prompt.
