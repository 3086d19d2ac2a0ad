"""What reading yields for the tokenizer: conversations, prompts, tokenized records and chunks of raw text."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from launcher.data.formats.conversations import Conversation
from launcher.data.formats.prompts import Prompt
from launcher.data.formats.stats import Origin
from launcher.data.formats.token_ids import TokenizedRecord

_CHUNK_CHARACTERS = 2**16
# Tokenizers end a token before a space between two words, so a cut there changes no token.
_LAST_WORD_GAP = re.compile(r"(?s).*\w(?= \w)")


@dataclass(frozen=True, slots=True)
class TextChunk:
    """A document of raw text, or a part of a long one."""

    text: str
    is_first: bool = True
    is_last: bool = True


Item = tuple[Origin, Conversation | Prompt | TokenizedRecord | TextChunk]


def text_chunks(parts: Iterable[tuple[Origin, str]]) -> Iterator[Item]:
    """Cut the parts of one document into chunks that are small enough to tokenize."""
    buffer = ""
    is_first = True
    start = None
    for origin, part in parts:
        start = start or origin
        buffer += part
        position = 0
        while (end := position + _CHUNK_CHARACTERS) < len(buffer):
            gap = _LAST_WORD_GAP.match(buffer, position, end)
            cut = gap.end() if gap else buffer.rfind("\n", position, end) + 1 or end
            yield start, TextChunk(buffer[position:cut], is_first, is_last=False)
            position = cut
            is_first = False
            start = origin
        buffer = buffer[position:]
    if start:
        yield start, TextChunk(buffer, is_first)


def size_of(item: Conversation | Prompt | TokenizedRecord | TextChunk) -> int:
    """Return an item's rough size, in characters or tokens."""
    if isinstance(item, TokenizedRecord):
        return sum(len(ids) for ids, _ in item.sequences)
    return len(item.text) if isinstance(item, TextChunk) else sum(len(turn["content"]) for turn in item.turns)
