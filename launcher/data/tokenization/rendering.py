"""Render conversations and prompts with the chat template. What it refuses is reshaped and tried again."""

import re
from array import array
from contextlib import suppress
from dataclasses import replace
from typing import Any

from launcher.data.examples import ImageSpan
from launcher.data.files.limits import BadRecord
from launcher.data.formats.conversations import Conversation
from launcher.data.formats.messages import Tool, Turn
from launcher.data.formats.prompts import Prompt
from launcher.data.formats.stats import Note
from launcher.data.tokenization import reshaping
from launcher.data.tokenization.answer_spans import Attempt, Rendered, extension_notes
from launcher.data.tokenization.chat_template import FIXED_DATE, ChatTemplate, TemplateError
from launcher.data.tokenization.images import MaskedIds, has_images
from launcher.data.tokenization.reshaping import split_reasoning

_IMAGES_AS_TEXT = "The chat template has no place for an image part, so the image token is written into the turn's text"
_JOINED = "The chat template needs a stricter order of turns or of call ids, so turns were joined or renumbered"
_SPLIT = "The chat template takes one tool call a turn and no text beside it, so turns were split"


def _image_notes(template: ChatTemplate, turns: list[Turn]) -> list[str]:
    return [_IMAGES_AS_TEXT] if has_images(turns) and not template.has_images else []


def render_prompt_with_images(
    prompt: Prompt, template: ChatTemplate, tools: list[Tool] | None = None
) -> tuple[list[int], tuple[ImageSpan, ...]]:
    """Return the token ids that generation starts from, and where the pictures are in them."""
    turns = reshaping.link_tool_calls(prompt.turns)
    try:
        text = template.render(turns, tools or prompt.tools, prompt=True, extended=True, kwargs=prompt.template_kwargs)
    except TemplateError as error:
        raise BadRecord(f"the chat template cannot render this prompt: {error}") from None
    if not template.images.concern(text):
        return template.tokenizer.ids(text), ()
    ids = array("i", template.tokenizer.ids(template.images.with_tokens(text)))
    expanded = template.images.expand(text, MaskedIds(ids, bytes(len(ids))))
    return expanded.ids.tolist(), expanded.images


class Renderer:
    """Renders conversations with one chat template, and reshapes those that it refuses."""

    def __init__(self, template: ChatTemplate, max_characters: int) -> None:
        self._template = template
        self._max_characters = max_characters
        tokenizer = template.tokenizer
        self._bos = tokenizer.special_tokens.get("bos_token") or ""
        self._stop_tokens = {tokenizer.eos, template.ending.stop_token or tokenizer.eos}
        special = [token for token, is_special in tokenizer.added_tokens.items() if is_special]
        special = [token for token in special if token != template.images.token]  # In a text, it is spelled out.
        self._special = re.compile("|".join(re.escape(token) for token in special if "think>" not in token) or "(?!)")
        self._template_notes: list[str] = []
        if template.is_default:
            self._template_notes.append("The model has no chat template, so a plain one is used and saved with it")
        if template.shows_date:
            self._template_notes.append(f"The chat template shows today's date; training uses {FIXED_DATE:%Y-%m-%d}")
        if template.ending.stop_token is None:
            self._template_notes.append(
                f"The chat template ends a turn with {template.ending.trained.strip()}, which is no token of this "
                "tokenizer, so EOS follows the last answer. Check that the template is this model's"
            )

    def _clean(self, turn: Turn, notes: list[str]) -> Turn:
        """Remove the special tokens that the template adds itself, and move the reasoning to where it expects it."""
        content = turn["content"]
        if turn["role"] == "user" and not content.strip():
            notes.append("A user turn is empty")
        if self._special.search(content):
            content = content.removeprefix(self._bos)
            for stop_token in self._stop_tokens:
                if turn["role"] == "assistant" and content.rstrip().endswith(stop_token):
                    content = content.rstrip().removesuffix(stop_token)
            if content != turn["content"]:
                notes.append("A BOS or stop token in a turn's text was removed, since the template adds its own")
            notes += self._special_token_notes(content)
            turn = turn | {"content": content}
        to_field = self._template.has_reasoning_field or self._template.has_thought_channel
        return reshaping.move_reasoning(turn, to_field=to_field)

    def _special_token_notes(self, content: str) -> list[str]:
        found = self._special.search(content)
        return [f"A turn's text holds {found[0]}, which the model reads as that special token"] if found else []

    def _unused_kwargs_notes(self, kwargs: dict[str, Any]) -> list[str]:
        unused = [name for name in kwargs if not self._template.uses(name)]
        return [f"The chat template has no variable {name[:60]}, so setting it has no effect" for name in unused]

    def prompt_notes(self, prompt: Prompt, *, has_tools: bool) -> list[Note | str]:
        turns = prompt.turns
        special = dict.fromkeys(note for turn in turns for note in self._special_token_notes(turn["content"]))
        extended = extension_notes(self._template, turns, has_tools=has_tools)
        return [
            *extended,
            *special,
            *_image_notes(self._template, turns),
            *self._unused_kwargs_notes(prompt.template_kwargs),
        ]

    def with_thinking(self, chat: Conversation) -> tuple[Conversation, list[str]]:
        """Make the template's thinking switch and the reasoning agree, as they do when the model is served."""
        if self._template.has_thought_channel:
            rejected = chat.rejected and reshaping.with_think_tags(chat.rejected)
            chat = replace(chat, turns=reshaping.with_think_tags(chat.turns), rejected=rejected)
        switch = self._template.thinking_switch
        notes = self._unused_kwargs_notes(chat.template_kwargs)
        answers = [turn for turn in (*chat.turns, *(chat.rejected or ())) if turn["role"] == "assistant"]
        if not switch or not any(split_reasoning(turn)[0] for turn in answers if "weight" not in turn):
            return chat, notes
        if not chat.template_kwargs.get(switch, True):
            rejected = chat.rejected and reshaping.remove_reasoning(chat.rejected)
            chat = replace(chat, turns=reshaping.remove_reasoning(chat.turns), rejected=rejected)
            notes.append(f"{switch} is false, so the answers' reasoning is left out")
        elif switch not in chat.template_kwargs and not self._template.thinks_by_default:
            chat = replace(chat, template_kwargs=chat.template_kwargs | {switch: True})
            notes.append(
                f"Answers with reasoning are trained with {switch}=true, which the model needs when it is served too. "
                f"For `generate` and evaluation, set recipes.model.chat_template_kwargs.{switch}=true"
            )
        return chat, notes

    def render(self, turns: list[Turn], tools: list[Tool], kwargs: dict[str, Any]) -> Rendered:
        if not turns:
            return Rendered()
        notes = [*self._template_notes, *_image_notes(self._template, turns)]
        result = self._render_or_reshape([self._clean(turn, notes) for turn in turns], tools, kwargs)
        if len(result.texts) > 1:
            notes.append("The chat template rewrites earlier turns, so a conversation became several examples")
        if self._template.ending.stop_token is None:
            for marked in result.texts:
                marked.text += self._template.tokenizer.eos
                marked.spans[-1] = (marked.spans[-1][0], len(marked.text))
        result.notes = [*notes, *result.notes]
        return result

    def _render_or_reshape(self, turns: list[Turn], tools: list[Tool], kwargs: dict[str, Any]) -> Rendered:
        turns = reshaping.link_tool_calls(turns)
        try:
            return Attempt(self._template, turns, tools, kwargs).run(self._max_characters)
        except TemplateError as error:
            first_error = error
        for reshape, note in ((reshaping.alternate_roles, _JOINED), (reshaping.one_call_per_turn, _SPLIT)):
            with suppress(TemplateError):
                attempt = Attempt(self._template, reshape(turns), reshaping.with_optional_keys(tools), kwargs)
                result = attempt.run(self._max_characters)
                result.notes.append(note)
                return result
        raise BadRecord(f"the chat template cannot render this conversation: {first_error}")
