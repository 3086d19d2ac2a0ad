"""A technique is an objective, plugged into the one loop."""

from collections.abc import Sequence
from typing import Protocol

import torch

from launcher.data.examples import ExampleSet
from launcher.recipe.schema import Recipe
from launcher.training.batches import MicroBatch
from launcher.training.model.scores import Scores
from launcher.training.objectives.next_token import NextToken


class Objective(Protocol):
    """A step's loss is a sum over its micro-batches, divided by a number that no split of the step changes."""

    def loss(self, scores: Scores, batch: MicroBatch) -> torch.Tensor: ...

    def denominator(self, examples: ExampleSet, indices: Sequence[int]) -> float: ...


def objective_for(recipe: Recipe) -> Objective:
    return {"sft": NextToken, "pretrain": NextToken}[recipe.technique.name]()
