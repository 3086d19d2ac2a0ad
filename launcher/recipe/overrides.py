"""Overrides as people type them. The schema says which keys hold text, and text is taken as typed."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from types import NoneType
from typing import Any, get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from launcher.recipe.catalog import GROUPS
from launcher.recipe.keys import is_section, types_at
from launcher.recipe.schema.base import exists
from launcher.recipe.yaml_files import parse_yaml
from launcher.support.errors import Refusal

_MOST_SWEEP_RUNS = 1000
_SWEEP_FUNCTIONS = ("range(", "choice(", "sort(", "shuffle(")


@dataclass(frozen=True)
class Override:
    key: str
    text: str
    deletes: bool = False

    @classmethod
    def parse(cls, argument: str) -> "Override":
        # The schema knows every key, so Hydra's `+` and `++` make no difference.
        key, equals, text = argument.partition("=")
        if not (equals or key.startswith("~")) or not key.lstrip("+~"):
            raise Refusal(f"{key!r} is not an override. Write KEY=VALUE, such as recipes.data.train=data.jsonl.")
        return cls(key.lstrip("+~"), text, deletes=key.startswith("~"))

    @property
    def picks_group(self) -> bool:
        return self.key in GROUPS

    @property
    def keeps_default(self) -> bool:
        """An empty value, as an unset shell variable gives. In a map such as `env_vars` it is a value."""
        parent = types_at(self.key.rpartition(".")[0])
        return not self.text and not self.deletes and not any(get_origin(member) is dict for member in parent)

    def value(self) -> Any:
        types = types_at(self.key)
        if self.text == "null" and NoneType in types:
            return None
        opens = {"[": list, "{": dict}.get(self.text[:1])
        takes_it = any(
            member is Any or get_origin(member) is opens or (opens is dict and is_section(member)) for member in types
        )
        if opens is None or not takes_it or exists(self.text):
            return self.text
        if opens is dict and ": " not in self.text:  # Hydra's {a:1}, which YAML reads as one word.
            return _hydra_parse(self).value()
        return parse_yaml(self.text, self.key)


def _hydra_parse(override: Override) -> Any:
    try:
        return OverridesParser.create().parse_override(f"key={override.text}")
    except HydraException:
        raise Refusal(f"{override.key}: cannot read the value. Put quotes around each text in it.") from None


def _split_at_commas(text: str) -> list[str]:
    """Split at the commas outside brackets. A value in quotes may hold commas."""
    values, start, depth = [], 0, 0
    for index, character in enumerate(f"{text},"):
        depth += (character in "[{") - (character in "]}")
        value = text[start:index]
        opens_quote = value[:1] in ("'", '"')
        closes_quote = opens_quote and len(value) > 1 and value[-1] == value[0]
        if index == len(text) or (character == "," and (closes_quote or (depth <= 0 and not opens_quote))):
            values.append(value[1:-1] if closes_quote else value)
            start, depth = index + 1, 0
    return values


def _sweep_values(override: Override) -> list[str]:
    if override.text.startswith(_SWEEP_FUNCTIONS):
        return list(itertools.islice(_hydra_parse(override).sweep_string_iterator(), _MOST_SWEEP_RUNS + 1))
    return _split_at_commas(override.text)


def expand_sweep(arguments: Sequence[str]) -> list[list[str]]:
    """Hydra's multirun: one list of overrides for each combination of the comma-separated values."""
    options = []
    for argument in arguments:
        override = Override.parse(argument)
        options.append([argument] if override.deletes else [f"{override.key}={v}" for v in _sweep_values(override)])
    runs = [list(run) for run in itertools.islice(itertools.product(*options), _MOST_SWEEP_RUNS + 1)]
    if len(runs) > _MOST_SWEEP_RUNS:
        raise Refusal(f"The sweep has more than {_MOST_SWEEP_RUNS} runs. Give fewer values.")
    return runs
