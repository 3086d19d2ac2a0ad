"""Convert a record to a prompt for the model to answer, in reinforcement learning or in evaluation."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from launcher.data.examples import Example
from launcher.data.files.csv_reader import normalize_name
from launcher.data.files.limits import BadRecord
from launcher.data.formats.columns import LABELS, RecordFormat, detect_format, detect_prompt_format
from launcher.data.formats.conversations import parse_conversation
from launcher.data.formats.messages import Tool, Turn, without_loss_masks
from launcher.data.formats.turns import holds_turns
from launcher.data.formats.values import Fields, decode_json, normalize_keys
from launcher.data.images.markers import digests_in, readable
from launcher.data.images.store import image_path

_ANSWERS = ("ground_truth", "answer", "reference_answer", "solution", "completion", "output", "response", "target")
_REFERENCES = ("reference", "references", "answers", "gold", "referenceresponse")


@dataclass(frozen=True, slots=True)
class Prompt:
    """A prompt, with the rest of its record, which goes to the rewards."""

    turns: list[Turn]
    tools: list[Tool]
    columns: dict[str, Any]  # The record's other fields, by the names that the file gives them.
    ground_truth: Any
    is_text: bool  # The file has it as a string, and not as messages.
    template_kwargs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, example: Example) -> "Prompt":
        """Return the prompt that an example was tokenized from."""
        return cls(*json.loads(example.extra))

    def to_bytes(self) -> bytes:
        values = [self.turns, self.tools, self.columns, self.ground_truth, self.is_text, self.template_kwargs]
        return json.dumps(values, default=str).encode()

    @property
    def image_digests(self) -> list[str]:
        return [digest for turn in self.turns for digest in digests_in(turn["content"])]

    @property
    def image_paths(self) -> list[str]:
        """The pictures' files in the cache, in order."""
        return [str(image_path(digest)) for digest in self.image_digests]

    @property
    def readable_turns(self) -> list[Turn]:
        """The turns with `<image>` for each picture, for rewards, judges and people."""
        return [turn | {"content": readable(turn["content"])} for turn in self.turns]

    def as_columns(self) -> dict[str, Any]:
        paths = self.image_paths
        return self.columns | {"ground_truth": self.ground_truth} | ({"image_paths": paths} if paths else {})


def _ground_truth(fields: dict[str, Any], columns: RecordFormat) -> Any:
    if columns.completion:
        return fields[columns.completion]
    verl = fields.get("reward_model")  # verl's datasets have the answer in this object.
    if isinstance(verl, str) and verl.startswith("{"):
        verl = decode_json(verl, "reward_model")
    nested = verl.get("ground_truth") if isinstance(verl, dict) else None
    names = (*_ANSWERS, *LABELS) if columns.prompt == "text" else _ANSWERS
    return next((value for value in (nested, *map(fields.get, names)) if value not in (None, "")), None)


def _parse_prompt(
    record: dict[str, Any], fields: dict[str, Any], mapped: dict[str, str], system_prompt: str | None
) -> Prompt | None:
    """Return the record's prompt, or None if no column is known to hold it. `fields` has the normalized keys."""
    columns = detect_prompt_format(fields, mapped)
    if columns is None:
        return None
    conversation = parse_conversation(fields, replace(columns, completion=None), system_prompt)
    truth = _ground_truth(fields, columns)
    turns = without_loss_masks(conversation.turns)
    if turns and turns[-1]["role"] == "assistant":  # A full conversation: its last turn is the reference answer.
        answer = turns.pop()["content"]
        is_masked = columns.messages and "weight" in conversation.turns[-1]  # It is not meant as a good answer.
        truth = answer if truth is None and not is_masked else truth
    name = columns.prompt or columns.messages or ""
    if not any(turn["content"].strip() for turn in turns if turn["role"] != "system"):
        raise BadRecord.in_field(name, "the prompt is empty")
    is_text = bool(columns.prompt) and isinstance(fields[name], str) and not holds_turns(fields[name])
    others = {key: value for key, value in record.items() if normalize_name(key) not in ("prompt", "messages")}
    return Prompt(turns, conversation.tools, others, truth, is_text, conversation.template_kwargs)


def _parse_chosen(record: dict[str, Any], fields: Fields, columns: RecordFormat, system: str | None) -> Prompt | None:
    """Return a preference pair's prompt, with the chosen answer as its reference."""
    chosen = parse_conversation(fields, columns, system)
    as_chat = {"messages": without_loss_masks(chosen.turns), "tools": chosen.tools}
    return _parse_prompt(record, as_chat | {"chat_template_kwargs": chosen.template_kwargs}, {}, system_prompt=None)


def parse_prompt(
    record: dict[str, Any], fields: Fields, mapped: dict[str, str], system_prompt: str | None
) -> Prompt | None:
    """Return the prompt for reinforcement learning. A pair with no other reference has its chosen answer as one."""
    prompt = _parse_prompt(record, fields, mapped, system_prompt)
    if prompt and prompt.ground_truth is not None:
        return prompt
    columns = detect_format(fields, mapped)
    if not (columns and columns.chosen and (chosen := _parse_chosen(record, fields, columns, system_prompt))):
        return prompt
    return replace(prompt, ground_truth=chosen.ground_truth) if prompt else chosen


def parse_evaluation_prompt(
    record: dict[str, Any], fields: dict[str, Any], mapped: dict[str, str], system_prompt: str | None
) -> Prompt | None:
    """Parse as `parse_prompt` does, except that the reference answer may also be whatever SFT would train on."""
    columns = detect_format(fields, mapped)
    if columns and columns.chosen:
        return _parse_chosen(record, fields, columns, system_prompt)
    if (prompt := _parse_prompt(record, fields, mapped, system_prompt)) is None:
        return None
    others = map(fields.get, (*_REFERENCES, (columns and columns.completion) or ""))
    truth = next((value for value in (prompt.ground_truth, *others) if value not in (None, "", [])), None)
    return replace(prompt, ground_truth=_unwrapped(truth))


def _unwrapped(truth: Any) -> Any:
    if isinstance(truth, dict) and isinstance(truth.get("text"), list):  # As SQuAD lists its answers.
        return truth["text"] or None
    if isinstance(truth, list) and truth and isinstance(truth[-1], dict) and "content" in truth[-1]:
        return truth[-1]["content"]
    return truth


def comparable_answer(truth: Any, scorer: str) -> Any:
    """Return the text, number or list of them in a reference answer, for a built-in reward or metric to compare."""
    truth = _unwrapped(truth)
    if isinstance(truth, str) and "</think>" in truth:  # The model's own reasoning is not compared either.
        return truth.rpartition("</think>")[2].lstrip()
    if isinstance(truth, dict):  # Such as Nova's {"solution": "8"}.
        named = normalize_keys(truth)
        keys = list(named) if len(named) == 1 else [key for key in (*_ANSWERS, *_REFERENCES, "value") if key in named]
        if len(keys) == 1 or "answer" in keys:
            return comparable_answer(named["answer" if "answer" in keys else keys[0]], scorer)
    if isinstance(truth, dict) or (isinstance(truth, list) and any(isinstance(each, dict) for each in truth)):
        raise BadRecord(
            f"the right answer is an object, and {scorer} cannot tell which of its values to compare. Keep that value "
            "under the key answer, or score with a function of your own"
        )
    return truth
