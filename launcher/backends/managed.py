"""What the jobs share that run AWS's own trainers: Amazon Nova's, and serverless customization."""

import json
import logging
from dataclasses import asdict, dataclass
from typing import Any

from launcher.recipe.schema.config import LaunchSettings
from launcher.support.errors import Refusal

logger = logging.getLogger(__name__)

_UNKNOWN = (
    "fits",
    "parameters",
    "trainable_parameters",
    "strategy",
    "peak_memory_gib",
    "usable_memory_gib",
    "hours",
    "usd",
)


@dataclass(frozen=True)
class ManagedPlan:
    """We cannot see into AWS's trainers, so this has no memory, time or cost."""

    description: str
    instance_type: str | None = None
    nodes: int | None = None
    usd_per_hour: float | None = None  # For all the nodes.
    fits: None = None

    def ranking(self) -> list[dict[str, Any]]:
        return []

    def to_json(self) -> dict[str, Any]:
        return {**dict.fromkeys(_UNKNOWN), **asdict(self), "alternatives": []}


def refuse_unless_dry(config: LaunchSettings, *problems: str) -> None:
    """For what a user has still to fill in: a dry run succeeds without it."""
    if problems and not config.dry_run:
        raise Refusal(*problems)
    for problem in problems:
        logger.warning("A launch would be refused: %s", problem)


def json_text(content: Any) -> str:
    return json.dumps(content, indent=2, default=str) + "\n"
