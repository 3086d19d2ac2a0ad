"""What every backend does."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Protocol

from launcher.backends.job import Files, Job
from launcher.recipe.schema import Config
from launcher.recipe.schema.config import LaunchSettings
from launcher.runs.folder import JobRecord, RunFolder


class State(StrEnum):
    NOT_SUBMITTED = "not submitted"
    PENDING = "pending"
    RUNNING = "running"
    STOPPED = "stopped"
    FAILED = "failed"
    FINISHED = "finished"

    @property
    def is_active(self) -> bool:
        return self in (State.PENDING, State.RUNNING)


@dataclass(frozen=True)
class Status:
    state: State
    reason: str = ""
    lacks_jobs: bool = False  # Some of an active run's jobs have ended early, and launching it again starts those.


def describe_failure(failure: Mapping[str, Any]) -> str:
    return f"{failure['error']} while {failure['phase']}: {failure['message']}"


@dataclass(frozen=True)
class Submitted:
    id: str
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Submission:
    """A job that has been checked and rendered. `send` submits it, once its files stand in launch/."""

    backend: str
    config: LaunchSettings
    plan: dict[str, Any]
    files: Files
    unchecked: tuple[str, ...]
    send: Callable[[], Submitted]


class Follower(Protocol):
    """What is done with a job once it has been submitted."""

    continues: bool = True  # Whether an unfinished run that is launched again goes on from its checkpoint.

    def status(self, folder: RunFolder, record: JobRecord) -> Status: ...

    def logs(self, folder: RunFolder, record: JobRecord, *, follow: bool) -> Iterator[str]:
        """The job's lines. With `follow`, those of the latest submission, until the job ends."""

    def cancel(self, folder: RunFolder, record: JobRecord) -> None:
        """Ask the job to save and stop."""

    def fetch(self, folder: RunFolder, record: JobRecord) -> None:
        """Bring the job's metrics, state and model into the run folder."""

    def refresh(self, folder: RunFolder, record: JobRecord) -> None:
        """Bring the latest metrics into the run folder, where that is quick to do."""
        return


class Backend(Follower, Protocol):
    def complete(self, config: Config) -> Config:
        """The config with what the cluster's settings imply for the recipe. It asks nothing."""
        return config

    def preflight(self, job: Job) -> Job:
        """Do all the asking, and refuse what cannot work. A dry run asks no cluster and no AWS service."""

    def render(self, job: Job) -> Files:
        """The files of launch/, by name. Pure."""

    def submit(self, job: Job, secrets: Mapping[str, str]) -> Submitted:
        """Send what stands in launch/."""
