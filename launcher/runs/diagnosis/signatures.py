"""The table in signatures.yaml."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

from launcher.recipe.yaml_files import read_table


@dataclass(frozen=True)
class Signature:
    kind: str
    pattern: str
    cause: str
    fix: str
    role: Literal["cause", "ending", "unknown", "symptom", "echo"] = "cause"
    passing: bool = False
    yields_to: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    scale: dict[str, float] = field(default_factory=dict)
    cases: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class Table:
    noise: str
    warnings: str
    progress: str
    started: str
    success: str
    signatures: list[Signature]


def any_of(patterns: list[str]) -> str:
    return "|".join(f"(?:{pattern})" for pattern in patterns)


@cache
def table() -> Table:
    content = dict(read_table(Path(__file__).with_suffix(".yaml")))
    signatures = [Signature(pattern=any_of(entry.pop("match")), **entry) for entry in content.pop("signatures")]
    return Table(**{name: any_of(patterns) for name, patterns in content.items()}, signatures=signatures)
