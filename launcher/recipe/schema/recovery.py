"""`recipes.checkpointless` and `recipes.diloco`."""

from typing import TYPE_CHECKING, Annotated, Self
from urllib.parse import unquote

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from launcher.recipe.schema.base import KEEPS_RESULT, Section, absolute
from launcher.support.s3 import is_s3, split_uri

if TYPE_CHECKING:
    from launcher.recipe.schema.config import Config, Recipe

MOST_REPLICAS = 64
_WITHOUT_THE_LOOP = ("script", "evaluate")


class Checkpointless(Section):
    enabled: bool = False
    """Keep healthy workers alive after a fault, and give the replacement its state from a live replica."""
    hang_seconds: float = Field(default=60.0, ge=1)
    """A worker or a node that gives no sign of life for this long is taken for dead."""
    max_recoveries: NonNegativeInt = 20
    """How many workers a node replaces, and how many nodes a Slurm job replaces, before the job fails."""
    warm_spare: bool = True
    """Keep one more process on each node, with the libraries loaded, so that a replacement starts at once."""

    def unused_keys(self) -> dict[str, str]:
        keys = () if self.enabled else ("hang_seconds", "max_recoveries", "warm_spare")
        return dict.fromkeys(keys, "enabled is false")


class Diloco(Section):
    replicas: int = Field(default=2, ge=1, le=MOST_REPLICAS)
    """Jobs of one node each. They share out each step's `global_batch_size` examples."""
    inner_steps: PositiveInt = 50
    """Steps that each replica takes alone, in one round."""
    outer_learning_rate: float = Field(default=0.7, gt=0, le=10)
    """The rate of the outer step on the replicas' mean change."""
    outer_momentum: float = Field(default=0.9, ge=0, lt=1)
    """Nesterov momentum of the outer step; 0 turns it off."""
    store: Annotated[str | None, KEEPS_RESULT] = None
    """The `s3://` or `file://` prefix that the replicas meet under. By default a folder of the run's."""
    wait_minutes: Annotated[float, KEEPS_RESULT] = Field(default=10.0, gt=0)
    """How long a replica that has finished a round waits for the others."""
    replica: Annotated[NonNegativeInt | None, KEEPS_RESULT] = None
    """Which replica this job is, from 0. The launcher fills it in; set it to launch one replica alone."""
    run: Annotated[str | None, KEEPS_RESULT] = None
    """The name of the run that this replica belongs to. The launcher fills it in."""

    @field_validator("store")
    @classmethod
    def _a_prefix(cls, value: str | None) -> str | None:
        if not value:
            return None
        if is_s3(value):
            if not all(split_uri(value.rstrip("/"))):
                raise ValueError("needs a bucket and a prefix of its own, as in s3://BUCKET/PREFIX")
            return value.rstrip("/")
        if value.startswith("file:///"):
            return absolute(unquote(value.removeprefix("file://")))
        if "://" in value:
            raise ValueError("must be s3://BUCKET/PREFIX, file:///FOLDER or a folder")
        return absolute(value)

    @model_validator(mode="after")
    def _one_of_them(self) -> Self:
        if self.replica is not None and self.replica >= self.replicas:
            raise ValueError(f"replica counts from 0, so it must be below replicas ({self.replicas})")
        if self.replica is not None and self.replicas > 1 and not self.store:
            raise ValueError("a replica that is launched alone needs store, to find the others")
        return self


def _check_diloco(recipe: "Recipe") -> None:
    replicas, batch = recipe.diloco.replicas, recipe.training.global_batch_size
    if recipe.technique.name in _WITHOUT_THE_LOOP:
        raise ValueError(f"trainer.strategy=diloco needs a technique that we train, not {recipe.technique.name}")
    if recipe.node_range != (1, 1):
        raise ValueError(
            "under trainer.strategy=diloco each job has one node: set recipes.trainer.num_nodes=1, without "
            "elastic_policy, and give the number of jobs as recipes.diloco.replicas"
        )
    if recipe.checkpointless.enabled:
        raise ValueError("a DiLoCo replica recovers from the store: set recipes.checkpointless.enabled=false")
    if batch < replicas:
        raise ValueError(f"training.global_batch_size ({batch}) is too small to share among {replicas} diloco.replicas")


def _check_checkpointless(recipe: "Recipe") -> None:
    if recipe.elastic_policy.is_elastic:
        raise ValueError(
            "checkpointless recovery keeps the number of nodes: set recipes.elastic_policy.is_elastic=false"
        )
    if getattr(recipe.technique, "updates_per_step", 1) > 1:
        raise ValueError(
            "checkpointless recovery cannot redo a step that has moved the weights already: "
            "set recipes.technique.updates_per_step=1"
        )
    if getattr(recipe.technique, "vllm", "none") != "none":
        raise ValueError("checkpointless recovery cannot re-form vLLM's own groups: set recipes.technique.vllm=none")


def recovers_in_memory(recipe: "Recipe") -> bool:
    return recipe.checkpointless.enabled and recipe.technique.name not in _WITHOUT_THE_LOOP


def replaces_nodes(recipe: "Recipe") -> bool:
    return recovers_in_memory(recipe) and recipe.trainer.num_nodes > 1


def spare_nodes(config: "Config") -> int:
    return config.cluster.spare_nodes if config.cluster.type == "slurm" and replaces_nodes(config.recipes) else 0


def replica_count(recipe: "Recipe") -> int:
    """The jobs that make up the run."""
    return recipe.diloco.replicas if recipe.trainer.strategy == "diloco" else 1


def replicas_here(recipe: "Recipe") -> int:
    """How many jobs share this machine under the local backend. One that is launched alone has it to itself."""
    return 1 if recipe.diloco.replica is not None and recipe.diloco.run is None else replica_count(recipe)


def check_recovery(recipe: "Recipe") -> None:
    if recipe.trainer.strategy == "diloco":
        _check_diloco(recipe)
    elif recovers_in_memory(recipe):
        _check_checkpointless(recipe)


def unused_recovery_keys(recipe: "Recipe") -> dict[str, str]:
    unused = {} if recipe.trainer.strategy == "diloco" else {"diloco": "trainer.strategy is not diloco"}
    if recipe.technique.name in _WITHOUT_THE_LOOP:
        unused["checkpointless"] = f"technique={recipe.technique.name} has no training state of ours to recover"
    return unused
