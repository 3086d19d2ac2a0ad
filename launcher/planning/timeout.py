"""Keeps the collectives' timeout above the time of one micro-batch, which is an hour for millions of tokens.

A rank without examples waits that long for the others, and checkpointless recovery sees no progress in that time.
"""

import logging
import math

from launcher.planning.assessment import Assessment
from launcher.recipe.saved import with_overrides
from launcher.recipe.schema import Config
from launcher.recipe.schema.training import TrainerConfig

logger = logging.getLogger(__name__)
_KEY = "recipes.trainer.timeout_minutes"
_DEFAULT_MINUTES = TrainerConfig.model_fields["timeout_minutes"].default
_MARGIN = 2  # Over the slow end of the estimate.


def _needed_minutes(assessment: Assessment) -> int:
    """Return a timeout with a margin, in tens of minutes. It is 0 for a job whose examples are short."""
    minutes = assessment.longest_micro_batch_minutes
    return 10 * math.ceil(_MARGIN * minutes[1] / 10) if minutes else 0


def with_planned_timeout(config: Config, assessment: Assessment) -> Config:
    """Return the config with its default timeout raised, if the plan needs that. The user's own is kept."""
    needed = _needed_minutes(assessment)
    if config.recipes.trainer.timeout_minutes != _DEFAULT_MINUTES or needed <= _DEFAULT_MINUTES:
        return config
    logger.info("The longest example takes long enough that %s is raised to %d.", _KEY, needed)
    return with_overrides(config, {_KEY: needed})


def timeout_warning(assessment: Assessment) -> str | None:
    """Return a warning if the user's own timeout may end a job that is only slow."""
    timeout = assessment.config.recipes.trainer.timeout_minutes
    minutes = assessment.longest_micro_batch_minutes
    if minutes is None or timeout == _DEFAULT_MINUTES or timeout >= minutes[1] or assessment.machines.ranks == 1:
        return None
    return (
        f"A micro-batch with the longest example may take {minutes[1]:,.0f} minutes, and the job fails if a GPU waits "
        f"for {timeout:g}. Set {_KEY}={_needed_minutes(assessment)}."
    )
