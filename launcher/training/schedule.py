"""The examples and the learning rate of each step. Both follow from the recipe, the data and the step's number."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.recipe.schema import Recipe


def _first_pictures(images: NDArray[np.void], num_examples: int) -> NDArray[np.intp]:
    """Number each example by its first picture. One without a picture gets a number of its own."""
    numbers = np.arange(num_examples)
    examples, first_rows = np.unique(images["example"], return_index=True)
    numbers[examples] = num_examples + np.unique(images["digest"][first_rows], return_inverse=True)[1]
    return numbers


def _in_groups(order: NDArray[np.intp], pictures: NDArray[np.intp], size: int, random: Any) -> NDArray[np.intp]:
    """Divide each picture's shuffled examples into groups of up to `size`, and shuffle the groups."""
    order = order[np.argsort(pictures[order], kind="stable")]
    place_in_picture = np.arange(len(order)) - np.searchsorted(pictures[order], pictures[order])
    groups = np.cumsum(place_in_picture % size == 0) - 1
    return order[np.argsort(random.permutation(groups[-1] + 1)[groups], kind="stable")]


class Schedule:
    """A run's steps, which count from 1. `images` is the training data's `image_table`."""

    def __init__(self, recipe: Recipe, num_examples: int, images: NDArray[np.void] | None = None) -> None:
        self._training = recipe.training
        self._seed = recipe.run.seed
        self.steps_per_epoch = recipe.training.steps_per_epoch(num_examples)
        self.total_steps = recipe.training.total_steps(num_examples)
        self._order = np.arange(num_examples)
        self._shuffled_epoch: int | None = None
        self._pictures = _first_pictures(images, num_examples) if images is not None and len(images) else None

    def _shuffled(self, epoch: int) -> NDArray[np.intp]:
        random = np.random.RandomState([self._seed, epoch])  # NumPy promises never to change its stream.
        order = random.permutation(len(self._order))
        size = self._training.resolved_image_group_size
        return _in_groups(order, self._pictures, size, random) if self._pictures is not None and size > 1 else order

    def examples(self, step: int) -> list[int]:
        """Return the indices of a step's examples. An epoch's last step takes what is left."""
        epoch, step_in_epoch = divmod(step - 1, self.steps_per_epoch)
        if self._training.shuffle and epoch != self._shuffled_epoch:
            self._order = self._shuffled(epoch)
            self._shuffled_epoch = epoch
        size = self._training.global_batch_size
        return [int(index) for index in self._order[step_in_epoch * size : (step_in_epoch + 1) * size]]

    def learning_rate(self, step: int) -> float:
        training = self._training
        warmup = training.num_warmup_steps(self.total_steps)
        if step <= warmup:
            return training.learning_rate * step / warmup
        progress = (step - warmup - 1) / max(self.total_steps - warmup - 1, 1)
        if training.schedule == "cosine":
            factor = (1 + math.cos(math.pi * progress)) / 2
        elif training.schedule == "linear":
            factor = 1 - progress
        else:
            factor = 1.0
        return training.learning_rate * (factor + (1 - factor) * training.min_learning_rate_ratio)

    def validates(self, step: int) -> bool:
        return step % (self._training.val_steps or self.steps_per_epoch) == 0 or step == self.total_steps
