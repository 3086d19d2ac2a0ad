"""Write catalog.md and keys.md in docs/reference, and a launcher script for each recipe file that has none."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path, PurePosixPath
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from pydantic.fields import FieldInfo  # noqa: E402

from launcher.recipe.keys import affects_model, is_section, union_members  # noqa: E402
from launcher.recipe.listing import RecipeEntry, group_entries, recipe_entries  # noqa: E402
from launcher.recipe.schema import Config  # noqa: E402
from launcher.recipe.yaml_files import read_table, to_yaml  # noqa: E402
from launcher.support.files import write_atomically  # noqa: E402
from launcher.support.resources import COLLECTION  # noqa: E402

REFERENCE = ROOT / "docs" / "reference"
GENERATED = "<!-- Written by `python docs/generate.py`. -->"
TYPE_NAMES = {str: "text", int: "integer", float: "number", bool: "true or false", Any: "any"}
CHOICE_FIELDS = {"cluster": "type", "recipes.technique": "name"}
BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
SCRIPT = """\
#!/usr/bin/env bash
# {purpose}
set -euo pipefail
root="${{SAGEMAKER_TRAINING_LAUNCHER_DIR:-$(dirname "${{BASH_SOURCE[0]}}")/../..}}"

HYDRA_FULL_ERROR=1 exec python3 "$root/main.py" \\
  recipes={name} \\
  cluster="${{CLUSTER:-slurm}}" \\
  container="${{CONTAINER:-}}" \\
  recipes.exp_manager.exp_dir="${{EXP_DIR:-}}" \\
  recipes.data.train="${{TRAIN_DIR:-}}" \\
  recipes.data.val="${{VAL_DIR:-}}" \\
  "$@"
"""


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def script_path(recipe: str) -> Path:
    name = PurePosixPath(recipe)
    return ROOT / "launcher_scripts" / (name.parent.name or name.name) / f"run_{name.name}.sh"


def _recipe_row(entry: RecipeEntry) -> list[str]:
    file, script = f"../../recipes_collection/recipes/{entry.name}.yaml", script_path(entry.name).relative_to(ROOT)
    described = [entry.model, entry.technique, entry.tuning, entry.hardware]
    return [f"[`{entry.name}`]({file})", *described, f"[script](../../{script})"]


def _size_defaults_table() -> str:
    defaults = read_table(COLLECTION / "size_defaults.yaml")
    limits = defaults["size_limits_billions"]
    rows = [
        [technique, tuning, *(f"{rate:g}, {batch}" for rate, batch in zip(*values.values(), strict=True))]
        for technique, by_tuning in defaults["training"].items()
        for tuning, values in by_tuning.items()
    ]
    return table(["Technique", "Tuning", *(f"Under {limit}B" for limit in limits), "Larger"], rows)


def catalog_page() -> str:
    entries = [entry for entry in recipe_entries((COLLECTION,)) if entry.origin == "shipped"]
    parts = [
        f"# Recipes and models\n\n{GENERATED}",
        "`hyperlaunch list WORDS` searches this catalog. You can also combine any model, technique and tuning method "
        "on the command line, with or without a recipe: see [Recipes](../guides/recipes.md). The hardware column shows "
        "what the planner estimates to fit. It has not been measured.",
        "Each recipe has a launcher script. The script reads `TRAIN_DIR`, `VAL_DIR`, `EXP_DIR`, `CONTAINER` and "
        "`CLUSTER` (`slurm` by default), and passes its arguments on as overrides:",
        "```sh\nTRAIN_DIR=/fsx/chats.jsonl launcher_scripts/qwen/run_qwen3_8b_qlora_fsdp.sh dry_run=true\n```",
    ]

    def family(entry: RecipeEntry) -> str:
        return script_path(entry.name).parent.name

    for name, members in groupby(sorted(entries, key=family), key=family):
        headings = ["Recipe", "Model", "Technique", "Tuning", "Hardware", "Script"]
        parts += [f"## {name}", table(headings, map(_recipe_row, members))]
    models = group_entries((COLLECTION,))["model"]
    return "\n\n".join(
        [
            *parts,
            "## Models",
            "For any other model, give a Hugging Face Hub id or a folder: `model=OWNER/NAME` or `model=/some/folder`.",
            table(["`model=`", "Hub id"], ([f"`{name}`", hub_id] for name, hub_id in models.items())),
            "## Learning rate and global batch size",
            "Each cell gives the default learning rate and global batch size. These are common starting points, not "
            "tuned values. The model's size is read from its name, and a name without a size counts as 8B.",
            _size_defaults_table() + "\n",
        ]
    )


def _constraints(annotation: Any) -> Iterator[Any]:
    for argument in get_args(annotation):
        yield from argument.metadata if isinstance(argument, FieldInfo) else [argument]
        if get_origin(argument) is Annotated:
            yield from _constraints(argument)


def _type_name(annotation: Any) -> str:
    origin = get_origin(annotation)
    if origin is Literal:
        return ", ".join(f"`{value}`" for value in get_args(annotation))
    if origin in (list, tuple, dict):
        items = union_members(get_args(annotation)[-1 if origin is dict else 0])
        return f"{'map' if origin is dict else 'list'} of {' or '.join(map(_type_name, items))}"
    return "entries" if is_section(annotation) else TYPE_NAMES.get(annotation, annotation.__name__)


def _values(field: FieldInfo) -> str:
    kinds = (_type_name(member) for member in union_members(field.annotation) if member is not NoneType)
    bounds = [
        f"{sign} {getattr(constraint, name):,}"
        for constraint in [*field.metadata, *_constraints(field.annotation)]
        for name, sign in BOUNDS.items()
        if isinstance(getattr(constraint, name, None), int | float)
    ]
    return " or ".join(dict.fromkeys(kinds)) + (f" ({', '.join(bounds)})" if bounds else "")


def _default(key: str, field: FieldInfo) -> str:
    if field.is_required():
        if "pinned." in key:
            return "set at launch"
        return "required" if ".N." in key or key.endswith(".teacher") else "set by the config group"
    if key in ("recipes.training.learning_rate", "recipes.training.global_batch_size"):
        return "[by method and size](catalog.md#learning-rate-and-global-batch-size)"
    value = field.get_default(call_default_factory=True, validated_data={})
    return "" if value in (None, [], {}, ()) else f"`{to_yaml([value], flow=True).strip()[1:-1]}`"


@dataclass(frozen=True)
class KeyRow:
    """A row of keys.md, with the section that it belongs to."""

    section: str  # Such as `recipes.data`.
    choice: str | None  # Such as `dpo`, in a section whose keys depend on the technique or the cluster.
    cells: tuple[str, ...]


def _choice(section: Any, path: str) -> str | None:
    selector = CHOICE_FIELDS.get(path)
    return get_args(section.model_fields[selector].annotation)[0] if selector else None


def _key_rows(section: Any, path: str = "") -> Iterator[KeyRow]:
    """Yield a section's own keys, and then the keys of its subsections."""
    subsections = []
    descriptions = section.descriptions()
    for name, field in section.model_fields.items():
        key = f"{path}.{name}".lstrip(".")
        members = union_members(field.annotation)
        for member in members:
            if is_section(member):
                subsections.append((member, key))
            elif get_origin(member) is list:
                subsections += [(item, f"{key}.N") for item in union_members(get_args(member)[0]) if is_section(item)]
        if not any(map(is_section, members)):
            assert name in descriptions, f"{key} has no docstring"
            mark = " †" if affects_model(key) else ""
            cells = (f"`{key}`{mark}", _values(field), _default(key, field), " ".join(descriptions[name].split()))
            yield KeyRow(path, _choice(section, path), cells)
    for subsection, key in subsections:
        yield from _key_rows(subsection, key)


def _heading(section: str, choices: list[str]) -> str:
    if not choices:
        return section or "Top level"
    selection = f"{section.rpartition('.')[2]}={', '.join(choices)}"
    return f"Shared by {selection}" if len(choices) > 1 else selection


def keys_page() -> str:
    """Return keys.md. A key that several techniques or clusters share is listed once, under a heading for them all."""
    choices_by_row: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for row in _key_rows(Config):
        choices = choices_by_row.setdefault((row.section, row.cells), [])
        if row.choice:
            choices.append(row.choice)
    tables: dict[str, list[tuple[str, ...]]] = {}
    for (section, cells), choices in choices_by_row.items():
        tables.setdefault(_heading(section, choices), []).append(cells)
    parts = [
        f"# Config keys\n\n{GENERATED}",
        "Set a key in a recipe file, or on the command line as `KEY=VALUE`. † marks a key that can affect the trained "
        "model, and therefore the default run name. `N` stands for a list index, starting at 0. Keys that several "
        'techniques or clusters have in common are listed once, under a "Shared by" heading.',
    ]
    for heading, rows in tables.items():
        parts += [f"## {heading}", table(["Key", "Values", "Default", "Meaning"], rows)]
    return "\n\n".join(parts) + "\n"


def pages() -> dict[Path, str]:
    return {REFERENCE / "catalog.md": catalog_page(), REFERENCE / "keys.md": keys_page()}


def main() -> None:
    for path, text in pages().items():
        write_atomically(path, text)
    for entry in recipe_entries((COLLECTION,)):
        if entry.origin == "shipped" and not (path := script_path(entry.name)).exists():
            write_atomically(path, SCRIPT.format(purpose=entry.purpose, name=entry.name))
            path.chmod(0o755)


if __name__ == "__main__":
    main()
