"""The config of a Nova job."""

import copy
import hashlib
import json
import re
from collections.abc import Sequence
from typing import Any

from launcher.recipe.keys import flatten
from launcher.recipe.nova.names import names
from launcher.recipe.nova.recipe import NovaRecipe, Technique
from launcher.recipe.schema.config import LaunchSettings

_KEEPS_RESULT = re.compile(r"recipes\.run\.(name|mlflow_\w+|output_s3_path)")


class NovaConfig(LaunchSettings):
    recipes: dict[str, Any]
    """The recipe, in AWS's keys."""
    technique: Technique
    """Told from the recipe's keys."""

    @property
    def recipe(self) -> NovaRecipe:
        return NovaRecipe(self.recipes)

    def identity(self) -> dict[str, Any]:
        """What decides the result."""
        settings = flatten(self.recipes, "recipes.") | {"technique": self.technique}
        if self.cluster.type == "sm_jobs":
            settings |= flatten(self.cluster.sm_jobs_config.inputs.s3, "cluster.sm_jobs_config.inputs.s3.")
        return {key: value for key, value in settings.items() if not _KEEPS_RESULT.fullmatch(key)}

    def named(self, run_identity: dict[str, Any], swept: Sequence[str] = ()) -> "NovaConfig":
        """The user's own name stays. AWS's, which many recipes share, gets a hash of what decides the result."""
        name, usual = str(self.recipe["run.name"]), {each.recipe["run.name"] for each in names().values()}
        prefix = re.sub(r"-[0-9a-f]{8}$", "", name)
        if prefix not in usual and not swept:
            return self
        others = [override for override in swept if override.partition("=")[0] not in run_identity]
        digest = hashlib.sha256(json.dumps([run_identity, others], sort_keys=True).encode()).hexdigest()
        recipes = copy.deepcopy(self.recipes)
        recipes["run"]["name"] = f"{prefix if prefix in usual else name}-{digest[:8]}"
        return self.model_copy(update={"recipes": recipes})
