"""A chat template and its features. They are found by rendering probes, so no model needs an entry in a table."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

from launcher.data.formats.messages import FunctionCall, Tool, Turn
from launcher.data.formats.values import parse_scalar
from launcher.data.tokenization.images import ImageTokens, has_images
from launcher.data.tokenization.reshaping import THOUGHT_CLOSE
from launcher.data.tokenization.tokenizer import Tokenizer, TokenizerFiles
from launcher.support.errors import Refusal

MARKER = "zqmarkqz"  # A probe's text, which no template contains.
# Today's date in a prompt would make the tokens differ between nodes and restarts.
FIXED_DATE = datetime(2025, 1, 1)
_DATE_FILTERS = "".join(f"|replace('%{code}', '{FIXED_DATE:%{code}}')" for code in "YymdbBaAHMS")
_FIXED_CLOCK = "{% macro strftime_now(format) %}{{ format|replace('%-', '%')" + _DATE_FILTERS + " }}{% endmacro %}\n"
_THINKING_SWITCHES = ("enable_thinking", "thinking")
_JINJA = Path(__file__).parent / "jinja"
_USER: Turn = {"role": "user", "content": "Hello"}
_ANSWER: Turn = {"role": "assistant", "content": MARKER}
_REASONED_ANSWER: Turn = {"role": "assistant", "content": "Yes", "reasoning_content": MARKER}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "look", "description": f"{MARKER}tool", "parameters": _PARAMETERS}}]
_FUNCTION = {"name": "look", "arguments": {"key": f"{MARKER}argument"}}
_CALL = _ANSWER | {"content": "", "tool_calls": [{"id": "call00001", "type": "function", "function": _FUNCTION}]}
_RESULT = {"role": "tool", "content": f"{MARKER}result", "name": "look", "tool_call_id": "call00001"}


class TemplateError(ValueError):
    """The template refuses a conversation, or leaves part of it out."""


@dataclass(frozen=True)
class TurnEnding:
    """How an assistant turn ends."""

    rendered: str  # What the template puts after a last answer.
    trained: str  # What is trained in its place: up to and including the stop token.
    stop_token: str | None  # None where the template's marker is ordinary text to this tokenizer.


@cache
def _jinja_renderer() -> Any:
    """Return the function behind `apply_chat_template`. It needs no transformers tokenizer, which is slow to load."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # Such as that torch is not installed.
    from transformers.utils.chat_template_utils import render_jinja_template

    return render_jinja_template


def _with_arguments_as_text(turn: Turn) -> Turn:
    def as_text(function: FunctionCall) -> FunctionCall:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    calls = [call | {"function": as_text(call["function"])} for call in turn.get("tool_calls", [])]
    return turn | {"tool_calls": calls} if calls else turn


def _single_source(template: str | dict[str, str]) -> str:
    """Merge a model's templates into one. Some have a second, which transformers picks when there are tools."""
    if isinstance(template, str):
        return template
    default = template.get("default") or next(iter(template.values()))
    if "tool_use" not in template:
        return default
    with_tools = template["tool_use"].removesuffix("\n")
    without = default.removesuffix("\n")
    return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{without}{{% endif %}}"


class ChatTemplate:
    """A model's chat template, or our default one if it has none.

    `extended` renders as `source` does, and also the tools and system turns that `source` has no place for.
    """

    def __init__(self, tokenizer: Tokenizer, custom_template: str | None, images: ImageTokens) -> None:
        self.tokenizer = tokenizer
        self.images = images
        given = custom_template or tokenizer.chat_template
        self.is_default = not given
        bos = "{{- bos_token }}\n" if tokenizer.adds_bos else ""
        self.given = given or bos + (_JINJA / "plain_chat.jinja").read_text()
        self.source = _single_source(self.given)
        self.shows_date = "strftime_now" in self.source
        self._variables = {name: token for name, token in tokenizer.special_tokens.items() if name in self.source}
        by_length = sorted(tokenizer.added_tokens, key=len, reverse=True)
        self._added_token = re.compile("|".join(map(re.escape, by_length)) or "(?!)")
        self._takes_arguments_as_text = False
        if images.token and MARKER not in self._try_render([_USER, _ANSWER]):  # As the templates of Idefics3 are.
            self.given = self.source = (_JINJA / "text_as_parts.jinja").read_text() + self.source

        self.ending = self._answer_ending()
        self.has_system = MARKER in self._try_render([{"role": "system", "content": MARKER}, _USER], prompt=True)
        self.has_tools = self._shows_tools()
        if not self.has_tools:  # Some templates want the arguments of a call as a JSON string.
            self._takes_arguments_as_text = True
            self.has_tools = self._takes_arguments_as_text = self._shows_tools()
        self.has_reasoning_field = MARKER in self._try_render([_USER, _REASONED_ANSWER])
        # The variable that turns reasoning on and off, if the template has one.
        self.thinking_switch = next(filter(self._changes_the_prompt, _THINKING_SWITCHES), None)
        self.thinks_by_default = not self.thinking_switch or self._prompt({}) == self._prompt(
            {self.thinking_switch: True}
        )
        self.has_thought_channel = THOUGHT_CLOSE in self.source
        self.call_ending = self._call_ending() if self.has_tools else self.ending
        self.extended = self.source
        if not self.has_system:
            self.extended = (_JINJA / "system_in_user.jinja").read_text() + self.extended
        if not self.has_tools:
            self.extended = (_JINJA / "tools_as_text.jinja").read_text() + self.extended

    def render(
        self,
        turns: list[Turn],
        tools: list[Tool] | None = None,
        *,
        prompt: bool = False,
        extended: bool = False,
        kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """Render a conversation. `prompt` is transformers' `add_generation_prompt`, and `kwargs` sets variables."""
        render = partial(self._render, prompt=prompt, extended=extended, kwargs=kwargs)
        if not has_images(turns):
            return render(turns, tools)
        # The extensions join the texts of turns, and so cannot take parts.
        has_tools = bool(tools) or any("tool_calls" in turn or turn["role"] == "tool" for turn in turns)
        has_system = any(turn["role"] == "system" for turn in turns[:1])
        is_extended = extended and ((has_tools and not self.has_tools) or (has_system and not self.has_system))
        text = self.images.render(render, turns, tools, as_parts=self.has_images and not is_extended)
        if text is None:
            raise TemplateError("it leaves out a picture")
        return text

    @cached_property
    def has_images(self) -> bool:
        """Whether the template writes the model's image token for an image part."""
        parts = [{"type": "image"}, {"type": "text", "text": MARKER}]
        try:
            text = self._render([{"role": "user", "content": parts}], None, prompt=True)
        except TemplateError:
            return False
        return self.images.token is not None and self.images.token in text

    def taking_parts(self, source: str) -> str:
        """Make `self.source` or `self.extended` render a processor's image parts as `render` renders pictures."""
        is_extended = source != self.source
        if self.has_images and not is_extended:
            return source
        processor = self.images.processor
        values = {
            "ALWAYS": not self.has_images,
            "WITH_SYSTEM": is_extended and not self.has_system,
            "WITH_TOOLS": is_extended and not self.has_tools,
            "IMAGE_TEXT": processor.image_token.join(processor.around),
        }
        conversion = (_JINJA / "parts_as_text.jinja").read_text()
        return re.sub("|".join(values), lambda name: json.dumps(values[name[0]]), conversion) + source

    def _render(
        self,
        turns: list[Any],
        tools: list[Tool] | None,
        *,
        prompt: bool,
        extended: bool = False,
        kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        if self._takes_arguments_as_text:
            turns = list(map(_with_arguments_as_text, turns))
        source = self.extended if extended else self.source
        if self.shows_date:
            source = _FIXED_CLOCK + source
        variables = self._variables | dict(kwargs or {})
        try:
            texts, _ = _jinja_renderer()(
                [turns], tools=tools or None, chat_template=source, add_generation_prompt=prompt, **variables
            )
        except ImportError:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            raise TemplateError(str(error).rstrip(".!") or type(error).__name__) from error
        return parse_scalar(texts[0], "tools or tool_calls")  # The turns' own text has been checked as it was read.

    def _try_render(self, turns: list[Any], tools: Any = None, **options: Any) -> str:
        try:
            return self.render(turns, tools, **options)
        except TemplateError:
            return ""

    def uses(self, variable: str) -> bool:
        return bool(re.search(rf"\b{re.escape(variable)}\b", self.source))

    def _prompt(self, kwargs: dict[str, Any]) -> str:
        return self._try_render([_USER], prompt=True, kwargs=kwargs)

    def _changes_the_prompt(self, switch: str) -> bool:
        return self.uses(switch) and self._prompt({switch: True}) != self._prompt({switch: False})

    def _shows_tools(self) -> bool:
        text = self._try_render([_USER, _CALL, _RESULT], _TOOLS, prompt=True)
        is_garbled = "{'key': " in text or '\\"key\\"' in text  # Python's notation, or JSON encoded twice.
        return not is_garbled and all(MARKER + part in text for part in ("tool", "argument", "result"))

    def _answer_ending(self) -> TurnEnding:
        """Find the stop token in what the template puts after an answer."""
        try:
            _, shown, tail = self.render([_USER, _ANSWER]).partition(MARKER)
        except TemplateError as error:
            raise Refusal(
                f"The chat template fails on a plain exchange: {error}. Set recipes.model.chat_template."
            ) from error
        if not shown:
            raise Refusal("The chat template leaves out the assistant's turn. Set recipes.model.chat_template.")
        eos = self.tokenizer.eos
        in_history = self._try_render([_USER, _ANSWER, _USER], prompt=True).partition(MARKER)[2]
        if not tail.strip():  # The next turn's opening token may be what ends this one.
            opening = self._added_token.match(in_history)
            stop = opening[0] if opening else eos
            return TurnEnding(tail, stop, stop)
        tokens = list(self._added_token.finditer(tail))
        if not tokens:
            return TurnEnding(tail, tail.rstrip(), None)
        if self._added_token.sub("", tail[tokens[0].end() :]).strip():  # It always goes on to open another turn.
            tokens = tokens[:1]
        # What follows only the last turn, as an EOS after Phi's <|end|>, ends the text and not the turn.
        tokens = [token for token in tokens if in_history.startswith(tail[: token.end()])] or tokens
        last = next((token for token in tokens if token[0] == eos), tokens[-1])
        return TurnEnding(tail, tail[: last.end()], last[0])

    def _call_ending(self) -> TurnEnding:
        text = self._try_render([_USER, _CALL], _TOOLS)
        if not self.ending.rendered.strip():
            opening = self._added_token.match(self._try_render([_USER, _CALL, _RESULT], _TOOLS, prompt=True), len(text))
            return TurnEnding(self.ending.rendered, opening[0], opening[0]) if opening else self.ending
        tokens = list(self._added_token.finditer(text))
        if text.endswith(self.ending.rendered) or not tokens or text[tokens[-1].end() :].strip():
            return self.ending
        return TurnEnding(text[tokens[-1].start() :], tokens[-1][0], tokens[-1][0])

    @property
    def stop_token_ids(self) -> list[int]:
        tokens = dict.fromkeys(filter(None, (self.ending.stop_token, self.call_ending.stop_token, self.tokenizer.eos)))
        return [self.tokenizer.backend.token_to_id(token) for token in tokens]


@lru_cache(maxsize=4)
def load_template(files: TokenizerFiles) -> ChatTemplate:
    return ChatTemplate(files.load(), files.custom_template, ImageTokens(files))
