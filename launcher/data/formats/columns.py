"""Detect a record's format (messages, ShareGPT, Alpaca, preference pairs and so on) from its column names.

`columns` are normalized names. `mapped` is `recipes.data.columns`, and `free` the columns that it does not claim.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from launcher.data.files.csv_reader import normalize_name
from launcher.recipe.schema.data import Columns

_MESSAGES = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input", "user")
COMPLETIONS = ("completion", "output", "answer", "response", "solution", "target", "assistant")
_USUAL_PAIRS = {
    ("prompt", "completion"): "prompt_completion",
    ("instruction", "output"): "alpaca",
    ("question", "answer"): "question_answer",
}
_PREFERENCES = (("chosen", "rejected"), ("preferred_output", "non_preferred_output"))
TEXTS = ("text", "content", "document")
LABELS = ("label_text", "category", "label", "intent", "class", "sentiment")
_OPTIONAL = {"system": ("system", "system_prompt"), "tools": ("tools", "functions"), "history": ("history",)}
TEMPLATE_COLUMNS = ("enable_thinking", "reasoning_effort")
# Nobody expects these to be trained on, so they neither make a format ambiguous nor cause a warning.
_METADATA = {
    *("id", "idx", "index", "uuid", "url", "source", "meta", "metadata", "title", "date", "timestamp", "language"),
    *("lang", "license", "parallel_tool_calls", "schemaversion"),
}
KNOWN_COLUMNS = frozenset(chain(_MESSAGES, PROMPTS, COMPLETIONS, TEXTS, LABELS, *_PREFERENCES, *_OPTIONAL.values()))


@dataclass(frozen=True)
class RecordFormat:
    """A format's name, and the column that holds each part of an example."""

    name: str
    messages: str | None = None
    prompt: str | None = None
    context: tuple[str, ...] = ()  # These follow the prompt in the same turn, as Alpaca's `input` does.
    completion: str | None = None
    chosen: str | None = None
    rejected: str | None = None
    text: str | None = None
    system: str | None = None
    tools: str | None = None
    history: str | None = None

    @property
    def required(self) -> list[str]:
        return list(filter(None, (self.messages, self.prompt, self.completion, self.chosen, self.rejected, self.text)))

    @property
    def prompt_columns(self) -> list[tuple[str, str]]:
        """Each part of the model's input, with the column that holds it."""
        parts = ("messages", "prompt", "text", "system", "tools", "history")
        named = [(part, getattr(self, part)) for part in parts if getattr(self, part)]
        return [*named, *(("context", name) for name in self.context)]

    def unused(self, columns: Collection[str]) -> list[str]:
        used = {column for part, column in vars(self).items() if part != "name"} | set(self.context)
        if not self.text:
            used |= {"chat_template_kwargs", *TEMPLATE_COLUMNS}
        return [name for name in columns if name not in used and not is_metadata(name)]


def is_metadata(name: str) -> bool:
    return name in _METADATA or name.endswith("_id") or name.startswith(("unnamed:", "__index"))


def mapped_columns(mapping: Columns) -> dict[str, str]:
    """Return the columns that the user has named for the text."""
    return {part: normalize_name(column) for part, column in mapping if column and part != "images"}


def mapped_image_column(mapping: Columns) -> str | None:
    return normalize_name(mapping.images) if mapping.images else None


def _first(names: Sequence[str], columns: Collection[str]) -> str | None:
    return next((name for name in names if name in columns), None)


def _only(names: Sequence[str], columns: Collection[str]) -> str | None:
    found = [name for name in names if name in columns]
    return found[0] if len(found) == 1 else None


def _context(prompt: str | None, columns: Collection[str]) -> tuple[str, ...]:
    if prompt not in PROMPTS:
        return ()
    names = ("input", "context") if prompt in ("instruction", "question") else ("context",)
    return tuple(name for name in names if name in columns)


def _with_optional_columns(found: RecordFormat, free: set[str]) -> RecordFormat:
    system, tools, history = (_first(names, free) for names in _OPTIONAL.values())
    return replace(found, system=system, tools=tools, history=None if found.messages else history)


def _preference(free: set[str], mapped: dict[str, str]) -> RecordFormat | None:
    if mapped.keys() & {"completion", "text"} and not mapped.keys() & {"chosen", "rejected"}:
        return None
    for usual_chosen, usual_rejected in _PREFERENCES:
        chosen = mapped.get("chosen") or _first([usual_chosen], free)
        rejected = mapped.get("rejected") or _first([usual_rejected], free)
        if chosen and rejected:
            prompt = mapped.get("prompt") or (None if "messages" in mapped else _first(PROMPTS, free))
            messages = None if prompt else mapped.get("messages") or _first(_MESSAGES, free)
            context = _context(prompt, free)
            return RecordFormat("preference", messages, prompt, context, chosen=chosen, rejected=rejected)
    return None


def _conversation(free: set[str], mapped: dict[str, str]) -> RecordFormat | None:
    messages = mapped.get("messages") if mapped else _first(_MESSAGES, free)
    name = "sharegpt" if messages == "conversations" else "messages"
    return RecordFormat(name, messages=messages) if messages else None


def _prompt_completion(free: set[str], mapped: dict[str, str]) -> RecordFormat | None:
    prompt = mapped.get("prompt")
    completion = mapped.get("completion") or mapped.get("chosen")
    for (usual_prompt, usual_answer), name in _USUAL_PAIRS.items():
        has_prompt = prompt == usual_prompt if prompt else usual_prompt in free
        if has_prompt and (completion == usual_answer if completion else usual_answer in free):
            context = _context(usual_prompt, free)
            return RecordFormat(name, prompt=usual_prompt, context=context, completion=usual_answer)
    prompts = [name for name in PROMPTS if name in free and name not in _context(_first(PROMPTS, free), free)]
    prompt = prompt or _only(prompts or ["text"], free)
    completion = completion or _only(COMPLETIONS, free)
    name = "alpaca" if prompt == "instruction" else "prompt_completion"
    if prompt == "text" and not completion:
        name = "text_label"
        completion = _first(LABELS, free)
    if not (prompt and completion):
        return None
    return RecordFormat(name, prompt=prompt, context=_context(prompt, free), completion=completion)


def detect_format(columns: Collection[str], mapped: dict[str, str], *, raw_text: bool = False) -> RecordFormat | None:
    """Return the format, or None if it is ambiguous. `raw_text` asks for a text column whatever else there is."""
    if not all(column in columns for column in mapped.values()):
        return None
    free = set(columns) - set(mapped.values())
    text = RecordFormat("text", text=mapped.get("text") or _first(TEXTS, free))
    if raw_text or "text" in mapped:
        return text if text.text else None
    if found := _preference(free, mapped) or _conversation(free, mapped) or _prompt_completion(free, mapped):
        return _with_optional_columns(found, free)
    # Text beside a column of unknown meaning may be a prompt beside its answer.
    return text if text.text and not mapped and not text.unused(columns) else None


def detect_prompt_format(columns: Collection[str], mapped: dict[str, str]) -> RecordFormat | None:
    """Find only the prompt, as reinforcement learning needs. `completion` is the reference answer, if it is mapped."""
    if not all(column in columns for column in mapped.values()):
        return None
    free = set(columns) - set(mapped.values())
    messages = mapped.get("messages") or (None if "prompt" in {*mapped, *free} else _first(_MESSAGES, free))
    prompt = None if messages else mapped.get("prompt") or _first([*PROMPTS, "text"], free)
    found = RecordFormat("prompts", messages, prompt, _context(prompt, free), completion=mapped.get("completion"))
    return _with_optional_columns(found, free) if messages or prompt else None
