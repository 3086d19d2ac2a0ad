"""What a job feeds the model: from the data where it is within reach, else from the recipe's limits."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from launcher.recipe.schema import Recipe

if TYPE_CHECKING:
    from launcher.data.examples import DataProfile


@dataclass(frozen=True)
class Rollouts:
    """The generation that precedes each step of reinforcement learning."""

    new_tokens: int
    batch: int  # Sequences that one rank generates at a time.
    vllm_share: float = 0.0  # Of the card.


@dataclass(frozen=True)
class Workload:
    batch: int  # Examples in a step. In reinforcement learning, each completion is one.
    longest: int  # Tokens in the longest example.
    mean: float
    label_share: float
    steps: int | None
    sequences: int = 1  # In each example.
    reference_passes: float = 0.0  # Passes without gradients, for each pass with them.
    rollouts: Rollouts | None = None

    @property
    def sequence(self) -> int:
        return math.ceil(self.longest / self.sequences)

    def heaviest_pass(self, ranks: int, budget: int) -> int:
        """The most tokens that the loop deals to one rank at a time, which is also what it probes with."""
        step = self.batch * self.longest
        return max(self.longest, min(budget, step // ranks + self.longest, step))


def _steps(recipe: Recipe, data: "DataProfile | None") -> int | None:
    training = recipe.training
    if training.max_steps or data is None:
        return training.max_steps
    return math.ceil(round(training.epochs * math.ceil(data.examples / training.global_batch_size), 6))


def workload_of(recipe: Recipe, data: "DataProfile | None") -> Workload:
    technique, steps = str(recipe.technique.name), _steps(recipe, data)
    sequences = 2 if technique == "dpo" else 1
    batch, longest = recipe.training.global_batch_size, sequences * recipe.data.max_length
    mean, label_share = float(longest), 1.0
    if data and data.examples:
        batch, longest = min(batch, data.examples), min(longest, data.longest)
        mean, label_share = min(longest, data.tokens / data.examples), data.trained_tokens / data.tokens
    if technique == "dpo":  # The reference's log-probabilities are computed once, with no second model.
        first_epoch = min(1.0, data.examples / (batch * steps)) if data and steps else 1.0
        return Workload(batch, longest, mean, label_share, steps, sequences, first_epoch)
    return Workload(batch, longest, mean, label_share, steps)
