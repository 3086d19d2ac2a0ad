"""Answers that were made earlier, here or elsewhere, for an evaluation that loads no model."""

from collections import defaultdict, deque
from dataclasses import replace
from typing import Any, NamedTuple

from launcher.data.cache import key_of
from launcher.data.evaluation import reading_settings
from launcher.data.prompts import Prompt
from launcher.data.reading import Reader
from launcher.data.sources import list_files
from launcher.data.turns import with_plain_names
from launcher.recipe.schema import Config
from launcher.support.errors import Refusal

# Ours, that of SageMaker's inference_only task, and Bedrock's.
_COLUMNS = ("prediction", "inference", "modelresponses")


class GivenAnswer(NamedTuple):
    origin: str
    prompt: Prompt
    text: str


def _answer_in(columns: dict[str, Any], origin: str) -> str:
    fields = with_plain_names(columns)
    answer = next((fields[name] for name in _COLUMNS if fields.get(name) is not None), None)
    if isinstance(answer, list) and len(answer) == 1 and isinstance(answer[0], dict):
        answer = answer[0].get("response")
    if not isinstance(answer, str | int | float):
        raise Refusal(f"{origin}: the model's answer should be the text in a column named prediction.")
    return str(answer)


def _read(config: Config, split: str) -> list[GivenAnswer]:
    listing, answers = list_files(config, split), []
    reader = Reader(listing.files, reading_settings(config, split, listing, prompts=True))
    for place, prompt in reader:
        assert isinstance(prompt, Prompt)
        origin, kept = place.describe(listing.files), prompt.columns.get("columns")
        text = _answer_in(prompt.columns, origin)
        answers.append(GivenAnswer(origin, replace(prompt, columns=kept) if isinstance(kept, dict) else prompt, text))
    reader.findings.require_no_problems()
    if not answers:
        raise Refusal(f"recipes.{split}: {listing.files[0].name} has no records.")
    return answers


def given_answers(config: Config) -> tuple[list[GivenAnswer], list[str] | None]:
    """The model's, and the base's to the same prompts in the same order."""
    answers = _read(config, "evaluation.answers")
    if not config.recipes.evaluation.base_answers:
        return answers, None
    by_prompt: dict[str, deque[str]] = defaultdict(deque)
    for answer in _read(config, "evaluation.base_answers"):
        by_prompt[key_of(answer.prompt.turns)].append(answer.text)
    paired = []
    for answer in answers:
        if not (texts := by_prompt[key_of(answer.prompt.turns)]):
            raise Refusal(
                f"recipes.evaluation.base_answers has no answer to the prompt at {answer.origin}. "
                "Both files need the same prompts, in any order."
            )
        paired.append(texts.popleft())
    return answers, paired
