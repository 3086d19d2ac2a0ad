"""The base class of every technique that trains, and the lookup of its subclasses in the registry.

It imports neither torch nor the whole schema, so one module can hold a technique's config class and this class too.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from launcher.recipe.schema.techniques.registry import TECHNIQUES

if TYPE_CHECKING:
    from launcher.data.examples import Dataset
    from launcher.recipe.schema import Recipe
    from launcher.training.context import TrainingContext
    from launcher.training.model_runner import ModelRunner

Metrics = dict[str, float]  # Values for a row of metrics.jsonl.


class Technique(ABC):
    """Computes a step's gradients for the trainer. All ranks call each method together, and get the same metrics.

    The model still has its starting weights in `__init__` and in `precompute`. A replacement worker runs `__init__`
    alone, so collectives belong in `precompute`.
    """

    def __init__(self, context: "TrainingContext", runner: "ModelRunner") -> None:
        self.context = context
        self.runner = runner

    @abstractmethod
    def forward_backward(self, step: int, indices: list[int]) -> Iterator[Metrics]:
        """Yield each time the model holds gradients for an optimizer step. The metrics have `loss` and `tokens`."""

    @abstractmethod
    def validate(self, dataset: "Dataset") -> Metrics:
        """Return the metrics of the validation set. The trainer puts `val_` before their names."""

    @classmethod
    def check_installed(cls, recipe: "Recipe") -> None:
        """Raise Refusal if a package is missing. It runs before the model is loaded."""
        if (rollouts := recipe.technique.compute_profile().rollouts) and rollouts.requires_vllm:
            from launcher.training.generation.vllm.installation import require_matching_vllm

            require_matching_vllm()

    def precompute(self) -> None:
        """Do the work that needs all ranks and the starting weights. Its results belong in `state_dict`."""
        return

    def probe_memory(self) -> None:
        """Run the largest micro-batch once, so that an out-of-memory error comes before step 1."""
        self.runner.probe_memory(self.context.data.train, self.context.config.recipes.training.global_batch_size)

    def state_dict(self) -> dict[str, Any]:
        """Return what the replacement for a dead worker needs. Checkpoints do not store it."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return

    def checkpoint_state(self, step: int) -> bytes | None:
        """Return what a checkpoint of this step must store for the next one, as JSON. It is the same on all ranks."""
        return None

    def load_checkpoint_state(self, step: int, state: bytes | None) -> None:
        return

    def close(self) -> None:
        return


def technique_class(name: str) -> type[Technique]:
    """Import the class that the registry names for a technique, and check that it is complete."""
    runtime = TECHNIQUES[name].runtime
    found = resolve_name(runtime) if runtime else None
    if not (isinstance(found, type) and issubclass(found, Technique)):
        raise TypeError(f"technique={name} is registered with {runtime}, which is no Technique.")
    if inspect.isabstract(found):
        raise TypeError(f"technique={name}: {found.__name__} lacks {', '.join(sorted(found.__abstractmethods__))}.")
    return found
