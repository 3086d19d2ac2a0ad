"""Keeps the collectives' timeout above the time of one micro-batch, which is an hour for millions of tokens.

A rank without examples waits that long for the others, and checkpointless recovery sees no progress in that time.
"""

import logging
import math

from launcher.planning.assessment import Assessment
from launcher.recipe.saved import with_overrides
from launcher.recipe.schema import Config
from launcher.recipe.schema.clusters import Slurm
from launcher.recipe.schema.training import TrainerConfig

logger = logging.getLogger(__name__)
_KEY = "recipes.trainer.timeout_minutes"
_DEFAULT_MINUTES = TrainerConfig.model_fields["timeout_minutes"].default
_MARGIN = 2  # Over the slow end of the estimate.
_SAVING_MINUTES = 5
_MAX_SIGNAL_DELAY_S = 65535  # That sbatch's --signal takes.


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


def signal_delay_warning(assessment: Assessment) -> str | None:
    """Return a warning if Slurm's time limit may come before the job has seen its signal, between micro-batches."""
    cluster = assessment.config.cluster
    minutes = assessment.longest_micro_batch_minutes
    if not (minutes and isinstance(cluster, Slurm) and cluster.time_limit) or 60 * minutes[1] < cluster.signal_delay_s:
        return None
    seconds = min(_MAX_SIGNAL_DELAY_S, 60 * math.ceil(minutes[1] + _SAVING_MINUTES))
    return (
        f"A micro-batch with the longest example may take {minutes[1]:,.0f} minutes, so the job may not stop and "
        f"requeue before its time limit. Set cluster.signal_delay_s={seconds}."
    )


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
