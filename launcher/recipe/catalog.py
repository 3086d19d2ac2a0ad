"""The config folders, and the recipes and group files in them."""

import os
from collections.abc import Sequence
from pathlib import Path

from launcher.support.errors import Refusal
from launcher.support.shipped import COLLECTION

GROUPS = ("recipes", "cluster", "model", "technique", "tuning")


def config_folders(config_dir: str | Path | None = None) -> tuple[Path, ...]:
    """Where group files are looked for, in order: `--config-dir`, the user's config folder, then our own."""
    named = [Path(folder).expanduser() for folder in (config_dir, os.environ.get("HYPERLAUNCH_CONFIG_DIR")) if folder]
    for folder in named:
        if not folder.is_dir():
            raise Refusal(f"The config folder {folder} does not exist. Check --config-dir and HYPERLAUNCH_CONFIG_DIR.")
    default = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "hyperlaunch"
    return tuple(folder.resolve() for folder in (*named, default, COLLECTION) if folder.is_dir())


def choices(group: str, folders: Sequence[Path]) -> dict[str, Path]:
    """A group's files by name. The first folder that has a name wins."""
    return {
        path.relative_to(folder / group).with_suffix("").as_posix(): path
        for folder in reversed(folders)
        for path in sorted((folder / group).rglob("*.yaml"))
    }
