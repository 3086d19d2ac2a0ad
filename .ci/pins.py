"""Writes requirements.txt and requirements-dev.txt: what pyproject.toml needs, at the installed versions."""

import tomllib
from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).resolve().parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def needed(name: str, extra: str) -> list[Requirement]:
    if name == PROJECT["name"]:
        return [Requirement(line) for line in PROJECT["optional-dependencies"].get(extra, PROJECT["dependencies"])]
    listed = map(Requirement, requires(name) or ())
    return [each for each in listed if not each.marker or each.marker.evaluate({"extra": extra})]


def pins(extras: list[str]) -> list[str]:
    seen, pending = set(), [(PROJECT["name"], extra) for extra in ("", *extras)]
    while pending:
        if (entry := pending.pop()) not in seen:
            seen.add(entry)
            pending += [(canonicalize_name(r.name), extra) for r in needed(*entry) for extra in ("", *r.extras)]
    # Without a local part such as +cpu, so that pip takes the build that suits the machine.
    return sorted({f"{name}=={version(name).partition('+')[0]}" for name, _ in seen if name != PROJECT["name"]})


if __name__ == "__main__":
    for file, purpose, extras in (
        ("requirements.txt", "A head node's install, with no torch.", []),
        ("requirements-dev.txt", "Everything for training, tests and checks.", ["dev"]),
    ):
        (ROOT / file).write_text("\n".join([f"# {purpose} Written by `make pins`.", *pins(extras), ""]))
