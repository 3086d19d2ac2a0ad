"""A config on its way from the layers to validation."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Draft:
    tree: dict[str, Any] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # Warnings, for a config that turns out valid.
    unused: dict[str, str] = field(default_factory=dict)  # Keys with no meaning here, each with the reason.
    doubtful: list[str] = field(default_factory=list)  # Keys whose further errors would only follow from a problem.
    spellings: dict[str, str] = field(default_factory=dict)  # Our key, and what the user called it.
    last_steps: list[Callable[["Draft"], None]] = field(default_factory=list)  # Checks that need the whole tree.
    given_apart: dict[str, str] = field(default_factory=dict)  # Parts of one value that AWS has several keys for.
    from_aws: bool = False
    instance_types: list[str] = field(default_factory=list)  # Those that AWS runs a Nova recipe on.
