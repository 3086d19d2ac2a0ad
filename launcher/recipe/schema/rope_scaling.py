"""`recipes.model.rope_scaling`: how to stretch the model's rotary position embeddings over a longer context."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from launcher.recipe.schema.base import Section

_KEYS_OF_ONE_TYPE = {
    **dict.fromkeys(("beta_fast", "beta_slow", "attention_factor"), "yarn"),
    **dict.fromkeys(("low_freq_factor", "high_freq_factor"), "llama3"),
}


class RopeScaling(Section):
    """RoPE scaling, with the keys of `rope_scaling` in a config.json. The type alone may stand for it."""

    rope_type: Literal["auto", "yarn", "linear", "llama3"] = "auto"
    """`auto` is the model's own type, or else `yarn`. `model.rope_scaling=TYPE` is short for this key."""
    factor: float | None = Field(default=None, ge=1)
    """How far to stretch the positions. By default, as far as `data.max_length` needs."""
    original_max_position_embeddings: int | None = Field(default=None, ge=1)
    """The context window that is stretched, by default the one in the model's config.json."""
    beta_fast: float | None = Field(default=None, gt=0)
    """For `yarn`: frequencies with more rotations than this in the original window are not scaled."""
    beta_slow: float | None = Field(default=None, gt=0)
    """For `yarn`: frequencies with fewer rotations than this are scaled by the whole factor."""
    attention_factor: float | None = Field(default=None, gt=0)
    """For `yarn`: multiplies the queries and the keys. By default it follows from the factor."""
    low_freq_factor: float | None = Field(default=None, gt=0)
    """For `llama3`: as `beta_slow`. It is 1 unless the model has its own."""
    high_freq_factor: float | None = Field(default=None, gt=0)
    """For `llama3`: as `beta_fast`. It is 4 unless the model has its own."""

    @model_validator(mode="before")
    @classmethod
    def _accept_other_spellings(cls, given: Any) -> Any:
        if isinstance(given, str):
            return {"rope_type": given}
        if isinstance(given, dict) and "type" in given:  # Its older name, which many model cards still use.
            renamed = dict(given)
            renamed["rope_type"] = renamed.pop("type")
            return renamed
        return given

    @model_validator(mode="after")
    def _check_keys_of_type(self) -> Self:
        for key, rope_type in _KEYS_OF_ONE_TYPE.items():
            if getattr(self, key) is not None and self.rope_type != rope_type:
                raise ValueError(f"{key} belongs to rope_type={rope_type}. Set that type, or remove {key}")
        return self
