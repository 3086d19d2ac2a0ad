"""Convert the many spellings of a chat turn to the one that chat templates take."""

import json
from dataclasses import replace
from difflib import get_close_matches
from typing import Any

from launcher.data.files.csv_reader import normalize_name
from launcher.data.files.limits import MAX_TURNS, BadRecord
from launcher.data.formats.image_parts import has_pending
from launcher.data.formats.messages import ChatRole, Turn
from launcher.data.formats.parts import (
    LOSS_KEYS,
    NOT_TEXT,
    Calls,
    Part,
    Result,
    Text,
    holds_parts,
    is_trained,
    join_blocks,
    parse_parts,
)
from launcher.data.formats.tools import parse_calls
from launcher.data.formats.values import (
    Fields,
    decode_json,
    describe,
    first_key,
    normalize_keys,
    parse_flag,
    parse_scalar,
)

_CALLERS = ("function_call", "tool_call")  # Speakers whose content is a call.
_SPEAKERS: dict[ChatRole, tuple[str, ...]] = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", "ai", *_CALLERS),
    "tool": ("tool", "function", "observation", "ipython", "function_response", "tool_response"),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_ROLE_KEYS = ("role", "from", "type")
_CONTENT_KEYS = ("content", "value", "text", "parts")
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_CALL_KEYS = ("tool_calls", "function_call")
_USE_PARTS = "Split the content into text parts, and give those that are not to be trained `weight: 0`"
# Keys that would change what is trained, and that we do not read, each with the fix.
_REFUSED_KEYS = {
    **dict.fromkeys(["train_detail", "training_detail", "train_details", "training_details"], _USE_PARTS),
    **dict.fromkeys(["image", "images"], "Give a picture as a part of the content, or in the record's own `images`"),
    **dict.fromkeys(["audio", "audios", "video", "videos"], f"Remove it: {NOT_TEXT}"),
    **dict.fromkeys(["tools", "functions"], "Move it to the record's own `tools`"),
    **dict.fromkeys(["function_calls", "invalid_tool_calls"], "Write the calls as `tool_calls`"),
    "tool_responses": "Give each result a turn of its own, with the role tool",
    "channel": "Put an answer's reasoning in its `reasoning_content`",
    "candidates": "Only a conversation's last turn can have them",
}
KNOWN_KEYS = {*_ROLE_KEYS, *_CONTENT_KEYS, *REASONING_KEYS, *_CALL_KEYS, *LOSS_KEYS, *_REFUSED_KEYS, "masked", "name"}
KNOWN_KEYS |= {"tool_call_id", "refusal", "id", "data", "kwargs", "lc", "additional_kwargs"}


def _unwrap_langchain(given: Fields) -> Fields:
    """Return a LangChain message's own fields. Its serializers nest them, and it keeps a provider's apart."""
    if "type" in given and (key := first_key(given, "data", "kwargs")) and isinstance(given[key], dict):
        given = given | normalize_keys(given[key])
    if isinstance(given.get("additional_kwargs"), dict):
        extra = normalize_keys(given["additional_kwargs"])
        if given.get("tool_calls"):  # They repeat the provider's.
            extra = {key: value for key, value in extra.items() if key not in _CALL_KEYS}
        given = given | {key: value for key, value in extra.items() if not given.get(key)}
    return given


def _speaker(given: Fields, field: str) -> str:
    key = first_key(given, *_ROLE_KEYS) or ("from" if "from" in given else "role")
    speaker = normalize_name(str(given.get(key) or ""))
    if speaker not in _ROLES:
        problem = f"{speaker[:40]!r} is not a valid role" if speaker else "missing"
        raise BadRecord.in_field(f"{field}.{key}", f"{problem}. Use system, user, assistant or tool")
    return speaker


def _content_parts(given: Fields, speaker: str, field: str) -> list[Part]:
    key = first_key(given, *_CONTENT_KEYS, "refusal") or "content"
    field = f"{field}.{key}"
    if given.keys().isdisjoint(_CONTENT_KEYS) and (typos := get_close_matches("content", given.keys() - KNOWN_KEYS, 1)):
        raise BadRecord.in_field(field, f"missing. Rename {typos[0]} to content")
    content = given.get(key)
    if speaker in _CALLERS:
        return [Calls(parse_calls(given if content is None and "name" in given else content, field))]
    if _ROLES[speaker] == "tool" and isinstance(content, dict | list) and not holds_parts(content):
        return [Text(json.dumps(content, ensure_ascii=False, default=str))]
    return parse_parts(content, field)


def _call_parts(value: Any, field: str) -> list[Part]:
    calls = parse_calls(value, field)
    entries = value if isinstance(value, list) else [value]
    flags = [is_trained(entry, field) if isinstance(entry, dict) else True for entry in entries]
    return [Calls([call], flag) for call, flag in zip(calls, flags, strict=False)]


def _assistant_turn(parts: list[Part], field: str, *, trained: bool) -> Turn:
    if any(isinstance(part, Result) for part in parts):
        raise BadRecord.in_field(field, "an assistant turn holds a tool's result. Move that to the next turn")
    if any(isinstance(part, Text) and has_pending(part.text) for part in parts):
        raise BadRecord.in_field(field, "an assistant turn holds a picture, and a model writes only text. Move it")
    reasoning = [part for part in parts if isinstance(part, Text) and part.is_reasoning and part.text]
    texts = [part for part in parts if isinstance(part, Text) and not part.is_reasoning]
    calling = [part for part in parts if isinstance(part, Calls) and part.calls]
    turn: Turn = {"role": "assistant", "content": "".join(part.text for part in texts)}
    if reasoning:
        turn["reasoning_content"] = join_blocks([part.text for part in reasoning])
    for call in (call for part in calling for call in part.calls):
        calls = turn.setdefault("tool_calls", [])
        if "id" not in call or call not in calls:  # LangChain lists again the calls that the content holds.
            calls.append(call)
    if len({part.is_trained for part in calling}) > 1:
        raise BadRecord.in_field(field, "only some of its tool calls are trained. Give them all the same weight")

    loss_parts = [(part.text, part.is_trained) for part in (*reasoning, *texts)]
    flags = {flag for text, flag in loss_parts if text.strip()} | {part.is_trained for part in calling}
    if not trained or flags == {False}:
        turn["weight"] = 0
    elif False in flags:
        turn["loss_parts"] = [*loss_parts, ("", all(part.is_trained for part in calling))]
    return turn


def _other_turns(given: Fields, role: ChatRole, parts: list[Part], field: str) -> list[Turn]:
    """Convert a turn that is not the assistant's. Tool results inside it become turns of their own, before it."""
    # axolotl and LLaMA-Factory do train such a turn. `left_out.py` reports the other loss keys.
    for key in ("train", "training", "trainable", "loss_weight"):
        if given.get(key) is not None and parse_flag(given[key], f"{field}.{key}"):
            raise BadRecord.in_field(f"{field}.{key}", f"only an assistant's turn can be trained, and this is {role}")
    if any(isinstance(part, Calls) or (isinstance(part, Text) and part.is_reasoning) for part in parts):
        raise BadRecord.in_field(
            field, f"only an assistant's turn can hold reasoning or a tool call, and this is {role}"
        )
    results = [part.turn for part in parts if isinstance(part, Result)]
    texts = [part.text for part in parts if isinstance(part, Text)]
    content = join_blocks(texts) if role == "system" else "".join(texts)
    return results if results and not content else [*results, {"role": role, "content": content}]


def _parse_turn(given: Fields, speaker: str, field: str) -> list[Turn]:
    for key in given.keys() & _REFUSED_KEYS.keys():
        if given[key]:
            raise BadRecord.in_field(f"{field}.{key}", f"not supported. {_REFUSED_KEYS[key]}")
    parts = _content_parts(given, speaker, field)
    if _ROLES[speaker] == "assistant":
        if name := next(filter(given.get, REASONING_KEYS), None):
            thoughts = parse_parts(given[name], f"{field}.{name}")
            parts += [replace(part, is_reasoning=True) if isinstance(part, Text) else part for part in thoughts]
        for key in filter(given.get, _CALL_KEYS):
            parts += _call_parts(decode_json(given[key], f"{field}.{key}"), f"{field}.{key}")
        turns = [_assistant_turn(parts, field, trained=is_trained(given, field))]
    else:
        turns = _other_turns(given, _ROLES[speaker], parts, field)
    if given.get("name") and speaker != "function_call":
        turns[-1]["name"] = str(given["name"])
    if given.get("tool_call_id"):
        turns[-1]["tool_call_id"] = str(given["tool_call_id"])
    return turns


def parse_turns(value: Any, field: str) -> list[Turn]:
    value = decode_json(value, field) or []
    if not isinstance(value, dict | list):
        raise BadRecord.in_field(field, f"should be a list of turns, not {describe(value)}")
    if isinstance(value, list) and len(value) > MAX_TURNS:
        raise BadRecord.in_field(field, f"{len(value):,} turns are over the limit of {MAX_TURNS:,}. Split them")
    turns: list[Turn] = []
    for index, item in enumerate(value if isinstance(value, list) else [value]):
        item_field = f"{field}[{index}]" if isinstance(value, list) else field
        if not isinstance(item, dict):
            raise BadRecord.in_field(item_field, f"should be an object with role and content, not {describe(item)}")
        speaker = str(item.get("role") or item.get("from"))
        if is_plain_turn(item) and speaker in _ROLES and speaker not in _CALLERS:  # A shortcut, for speed.
            key = "content" if "content" in item else "value"
            turns.append({"role": _ROLES[speaker], "content": parse_scalar(item[key], f"{item_field}.{key}")})
            continue
        given = _unwrap_langchain(normalize_keys(item))
        speaker = _speaker(given, item_field)
        parsed = _parse_turn(given, speaker, item_field)
        # ms-swift gives each call of one assistant turn an entry of its own.
        follows_assistant = speaker == "tool_call" and turns and turns[-1]["role"] == "assistant"
        if follows_assistant and turns[-1].get("weight") == parsed[0].get("weight"):
            turns[-1].setdefault("tool_calls", []).extend(parsed[0].get("tool_calls", []))
        else:
            turns += parsed
    return turns


def is_plain_turn(item: dict[str, Any]) -> bool:
    """Tell whether a turn has only a role and a text, as nearly all do."""
    return len(item) == 2 and isinstance(item.get("content", item.get("value")), str)


def role_and_fields(item: dict[str, Any]) -> tuple[ChatRole, Fields]:
    """Return the role and the normalized keys of a turn that `parse_turns` has accepted."""
    given = _unwrap_langchain(normalize_keys(item))
    return _ROLES[_speaker(given, "turn")], given


def holds_turns(value: Any) -> bool:
    if isinstance(value, str):
        return value.startswith(('[{"role"', '[{"from"', '[{"content"'))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and not {"role", "from"}.isdisjoint(map(normalize_name, first))


def parse_text_or_turns(value: Any, role: ChatRole, field: str) -> list[Turn]:
    """Parse a value that may be either. Text, or a list of parts, becomes one turn of `role`."""
    if holds_turns(value):
        return parse_turns(value, field)
    if not isinstance(value, list):
        return [{"role": role, "content": parse_scalar(value, field)}]
    parts = parse_parts(value, field)
    return (
        [_assistant_turn(parts, field, trained=True)] if role == "assistant" else _other_turns({}, role, parts, field)
    )
