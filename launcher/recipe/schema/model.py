"""`recipes.model` and `recipes.tuning`."""

import re
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from launcher.recipe.schema.base import KEEPS_RESULT, Section, absolute, as_list, exists, input_path

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
ALL_LINEAR = "all-linear"


class Model(Section):
    name_or_path: str = Field(min_length=1)
    """A hub id, or a folder that holds a transformers model."""
    hf_access_token: Annotated[str | None, KEEPS_RESULT] = None
    """The hub token, by default from `HF_TOKEN`. Saved files hold only a reference to a variable."""
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    """Precision of the arithmetic. `auto` is bfloat16 on a GPU and float32 on a CPU."""
    chat_template: str | None = None
    """A Jinja chat template, or the path of a file with one, in place of the model's own."""
    trust_remote_code: Annotated[bool, KEEPS_RESULT] = False
    """Allow the model's repository to run its own Python code."""

    @field_validator("name_or_path")
    @classmethod
    def _hub_id_or_folder(cls, value: str, info: ValidationInfo) -> str:
        return value if _HUB_ID.fullmatch(value) and not exists(value) else input_path(value, info)

    @field_validator("chat_template")
    @classmethod
    def _text_or_file(cls, value: str | None, info: ValidationInfo) -> str | None:
        if value is None or "{{" in value or "{%" in value:
            return absolute(value) if value and exists(value) else value
        return input_path(value, info)


class Tuning(Section):
    method: Literal["full", "lora", "qlora", "dora"]
    """Train every weight, or adapters: LoRA, LoRA on a 4-bit base, or DoRA."""
    rank: int = Field(default=16, ge=1, le=4096)
    """Rank of the adapters."""
    alpha: float = Field(default=32.0, gt=0)
    """The adapters' output is scaled by alpha / rank."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the adapters' input. Above 0, the result depends on the layout."""
    target_modules: Annotated[list[str], BeforeValidator(as_list)] = Field(default=[ALL_LINEAR], min_length=1)
    """Names of the layers that get adapters, such as `[q_proj,v_proj]`. By default all but the output head."""

    @property
    def uses_adapters(self) -> bool:
        return self.method != "full"

    def unused_keys(self) -> dict[str, str]:
        adapter_keys = () if self.uses_adapters else ("rank", "alpha", "dropout", "target_modules")
        return dict.fromkeys(adapter_keys, "full tuning has no adapters")
