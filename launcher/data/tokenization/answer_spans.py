"""Render a conversation with the chat template, and find the spans of text to train on.

Each span follows exactly the prompt that inference would build for that turn. Turns share one text for as long as each
prompt continues the text so far. Where the template rewrites earlier turns, a new text begins.
"""

import os
import re
import sys
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

from launcher.data.files.limits import MAX_ANSWERS_RENDERED_WHOLE, BadRecord
from launcher.data.formats.messages import Tool, Turn
from launcher.data.formats.stats import Note, NoteKind
from launcher.data.tokenization import reshaping
from launcher.data.tokenization.chat_template import MARKER, ChatTemplate, TemplateError, TurnEnding
from launcher.data.tokenization.partial_masks import Span, untrained_spans
from launcher.data.tokenization.reshaping import THINK_CLOSE, THINK_OPEN, THOUGHT_CLOSE, THOUGHT_OPEN, split_reasoning

_TOOLS_AS_TEXT = "The chat template has no tool support, so tools, calls and results are written as text"
_SYSTEM_IN_USER = "The chat template has no system role, so the system turn opens the user's turn"
_EMPTY_THINK_BLOCK = re.compile(rf"\s*{THINK_OPEN}\s*{THINK_CLOSE}\n*")
_NUMBERED_MARKER = re.compile(rf"{MARKER}(\d+){MARKER}")
_MAX_TURNS_SEARCHED = 32  # Past this, one more rendering is quicker than searching the prompt for each turn.
_WHOLE_ANSWERS = 16  # How many are rendered whole at the start, and wherever excerpts will not do.
_EXCERPT_ANSWERS = 8
_OVERLAP = 2  # Answers that an excerpt has in common with the one before.


@dataclass
class MarkedText:
    """The text of one sequence, with the spans to train on."""

    text: str
    spans: list[Span]  # One for each answer. The last one ends the text.
    holes: list[Span] = field(default_factory=list)  # The parts of those that are not trained.


@dataclass
class Rendered:
    """The texts that one conversation became."""

    texts: list[MarkedText] = field(default_factory=list)
    notes: list[Note | str] = field(default_factory=list)
    is_truncated: bool = False  # Turns past the limit of characters were not rendered.

    def add(self, prompt: str, answer: str, holes: list[Span]) -> None:
        """Add an answer to the last text if its prompt continues that text, and otherwise start a new one."""
        earlier = MarkedText("", [])
        if self.texts:
            last = self.texts[-1]
            start, end = last.spans[-1]
            # Qwen 3 has an empty think block in the last answer only. An earlier one is trained as history shows it.
            if not prompt.startswith(last.text) and (block := _EMPTY_THINK_BLOCK.match(last.text, start)):
                shorter = last.text[:start] + last.text[block.end() :]
                cut = len(block[0])
                moved = [(max(start, a - cut), b - cut) if b > start else (a, b) for a, b in last.holes]
                last = MarkedText(shorter, [*last.spans[:-1], (start, end - cut)], moved)
            if prompt.startswith(last.text):
                earlier = last
                self.texts.pop()
        spans = [*earlier.spans, (len(prompt), len(prompt) + len(answer))]
        holes = [*earlier.holes, *((len(prompt) + start, len(prompt) + end) for start, end in holes)]
        self.texts.append(MarkedText(prompt + answer, spans, holes))


def extension_notes(template: ChatTemplate, turns: list[Turn], *, has_tools: bool) -> list[Note]:
    """Return a note for each thing in a conversation that only the extended template can render."""
    messages = []
    has_calls = any("tool_calls" in turn or turn["role"] == "tool" for turn in turns)
    if (has_tools or has_calls) and not template.has_tools:
        messages.append(_TOOLS_AS_TEXT)
    if not template.has_system and (turns[0]["role"] == "system" or (has_tools and not template.has_tools)):
        messages.append(_SYSTEM_IN_USER)
    return [Note(message, NoteKind.EXTENDED_TEMPLATE) for message in messages]


def _has_content(turn: Turn) -> bool:
    return bool(turn["content"].strip() or "tool_calls" in turn or turn.get("reasoning_content"))


class Attempt:
    """One attempt to render one conversation. It raises TemplateError if the template refuses it or drops a part."""

    def __init__(self, template: ChatTemplate, turns: list[Turn], tools: list[Tool], kwargs: dict[str, Any]) -> None:
        self._template = template
        notes = extension_notes(template, turns, has_tools=bool(tools))
        self._render = partial(template.render, tools=tools, extended=bool(notes), kwargs=kwargs)
        self._begin(turns)
        self._result.notes += notes

    def _begin(self, turns: list[Turn]) -> None:
        self._turns = turns
        self._result = Rendered()
        self._checked_turns = 0

    def _rebuild_answer(self, prompt: str, index: int) -> str:
        """Build an answer by hand, for a template that drops reasoning or starts a finished turn unlike a prompt."""
        history = self._turns[:index]
        before_answer = self._render([*history, {"role": "assistant", "content": MARKER}]).rpartition(MARKER)[0]
        full_text = self._render([*history, reshaping.without_reasoning(self._turns[index])])
        answer = full_text[len(os.path.commonprefix([before_answer, full_text])) :]  # noqa: RUF071
        reasoning, _ = split_reasoning(self._turns[index])
        if reasoning and prompt.rstrip().endswith((THINK_CLOSE, THOUGHT_CLOSE)):
            self._result.notes.append("The prompt has thinking off, so the answers' reasoning is left out")
            return answer
        if self._template.has_thought_channel:
            thought = f"{reasoning}\n{THOUGHT_CLOSE}" if reasoning else THOUGHT_CLOSE
            if prompt.endswith(THOUGHT_OPEN):
                return thought + answer
            return THOUGHT_OPEN + thought + answer if reasoning else answer
        if not prompt.rstrip().endswith(THINK_OPEN):
            return reshaping.join_reasoning(reasoning, answer)
        if not reasoning:
            self._result.notes.append("The template's prompt opens a thought, so an answer without one closes it")
        own_closing = re.search(rf"{THINK_CLOSE}\s*$", before_answer)
        closing = own_closing[0] if own_closing else f"{THINK_CLOSE}\n\n"
        newline = "\n" if prompt.endswith("\n") else ""
        return reasoning + newline + closing + answer

    def _ending(self, turn: Turn) -> TurnEnding:
        return self._template.call_ending if "tool_calls" in turn else self._template.ending

    def _answer(self, prompt: str, index: int) -> str:
        """Return the text to train on for one assistant turn. It ends with the stop token."""
        turn = self._turns[index]
        full_text = self._render(self._turns[: index + 1])
        answer = full_text[len(prompt) :]
        lost_think_tag = THINK_CLOSE in turn["content"] and THINK_CLOSE not in answer
        if not full_text.startswith(prompt) or lost_think_tag or split_reasoning(turn)[0] not in answer:
            answer = self._rebuild_answer(prompt, index)
        switch = self._template.thinking_switch
        if switch and prompt.rstrip().endswith(THINK_OPEN) and not split_reasoning(turn)[0]:
            advice = f"To serve with thinking off, set recipes.model.chat_template_kwargs.{switch}=false"
            self._result.notes.append(f"An answer with no reasoning follows a prompt that has thinking on. {advice}")
        ending = self._ending(turn)
        if answer.endswith(ending.rendered):
            return answer.removesuffix(ending.rendered) + ending.trained
        if ending.stop_token is None:
            return answer.rstrip()
        return answer.rstrip().removesuffix(ending.trained) + ending.trained

    def _require_shown(self, indices: range, text: str, *, prompt: bool) -> None:
        """Check that the template shows all of these turns, the last ones of `text`.

        It may escape or tidy a turn's text, so a marker in its place decides.
        """
        with_markers: dict[int, Turn] = {}
        with_marked_calls: dict[int, Turn] = {}
        for index in indices:
            turn = self._turns[index]
            marker = f"{MARKER}{index}{MARKER}"
            content = (split_reasoning(turn)[1] if turn["role"] == "assistant" else turn["content"]).strip()
            calls = turn.get("tool_calls", [])
            is_doubtful = calls or (index and turn["role"] == "system") or len(indices) > _MAX_TURNS_SEARCHED
            if content and (is_doubtful or content not in text):
                with_markers[index] = turn | {"content": marker}
            if len(calls) > 1:
                last_call = calls[-1] | {"function": calls[-1]["function"] | {"name": marker}}
                with_marked_calls[index] = turn | {"tool_calls": [*calls[:-1], last_call]}
        for probes in filter(None, (with_markers, with_marked_calls)):
            turns = [probes.get(index, turn) for index, turn in enumerate(self._turns[: indices.stop])]
            shown = map(int, _NUMBERED_MARKER.findall(self._render(turns, prompt=prompt)))
            if missing := probes.keys() - shown:
                index = min(missing)
                raise TemplateError(f"it leaves out part of turn {index + 1} ({self._turns[index]['role']})")

    def _add_whole(self, index: int, max_characters: int) -> None:
        """Add one answer, rendered after all the turns before it."""
        turn = self._turns[index]
        prompt = self._render(self._turns[:index], prompt=True)
        if len(prompt) > max_characters:
            self._result.is_truncated = True
            return
        answer = self._answer(prompt, index)
        self._require_shown(range(self._checked_turns, index), prompt, prompt=True)
        self._require_shown(range(index, index + 1), answer, prompt=False)
        self._result.add(prompt, answer, untrained_spans(turn, answer, self._ending(turn).trained))
        self._checked_turns = index + 1

    def _render_excerpt(self, answers: list[int]) -> Rendered:
        """Render the turns from the first of these answers to the last, after the conversation's opening turns."""
        opening = takewhile(lambda turn: turn["role"] != "assistant", self._turns)
        turns = [turn | {"content": turn["content"] and "Text."} for turn in opening]
        excerpt = copy(self)
        excerpt._begin([*turns, *self._turns[answers[0] : answers[-1] + 1]])
        for index in answers:
            excerpt._add_whole(len(turns) + index - answers[0], sys.maxsize)
        return excerpt._result

    def _add_from_excerpts(self, answers: list[int], max_characters: int) -> bool:
        """Add all but the first two of these answers, which are the last ones so far, without rendering all history.

        Overlapping excerpts are rendered and joined. Returns False, and adds nothing, unless that gives the very prompt
        that the whole conversation has before the last answer.
        """
        last = self._result.texts[-1]
        length = last.spans[-1][0]
        pieces = [last.text[:length]]
        spans = last.spans[:-1]
        holes = [hole for hole in last.holes if hole[0] < length]
        notes: list[Note | str] = []
        for first in range(0, len(answers) - _OVERLAP, _EXCERPT_ANSWERS):
            stop = first + _OVERLAP + _EXCERPT_ANSWERS
            try:
                excerpt = self._render_excerpt(answers[first:stop])
            except TemplateError:
                return False
            if len(excerpt.texts) > 1 or length > max_characters:
                return False
            # Its first answer lacks its real history, and its last one is taken from the next excerpt.
            (marked,) = excerpt.texts
            start = marked.spans[1][0]
            end = marked.spans[-1][0] if stop < len(answers) else len(marked.text)
            shift = length - start
            spans += [(a + shift, b + shift) for a, b in marked.spans if start <= a < end]
            holes += [(a + shift, b + shift) for a, b in marked.holes if start <= a < end]
            pieces.append(marked.text[start:end])
            length += end - start
            notes += excerpt.notes
        text = "".join(pieces)
        prompt = self._render(self._turns[: answers[-1]], prompt=True)
        if prompt != text[: spans[-1][0]] or len(prompt) > max_characters:
            return False
        self._result.texts[-1] = MarkedText(text, spans, holes)
        self._result.notes += notes
        self._checked_turns = answers[-1] + 1
        return True

    def _trained_answers(self) -> list[int]:
        answers = []
        has_prompt = False
        for index, turn in enumerate(self._turns):
            if turn["role"] == "assistant" and "weight" not in turn:
                if has_prompt and _has_content(turn):
                    answers.append(index)
                else:
                    self._result.notes.append("An assistant turn that is empty or has no prompt is not trained")
            has_prompt = has_prompt or _has_content(turn)
        return answers

    def run(self, max_characters: int) -> Rendered:
        """Render the first answers whole, and then ever more at a time from excerpts, so that the time is linear."""
        result = self._result
        answers = self._trained_answers()
        done = 0
        rendered_whole = 0
        stride = 0  # How many answers to try from excerpts.
        while done < len(answers) and not result.is_truncated:
            if stride and self._add_from_excerpts(answers[done - _OVERLAP : done + stride], max_characters):
                done += stride
                stride *= 2
                continue
            if stride <= _EXCERPT_ANSWERS:
                for index in answers[done : done + _WHOLE_ANSWERS]:
                    if not result.is_truncated:
                        self._add_whole(index, max_characters)
                        rendered_whole += 1
                done += _WHOLE_ANSWERS
            stride = _EXCERPT_ANSWERS
            if rendered_whole > MAX_ANSWERS_RENDERED_WHOLE:
                raise BadRecord(
                    "the chat template keeps rewriting this conversation's earlier turns, and its answers are over "
                    f"the limit of {MAX_ANSWERS_RENDERED_WHOLE:,} for that. Split it"
                )
        if result.texts and not result.is_truncated and self._checked_turns < len(self._turns):
            result.notes.append("Turns after the last trained one are left out")
        return result
