"""What composition does for `cluster=serverless`, where AWS chooses the machines and limits the settings."""

import re
from collections.abc import Sequence
from typing import Any

from launcher.recipe.draft import Draft
from launcher.recipe.keys import decides_result, delete_key, flatten, get_key, merged, types_at
from launcher.recipe.layers import Layer
from launcher.recipe.suited import with_suited_defaults

_JUMPSTART_ID = re.compile(r"[a-z]+-(textgeneration|llm|vlm|reasoning)-[a-z0-9-]+")
_ABOUT_MACHINES = ("instance_type", "container", "hardware.", "env_vars.", "recipes.")
_ADAM_BETA2 = "recipes.training.adam_beta2"
# Keys that leave the result as it is, and that still have a meaning there.
STILL_USED = (
    *("recipes.run.", "recipes.model.hf_access_token"),
    *(f"recipes.exp_manager.{key}" for key in ("merge", "mlflow")),
)
# The ends of the ranges in the SageMaker developer guide that our own defaults would pass.
_HIGHEST_RATE, _SMALLEST_RL_BATCH = 1e-4, 128


def is_jumpstart_id(name: str) -> bool:
    return bool(_JUMPSTART_ID.fullmatch(name))


def _is_about_machines(key: str, value: Any) -> bool:
    is_layout = key.startswith(_ABOUT_MACHINES) and not key.startswith(STILL_USED) and not decides_result(key)
    return is_layout and bool(types_at(key)) and value != "diloco"


def leave_out_machines(draft: Draft, layers: Sequence[Layer]) -> None:
    """A recipe or a site's file is written for machines of one's own. On the command line, such keys are refused."""
    left_out = [key for key, value in flatten(draft.tree).items() if _is_about_machines(key, value)]
    if draft.from_aws:  # The service runs AWS's recipes, and has this value of theirs built in.
        left_out += [_ADAM_BETA2] * (str(get_key(draft.tree, _ADAM_BETA2)) == "0.95")
    for key in left_out:
        delete_key(draft.tree, key)
    if left_out and not any(layer.is_saved for layer in layers):
        draft.notes.append(f"These have no effect under cluster=serverless: {', '.join(left_out)}.")


def with_service_defaults(tree: dict[str, Any]) -> dict[str, Any]:
    if get_key(tree, "cluster.type") != "serverless":
        return tree
    if get_key(tree, "recipes.technique.name") in ("rlvr", "rlaif"):
        return merged({"recipes": {"training": {"global_batch_size": _SMALLEST_RL_BATCH}}}, tree)
    if get_key(tree, "recipes.training.learning_rate") is not None:
        return tree
    rate = min(get_key(with_suited_defaults(tree), "recipes.training.learning_rate") or _HIGHEST_RATE, _HIGHEST_RATE)
    return merged({"recipes": {"training": {"learning_rate": rate}}}, tree)
