"""How Hydra reads the config folders: through our YAML reader, with a user's file laid over ours of the same name."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from launcher.recipe.catalog import SECTIONS, files_named
from launcher.recipe.keys import merged, tidied
from launcher.recipe.yaml_files import read_yaml
from launcher.support.errors import Refusal
from launcher.support.files import read_text

_PACKAGE_LINE = re.compile(r"^\s*#\s*@package\s+(\S+)", re.MULTILINE)


def _placed(path: Path, group: str, name: str) -> dict[str, Any]:
    """A group file's keys at their place in the whole config."""
    content = read_yaml(path)
    entries = content.pop("defaults", None) or []
    if not isinstance(entries, list):
        raise Refusal(f"{path}: `defaults` should be a list, such as [slurm].")
    # `defaults: [slurm]` in a user's slurm.yaml means ours, which lies under it already.
    defaults = [entry for entry in entries if entry != name]
    stated = _PACKAGE_LINE.search(read_text(path))
    package = stated[1] if stated else SECTIONS.get(group, group if name else "")
    for part in reversed(package.split(".")):
        content = content if part in ("_global_", "") else {part: content}
    if defaults and "_self_" not in defaults:
        defaults.append("_self_")
    return tidied(content) | ({"defaults": defaults} if defaults else {})


def group_content(group_and_name: str, folders: Sequence[Path]) -> dict[str, Any]:
    group, _, name = group_and_name.partition("/")
    content: dict[str, Any] = {}
    for path in reversed(files_named(group_and_name, folders)):
        content = merged(content, _placed(path, group, name))
    return content


class FolderSource(ConfigSource):
    @staticmethod
    def scheme() -> str:
        return "hyperlaunch"

    @classmethod
    def address(cls, folders: Sequence[Path]) -> str:
        return f"{cls.scheme()}://{':'.join(quote(str(folder)) for folder in folders)}"

    @property
    def folders(self) -> tuple[Path, ...]:
        return tuple(Path(unquote(part)) for part in self.path.split(":"))

    def load_config(self, config_path: str) -> ConfigResult:
        content = group_content(config_path.removesuffix(".yaml"), self.folders)
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(content), {"package": "_global_"})

    def available(self) -> bool:
        return True

    def is_config(self, config_path: str) -> bool:
        return bool(files_named(config_path.removesuffix(".yaml"), self.folders))

    def is_group(self, config_path: str) -> bool:
        return any((folder / config_path).is_dir() for folder in self.folders)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return sorted({path.stem for folder in self.folders for path in (folder / config_path).glob("*.y*ml")})
