"""Translated values that depend on other keys, and so are computed last."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from launcher.recipe.composition.layers import Draft
from launcher.recipe.keys import delete_key, flatten, get_key, set_key


@dataclass(frozen=True)
class Deferred:
    """A value that depends on other keys. It stays in the tree until all are known, so an override can replace it."""

    compute: Callable[[dict[str, Any]], Any]


def fraction_of_learning_rate(rate: float) -> Deferred:
    return Deferred(lambda tree: round(rate / float(get_key(tree, "recipes.training.learning_rate")), 9))


def preferred_context_parallel(degree: Callable[[], int]) -> dict[str, Any]:
    """Return our values for another trainer's degree, which may not suit ours. One that replaces it is binding."""
    key = "recipes.trainer.context_parallel"

    def is_theirs(tree: dict[str, Any]) -> bool:
        value = get_key(tree, key)
        return degree() > 1 and (isinstance(value, Deferred) or str(value) == str(degree()))

    return {key: Deferred(lambda _: degree() if degree() > 1 else "auto"), f"{key}_fallback": Deferred(is_theirs)}


def compute_deferred(draft: Draft) -> None:
    for key, value in flatten(draft.tree).items():
        if isinstance(value, Deferred):
            try:
                set_key(draft.tree, key, value.compute(draft.tree))
            except (TypeError, ValueError, ZeroDivisionError):
                delete_key(draft.tree, key)
                draft.problems.append(f"{key}: cannot be worked out from the keys that it depends on. Set it.")
