"""`recipes.technique.judge`: the LLM judge or reward model that scores completions in `rlaif` and in evaluation."""

from pathlib import Path
from typing import Annotated, ClassVar, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from launcher.recipe.schema.base import BUILTIN, RUNTIME_ONLY, Section, absolute, exists, input_path
from launcher.support.files import read_text
from launcher.support.resources import COLLECTION

BEDROCK = "bedrock/"
JUDGE_KEY = "JUDGE_API_KEY"
_RUBRICS = COLLECTION / "rubrics"
_CHAT_KEYS = (
    "model",
    "url",
    "rubric",
    "max_score",
    "max_tokens",
    "concurrency",
    "timeout_seconds",
    "retries",
    "send_images",
)


def rubric_path(rubric: str) -> Path:
    return _RUBRICS / f"{rubric.removeprefix(BUILTIN)}.jinja" if rubric.startswith(BUILTIN) else Path(rubric)


def _require_jinja(path: str) -> None:
    from jinja2 import Environment, TemplateSyntaxError

    try:
        Environment().parse(read_text(Path(path)))
    except TemplateSyntaxError as error:
        raise ValueError(f"{path}, line {error.lineno}: {(error.message or '').rstrip('.')}") from None


def _check_model_name(value: str, info: ValidationInfo) -> str:
    return input_path(value, info) if exists(value) or value.startswith(("/", ".", "~")) else value


def _check_rubric(value: str, info: ValidationInfo) -> str:
    shipped = sorted(path.stem for path in _RUBRICS.glob("*.jinja"))
    if value.removeprefix(BUILTIN) in shipped:
        return BUILTIN + value.removeprefix(BUILTIN)
    if value.startswith(BUILTIN):
        raise ValueError(f"the built-in rubrics are {', '.join(shipped)}")
    if exists(value):
        _require_jinja(absolute(value))
    return input_path(value, info)


ModelName = Annotated[str, AfterValidator(_check_model_name)]
RubricName = Annotated[str, AfterValidator(_check_rubric)]


class Judge(Section):
    """A chat model at a URL or on Bedrock, or a local reward model."""

    key: ClassVar[str] = "recipes.technique.judge"

    model: str | None = None
    """The judge's name at `url`, or `bedrock/MODEL_ID` for Bedrock's Converse API."""
    url: Annotated[str | None, RUNTIME_ONLY] = None
    """An OpenAI-compatible endpoint, such as `http://judge:8000/v1`. Its key comes from `JUDGE_API_KEY`."""
    reward_model: ModelName | None = None
    """A Hugging Face id or folder of a sequence classifier with one output, to use instead of a chat model."""
    rubric: RubricName = f"{BUILTIN}helpfulness"
    """The judge's prompt: a Jinja2 file, or `builtin:NAME` from recipes_collection/rubrics, such as correctness."""
    max_score: float = Field(default=10.0, gt=0)
    """The judge scores from 0 to this. The reward is the score divided by it."""
    weight: float = 1.0
    """The judge's weight relative to `rewards`."""
    max_tokens: PositiveInt = 2048
    """The maximum length of the judge's reply, including its reasoning."""
    send_images: bool = False
    """Send a prompt's pictures to the judge, whose model must take them. Otherwise it reads `<image>` for each."""
    concurrency: Annotated[PositiveInt, RUNTIME_ONLY] = Field(default=16, le=1024)
    """Concurrent requests over the whole job, but at least one per rank."""
    timeout_seconds: Annotated[float, RUNTIME_ONLY] = Field(default=120.0, gt=0)
    """How long one request may take."""
    retries: Annotated[NonNegativeInt, RUNTIME_ONLY] = 5
    """Retries after a request is throttled, fails, stalls or gets no readable score."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, value: str | None) -> str | None:
        parts = urlsplit(value or "")
        if value and (parts.scheme not in ("http", "https") or not parts.hostname):
            raise ValueError("must start with http:// or https://, as in http://judge:8000/v1")
        if parts.username or parts.password:
            raise ValueError(f"must hold no credentials; put the key in the variable {JUDGE_KEY}")
        return value

    @model_validator(mode="after")
    def _check_one_judge(self) -> Self:
        on_bedrock = (self.model or "").startswith(BEDROCK)
        if not (self.reward_model or (self.model and on_bedrock != bool(self.url))):
            raise ValueError(
                f"name one judge: {self.key}.url and .model for an OpenAI-compatible endpoint, "
                f".model={BEDROCK}MODEL_ID alone for Bedrock, or .reward_model for a local reward model"
            )
        return self

    def unused_keys(self) -> dict[str, str]:
        return dict.fromkeys(_CHAT_KEYS if self.reward_model else (), "reward_model is the judge")
