"""Convert a message's content, which is text or a list of parts: text, pictures, reasoning, tool calls and results.

A part's kind is its `type`, as OpenAI, Anthropic and LLaMA-Factory write it, or its one key, as Bedrock and Gemini do.
To read another kind, add a line to `_READERS`.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from launcher.data.files.csv_reader import normalize_name
from launcher.data.files.limits import BadRecord
from launcher.data.formats.image_parts import IMAGE_KINDS, pending_marker
from launcher.data.formats.messages import ToolCall, Turn
from launcher.data.formats.tools import parse_calls
from launcher.data.formats.values import Fields, first_key, normalize_keys, parse_flag, parse_object, parse_scalar

# The keys that say whether a turn or a part is trained: OpenAI's, ms-swift's, axolotl's and LLaMA-Factory's.
LOSS_KEYS = ("weight", "loss", "loss_scale", "train", "training", "trainable", "loss_weight", "step_loss_mask")
NOT_TEXT = "audio, video and documents are not supported"


@dataclass(frozen=True, slots=True)
class Text:
    text: str
    is_trained: bool = True
    is_reasoning: bool = False


@dataclass(frozen=True, slots=True)
class Calls:
    calls: list[ToolCall]
    is_trained: bool = True


@dataclass(frozen=True, slots=True)
class Result:
    turn: Turn


Part = Text | Calls | Result


def is_trained(given: Fields, field: str) -> bool:
    """Return whether a turn or a part is to be trained, by any of the keys that can say so."""
    flags = [parse_flag(given[key], f"{field}.{key}") for key in LOSS_KEYS if given.get(key) is not None]
    is_masked = given.get("masked") is not None and parse_flag(given["masked"], f"{field}.masked")  # As in torchtune.
    return all(flags) and not is_masked


def _text_under(part: Fields, field: str, *keys: str) -> str:
    if not (key := next((key for key in keys if key in part), None)):
        raise BadRecord.in_field(f"{field}.{keys[0]}", "missing")
    return parse_text(part[first_key(part, *keys) or key], f"{field}.{key}")


def _text(part: Fields, field: str) -> Part:
    text = _text_under(part, field, "text", "value", "refusal")
    return Text(text, is_trained(part, field), is_reasoning=bool(part.get("thought")))  # Gemini marks reasoning so.


def _reasoning(part: Fields, field: str) -> Part:
    text = _text_under(part, field, "thinking", "reasoning", "text", "value")
    return Text(text, is_trained(part, field), is_reasoning=True)


def _bedrock_reasoning(part: Fields, field: str) -> Part:
    field = f"{field}.reasoningContent"
    reasoning = parse_object(part.get("reasoningcontent"), field).get("reasoningtext")
    if reasoning is None:
        raise BadRecord.in_field(field, "the reasoning is redacted, and cannot be trained on. Remove the part")
    return _reasoning(part | parse_object(reasoning, f"{field}.reasoningText"), f"{field}.reasoningText")


def _call(part: Fields, field: str) -> Part:
    key = first_key(part, "tooluse", "functioncall", "function_call", "value")
    calls = parse_calls(part[key], f"{field}.{key}") if key else parse_calls(part, field)
    return Calls(calls, is_trained(part, field))


def _image(part: Fields, field: str) -> Part:
    return Text(pending_marker(part, field))


def _json(part: Fields, _: str) -> Part:
    return Text(json.dumps(part.get("json"), ensure_ascii=False, default=str))


def _result(part: Fields, field: str) -> Part:
    if key := first_key(part, "toolresult", "functionresponse", "function_response"):
        field = f"{field}.{key}"
        part = parse_object(part[key], field)
    if "response" in part:
        content = json.dumps(part["response"], ensure_ascii=False, default=str)
    else:
        content = parse_text(part.get("content"), f"{field}.content")
    turn: Turn = {"role": "tool", "content": content}
    if part.get("name"):
        turn["name"] = str(part["name"])
    if key := first_key(part, "tool_use_id", "tooluseid", "id"):
        turn["tool_call_id"] = str(part[key])
    return Result(turn)


_READERS: dict[str, Callable[[Fields, str], Part]] = {
    **dict.fromkeys(["text", "input_text", "output_text", "refusal"], _text),
    **dict.fromkeys(["thinking", "reasoning"], _reasoning),
    **dict.fromkeys(["tool_use", "tool_call", "tooluse", "functioncall", "function_call"], _call),
    **dict.fromkeys(["tool_result", "toolresult", "functionresponse", "function_response"], _result),
    **dict.fromkeys(IMAGE_KINDS, _image),
    "reasoningcontent": _bedrock_reasoning,
    "json": _json,
}
_MEDIA_WORDS = ("image", "audio", "video", "file", "inline", "document")


def _kinds(part: Fields) -> list[str]:
    """Return a part's type, or else the keys that name one. A table may give it the other kinds' keys, as nulls."""
    if part.get("type") is not None:
        return [normalize_name(str(part["type"]))]
    return [key for key, value in part.items() if value is not None and _names_a_kind(key)]


def _names_a_kind(key: str) -> bool:
    return key in _READERS or _is_media(key) or key in ("executablecode", "codeexecutionresult")


def _is_media(kind: str) -> bool:
    return any(word in kind for word in _MEDIA_WORDS)


def holds_parts(content: Any) -> bool:
    """Tell a list of parts from the JSON that a tool returned, which may have any keys."""

    def is_part(item: Any) -> bool:
        part = normalize_keys(item) if isinstance(item, dict) else {}
        kind = next(iter(_kinds(part)), "")
        if "type" not in part:
            is_image = isinstance(part.get("image"), dict) and "source" in part["image"]  # As Bedrock writes one.
            return is_image or _READERS.get(kind) is _result
        # A `path` or a `url` does not make it a picture, since a search tool may return those.
        has_source = bool(first_key(part, "image", "image_url", "source", "value", "base64"))
        is_bare = kind == "image" and all(part[key] is None for key in part.keys() - {"type", "index"})
        is_image = is_bare or (has_source and kind.startswith(("image", "input_image")))
        return (
            is_image or _READERS.get(kind) is _result or (kind in _READERS and bool(first_key(part, "text", "value")))
        )

    return isinstance(content, list) and all(map(is_part, content))


def parse_parts(content: Any, field: str) -> list[Part]:
    if not (isinstance(content, list) and all(isinstance(part, dict) for part in content)):
        return [Text(parse_scalar(content, field))]
    parts = []
    for index, given in enumerate(map(normalize_keys, content)):
        if "cachepoint" in given:  # It only tells Bedrock what to cache.
            continue
        for kind in _kinds(given) or ["not text"]:
            if kind not in _READERS:
                problem = f"only text and pictures can be trained on, and this part is {kind[:40]}"
                raise BadRecord.in_field(f"{field}[{index}]", f"{problem}: {NOT_TEXT}" if _is_media(kind) else problem)
            parts.append(_READERS[kind](given, f"{field}[{index}]"))
    return parts


def join_blocks(texts: list[str]) -> str:
    """Join texts that each stand alone, with a blank line between two that would otherwise run together."""
    joined = ""
    for text in filter(None, texts):
        joined += "\n\n" + text if joined[-1:].strip() and text[0].strip() else text
    return joined


def parse_text(value: Any, field: str) -> str:
    """Convert a string, a number, a missing value or a list of text parts to text."""
    if not isinstance(value, list):
        return parse_scalar(value, field)
    texts = []
    for part in parse_parts(value, field):
        if not isinstance(part, Text) or part.is_reasoning or not part.is_trained:
            raise BadRecord.in_field(field, "should be plain text. Only a turn can hold reasoning, tools or a weight")
        texts.append(part.text)
    return "".join(texts)
