"""What the launcher can learn of the data before a job starts."""

from typing import TYPE_CHECKING

from launcher.recipe.schema import Config

if TYPE_CHECKING:
    from launcher.data.examples import DataProfile


def fingerprint(config: Config) -> str | None:
    """A hash of the data's content, or None where the data is out of reach."""
    return None


def check_before_launch(config: Config) -> "DataProfile | None":
    """Refuse bad data. None where the data is out of reach, so that the job checks it first thing."""
    return None
