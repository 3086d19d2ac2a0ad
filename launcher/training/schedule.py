"""What each step trains on, and at what rate. Both follow from the recipe and the step's number alone."""

import math

import numpy as np

from launcher.recipe.schema import Recipe


class Schedule:
    def __init__(self, recipe: Recipe, example_count: int) -> None:
        self._training, self._seed, self._count = recipe.training, recipe.run.seed, example_count
        self.steps_per_epoch = math.ceil(example_count / self._training.global_batch_size)
        self.total_steps = self._training.max_steps or math.ceil(round(self._training.epochs * self.steps_per_epoch, 6))
        self._epoch, self._order = -1, np.arange(example_count)

    def examples(self, step: int) -> list[int]:
        """Steps count from 1. An epoch's last step takes what is left."""
        epoch, place = divmod(step - 1, self.steps_per_epoch)
        if self._training.shuffle and epoch != self._epoch:
            # RandomState, because NumPy promises never to change its stream.
            self._epoch, self._order = epoch, np.random.RandomState([self._seed, epoch]).permutation(self._count)
        size = self._training.global_batch_size
        return [int(index) for index in self._order[place * size : (place + 1) * size]]

    def learning_rate(self, step: int) -> float:
        training = self._training
        warmup = training.warmup_steps
        if warmup is None:
            warmup = round(training.warmup_ratio * self.total_steps)
        if step <= warmup:
            return training.learning_rate * step / warmup
        done = (step - warmup - 1) / max(self.total_steps - warmup - 1, 1)
        left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[training.schedule]
        return training.learning_rate * (left + (1 - left) * training.min_learning_rate_ratio)

    def validates(self, step: int) -> bool:
        return step % (self._training.val_steps or self.steps_per_epoch) == 0 or step == self.total_steps
