"""`recipes.data`."""

import glob
import os
import re
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, Field, ValidationInfo

from launcher.recipe.schema.base import BUILTIN, Section, exists, input_path, must_exist

HUB = "hf://datasets/"
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]+$")


def is_pattern(source: str) -> bool:
    return any(character in source for character in "*?[")


def is_hub_id(source: str) -> bool:
    """Whether this reads as `owner/name` on the hub, and not as a mistyped path."""
    shaped = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not _FILE_SUFFIX.search(source)
    return bool(shaped) and not exists(source.partition("/")[0])


def matches(pattern: str) -> list[str]:
    return sorted(glob.glob(os.path.expanduser(pattern), recursive=True))  # noqa: PTH111, PTH207


def _source(value: str, info: ValidationInfo) -> str:
    if value.startswith((BUILTIN, "s3://", HUB)) or is_hub_id(value):
        return value
    if "://" in value:
        raise ValueError(f"{value.partition('://')[0]}:// cannot be read. Give a path, s3://... or {HUB}OWNER/NAME")
    if exists(value) or not is_pattern(value):
        return input_path(value, info)
    if matches(value):
        return os.path.normpath(Path(glob.escape(str(Path.cwd()))) / Path(value).expanduser())
    if must_exist(info):
        raise ValueError(f"no file matches {value}")
    return value


Source = Annotated[str, Field(min_length=1), AfterValidator(_source)]


class Columns(Section):
    prompt: str | None = None
    """The column that holds the prompt."""
    completion: str | None = None
    """The column that holds the answer to learn."""
    chosen: str | None = None
    """The column that holds the preferred answer."""
    rejected: str | None = None
    """The column that holds the other answer."""
    text: str | None = None
    """The column that holds raw text."""
    messages: str | None = None
    """The column that holds a whole conversation."""


class Data(Section):
    train: Source | list[Source] | None = None
    """The training data: a file, folder, glob, `s3://` location or hub data set, or a list of them."""
    val: Source | list[Source] | None = None
    """The validation data, given like `train`."""
    val_fraction: float = Field(default=0.0, ge=0, lt=1)
    """The share of the training data to hold out for validation, drawn by `run.seed`."""
    max_length: int = Field(default=2048, ge=2, le=2**24)
    """The most tokens in one example."""
    overlong: Literal["truncate", "drop"] = "truncate"
    """What becomes of a conversation over `max_length`: it loses its end, or it is left out."""
    max_lost: float = Field(default=0.5, ge=0, le=1)
    """Refuse the data when more than this share of it is dropped or cut off."""
    limit: int | None = Field(default=None, ge=1)
    """Use only the first N training records."""
    system_prompt: str | None = None
    """A system turn for conversations that have none."""
    columns: Columns = Columns()

    def unused_keys(self) -> dict[str, str]:
        return {"val_fraction": "data.val is the validation data"} if self.val else {}
