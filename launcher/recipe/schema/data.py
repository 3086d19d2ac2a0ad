"""`recipes.data`: the datasets, and how they are read."""

import glob
import math
import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, ValidationInfo, model_validator

from launcher.recipe.schema.base import (
    BUILTIN,
    RUNTIME_ONLY,
    Section,
    as_list,
    exists,
    folder_or_s3,
    input_path,
    must_exist,
)

HUB = "hf://datasets/"
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]+$")


def is_pattern(source: str) -> bool:
    return any(character in source for character in "*?[")


def is_hub_id(source: str) -> bool:
    """Return whether this looks like `owner/name[@refs/...]` on the Hugging Face Hub, and not like a mistyped path."""
    name = re.split(r"@refs(?:/|%2[Ff])", source)[0]
    shaped = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not _FILE_SUFFIX.search(name)
    return bool(shaped) and not exists(source.partition("/")[0])


def matches(pattern: str) -> list[str]:
    return sorted(glob.glob(os.path.expanduser(pattern), recursive=True))  # noqa: PTH111, PTH207


def _check_source(value: str, info: ValidationInfo) -> str:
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


def _check_folder(value: str) -> str:
    return folder_or_s3(value)


def _check_encoding(name: str) -> str:
    try:
        "text".encode(name)
    except (LookupError, ValueError):
        raise ValueError(
            f"{name!r} is not a text encoding. Use one of Python's names, such as cp1251, shift_jis, gbk or euc_kr"
        ) from None
    return name


Source = Annotated[str, Field(min_length=1), AfterValidator(_check_source)]


class Columns(Section):
    """The dataset's column names, for when they cannot be detected."""

    prompt: str | None = None
    """The column that holds the prompt."""
    completion: str | None = None
    """The column that holds the answer to train on."""
    chosen: str | None = None
    """The column that holds the preferred answer."""
    rejected: str | None = None
    """The column that holds the rejected answer."""
    text: str | None = None
    """The column that holds raw text."""
    messages: str | None = None
    """The column that holds a whole conversation."""
    images: str | None = None
    """The column that holds a record's picture, or a list of its pictures."""


class Data(Section):
    """The training and validation data."""

    train: Source | list[Source] | None = None
    """The training dataset: a file, folder, glob, `s3://` location or Hugging Face dataset, or a list of them."""
    weights: Annotated[list[PositiveFloat] | None, BeforeValidator(as_list)] = None
    """Each training source's share of the examples, such as `[3,1]`. Smaller sources are repeated to reach it."""
    val: Source | list[Source] | None = None
    """The validation (eval) dataset, given like `train`."""
    val_fraction: float = Field(default=0.0, ge=0, lt=1)
    """The fraction of the training data to hold out as a validation split, drawn by `run.seed`."""
    max_length: int = Field(default=2048, ge=2, le=2**24)
    """The maximum sequence length (context length) of one example, in tokens."""
    overlong: Literal["truncate", "drop"] = "truncate"
    """What happens to a conversation over `max_length`: its end is cut off, or it is dropped."""
    max_lost: float = Field(default=0.5, ge=0, le=1)
    """Refuse the data if more than this fraction of it is dropped or truncated."""
    limit: int | None = Field(default=None, ge=1)
    """Use only the first N training records. With `weights`, each source gives its share of them."""
    system_prompt: str | None = None
    """A system message for conversations that have none."""
    inherit_system_prompt: bool = True
    """Keep the system prompt that an earlier run saved with the model or the adapter, unless there is a new one."""
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = None
    """The encoding of text files that are not in UTF-8, UTF-16 or Windows-1252, such as `cp1251` or `shift_jis`."""
    ignore_columns: Annotated[list[str], BeforeValidator(as_list)] = Field(default_factory=list)
    """Columns that are not read, such as `[reasoning]`. Rewards and metrics still get them."""
    columns: Columns = Columns()
    image_max_tokens: int | None = Field(default=None, ge=1)
    """The most image tokens for one picture, which is scaled down to fit. By default, the model's processor decides."""
    image_folder: Annotated[Annotated[str, AfterValidator(_check_folder)] | None, RUNTIME_ONLY] = None
    """The folder or `s3://` prefix where pictures' relative paths start. By default, it is that of their data file."""
    allow_image_urls: Annotated[bool, RUNTIME_ONLY] = False
    """Download the pictures that the data gives as `http://` or `https://` URLs."""

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        sources = as_list(self.train or [])
        if self.weights is not None and sources and len(self.weights) != len(sources):
            raise ValueError(
                f"weights has {len(self.weights)} number(s), and train has {len(sources)} source(s). Give one weight "
                "for each source, as in recipes.data.train=[a.jsonl,b.jsonl] recipes.data.weights=[3,1]"
            )
        if self.limit and self.limit < len(self.shares):
            raise ValueError(f"limit={self.limit} leaves no record for some of the {len(sources)} weighted sources")
        return self

    @property
    def shares(self) -> list[float]:
        """The weights as fractions that add up to 1. Empty unless there are several sources to mix."""
        if not self.weights or len(self.weights) < 2:
            return []
        scaled = [weight / max(self.weights) for weight in self.weights]  # Their own sum could overflow.
        return [weight / math.fsum(scaled) for weight in scaled]

    def unused_keys(self) -> dict[str, str]:
        unused = {"val_fraction": "data.val is the validation data"} if self.val else {}
        return unused if self.shares else unused | {"weights": "there is only one training source"}
