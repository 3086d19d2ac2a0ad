"""Gives a job the packages that its Python lacks, and leaves that Python and its torch as they are."""

from __future__ import annotations

import os
import re
import site
import subprocess
import sys
import venv
from collections.abc import Sequence
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path


class Unfit(Exception):
    """The job cannot run in this image."""


def put_first(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def _installed_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _is_met(line: str) -> bool:
    try:
        try:
            from packaging.requirements import Requirement
        except ImportError:
            from pip._vendor.packaging.requirements import Requirement
        requirement = Requirement(line)
    except (ImportError, ValueError):  # Such as a wheel's path: pip decides.
        return False
    version = _installed_version(requirement.name)
    return version is not None and requirement.specifier.contains(version, prereleases=True)


def _overlay(folder: Path) -> tuple[str, Path]:
    """A virtual environment that sees this Python's packages: its own Python, and where it installs."""
    venv.create(folder, symlinks=True, with_pip=find_spec("pip") is None)
    packages = next(folder.glob("lib/python*/site-packages"))
    # `system_site_packages` would not do: this Python may itself be a virtual environment.
    inherited = [path for path in sys.path if path.endswith("-packages")]
    lines = [f"import site; site.addsitedir({path!a})\n" for path in inherited]
    (packages / "image.pth").write_text("".join(lines))
    return str(folder / "bin" / "python"), packages


def provide(requirements: list[str], oldest_torch: tuple[int, ...], folder: Path, optional: Sequence[str] = ()) -> str:
    """A Python that meets the requirements, and the optional ones if it can: this one, or an overlay in `folder`."""
    torch = _installed_version("torch")
    if torch:
        if tuple(map(int, re.findall(r"\d+", torch)[:2])) < oldest_torch:
            oldest = ".".join(map(str, oldest_torch))
            raise Unfit(f"{sys.executable} has torch {torch}; the job needs {oldest} or later. Use a newer image.")
        requirements = [line for line in requirements if not re.match(r"torch(?![\w.-])", line)]
    lacking = [line for line in requirements if not _is_met(line)]
    extras = [line for line in optional if not _is_met(line)]
    if not (lacking or extras):
        return sys.executable
    sys.stderr.write(f"Installing what this node lacks: {' '.join(lacking + extras)}\n")
    python, packages = _overlay(folder)
    constraints = folder / "constraints.txt"
    constraints.write_text(f"torch=={torch}\n" if torch else "")
    install = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", "--constraint", constraints]
    # All the requirements, so that one that is met stays met.
    if lacking and subprocess.run([*install, *requirements]).returncode:
        raise Unfit(
            f"Could not install {' '.join(lacking)} beside torch {torch}; pip's reason is in the log. "
            "Give the nodes a package index to reach, or use an image that has these."
        )
    if extras and subprocess.run([*install, "--retries=1", *requirements, *extras], capture_output=True).returncode:
        sys.stderr.write(f"warning: could not install {' '.join(extras)}. The job runs without charts or trackers.\n")
    # The image's own commands, such as hyperpodrun, start the image's Python.
    put_first("PYTHONPATH", packages)
    put_first("PATH", folder / "bin")
    sys.path.insert(0, str(packages))
    site.addsitedir(str(packages))
    return python
