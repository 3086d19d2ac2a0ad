"""`recipes.data`."""

from typing import Annotated

from pydantic import AfterValidator, Field, ValidationInfo

from launcher.recipe.schema.base import Section, shipped_or_input_path


def _source(value: str, info: ValidationInfo) -> str:
    return value if "://" in value else shipped_or_input_path(value, info)


Source = Annotated[str, AfterValidator(_source)]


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


class Data(Section):
    train: Source | list[Source] | None = None
    """The training data."""
    val: Source | list[Source] | None = None
    """The validation data."""
    val_fraction: float = Field(default=0.0, ge=0, lt=1)
    """The share of the training data to hold out for validation."""
    max_length: int = Field(default=2048, ge=2, le=2**24)
    """The most tokens in one example."""
    limit: int | None = Field(default=None, ge=1)
    """Use only the first N training records."""
    system_prompt: str | None = None
    """A system turn for conversations that have none."""
    columns: Columns = Columns()
