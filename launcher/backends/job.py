"""What to run, whatever the backend."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from launcher.planning.plan import Plan
from launcher.recipe.schema import Config
from launcher.runs.folder import RunFolder

ENTRY_MODULE = "launcher.training"


@dataclass(frozen=True)
class Job:
    config: Config
    plan: Plan
    env: Mapping[str, str]  # May be written down.
    secret_names: tuple[str, ...]  # Variables whose values only `submit` sees.
    looked_up: Mapping[str, Any] = field(default_factory=dict)  # Preflight's answers, for `render`.
    unchecked: tuple[str, ...] = ()  # What preflight could not check.

    @property
    def folder(self) -> RunFolder:
        return RunFolder.of(self.config)
