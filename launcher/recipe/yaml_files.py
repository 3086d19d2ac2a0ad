"""Recipe files in YAML. Scalars stay text, so that the schema decides what `007`, `no` or `1e-4` mean."""

from pathlib import Path
from typing import Any, ClassVar

import yaml

from launcher.support.errors import Refusal
from launcher.support.files import read_text

_MOST_BYTES = 2**20
_MOST_VALUES = 100_000  # Aliases can make a tiny file expand without end.
_KEPT_TAGS = ("tag:yaml.org,2002:null", "tag:yaml.org,2002:merge")


class _TextLoader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        start: [resolver for resolver in resolvers if resolver[0] in _KEPT_TAGS]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def parse_yaml(text: str, source: object) -> Any:
    try:
        content = yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise Refusal(f"{source}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError):
        raise Refusal(f"{source}: not valid YAML: it has control characters or is nested too deeply.") from None
    pending = [content]
    for _ in range(_MOST_VALUES):
        if not pending:
            return content
        value = pending.pop()
        pending.extend(value.values() if isinstance(value, dict) else value if isinstance(value, list) else ())
    raise Refusal(f"{source} expands to more than {_MOST_VALUES:,} values. Remove its nested aliases.")


def read_yaml(path: Path) -> dict[str, Any]:
    if path.is_file() and path.stat().st_size > _MOST_BYTES:
        raise Refusal(f"{path} is over 1 MiB, too large for a recipe. Data goes in recipes.data.train.")
    content = parse_yaml(read_text(path), path)
    if not isinstance(content, dict | None):
        raise Refusal(f"{path} must hold keys and values, such as `recipes:` with sections under it.")
    return content or {}


def to_yaml(content: Any) -> str:
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=120)
