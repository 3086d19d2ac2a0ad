"""Tokenize conversations, prompts and raw text. A loss mask follows from positions, never from a token's id."""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import NamedTuple

from launcher.data.files.limits import BadRecord
from launcher.data.formats.conversations import Conversation
from launcher.data.formats.items import Item, TextChunk
from launcher.data.formats.prompts import Prompt
from launcher.data.formats.settings import ReadSettings
from launcher.data.formats.stats import DataStats, Note, NoteKind, Origin
from launcher.data.formats.token_ids import TokenizedRecord
from launcher.data.tokenization.answer_spans import MarkedText
from launcher.data.tokenization.chat_template import load_template
from launcher.data.tokenization.images import ImageTokens, MaskedIds
from launcher.data.tokenization.partial_masks import subtract
from launcher.data.tokenization.python_tokenizer import PythonTokenizer
from launcher.data.tokenization.rendering import Renderer, render_prompt_with_images
from launcher.data.tokenization.tokenizer import TokenizerFiles

_PROMPT_TAIL_CHARACTERS = 12
# Text past this many characters for each token of `max_length` is sure to be truncated, and is not tokenized.
_MAX_CHARACTERS_PER_TOKEN = 64
_MIN_CHARACTERS_TOKENIZED = 2**17
_MAX_CHARACTERS_TOKENIZED_AGAIN = 2**26  # To find the spans' edges, with a tokenizer that gives no offsets.


EncodedExample = tuple[MaskedIds, ...]  # One sequence, or the chosen and the rejected one.


class EncodedChat(NamedTuple):
    """The examples that a conversation or a prompt became."""

    origin: Origin
    examples: list[EncodedExample]
    extra: bytes = b""


class EncodedText(NamedTuple):
    """The tokens of a TextChunk."""

    origin: Origin
    ids: "array[int]"
    is_last: bool


@dataclass
class EncodedBatch:
    """The result of tokenizing a batch of items."""

    items: list[EncodedChat | EncodedText] = field(default_factory=list)
    stats: DataStats = field(default_factory=DataStats)
    problems: list[tuple[Origin, str]] = field(default_factory=list)


def _count_labels(examples: list[EncodedExample]) -> int:
    return sum(sequence.loss_mask.count(1) for example in examples for sequence in example)


def _is_tied_pair(example: EncodedExample) -> bool:
    return len(example) == 2 and example[0] == example[1]


class Encoder:
    """Tokenizes a reader's items, and truncates or drops those over `max_length`."""

    def __init__(self, files: TokenizerFiles, settings: ReadSettings) -> None:
        self._files = files
        self._settings = settings
        self._tokenizer = files.load()
        self._max_characters = max(_MIN_CHARACTERS_TOKENIZED, settings.max_length * _MAX_CHARACTERS_PER_TOKEN)
        embeddings = files.embedding_size()
        self._id_limit = embeddings if embeddings and embeddings < self._tokenizer.backend.get_vocab_size() else None
        self._images = ImageTokens(files)
        self._last_id = lru_cache(maxsize=256)(lambda text: self._tokenizer.ids(text)[-1:])

    @cached_property
    def _renderer(self) -> Renderer:
        """The renderer, made on first use: raw text needs no chat template, and so no transformers."""
        return Renderer(load_template(self._files), self._max_characters)

    def encode(self, items: Sequence[Item]) -> EncodedBatch:
        batch = EncodedBatch()
        for origin, item in items:
            try:
                if isinstance(item, TextChunk):
                    self._encode_text(item, origin, batch)
                elif isinstance(item, TokenizedRecord):
                    self._encode_token_ids(item, origin, batch)
                elif isinstance(item, Prompt):
                    self._encode_prompt(item, origin, batch)
                else:
                    self._encode_conversation(item, origin, batch)
            except BadRecord as problem:
                batch.problems.append((origin, str(problem)))
        return batch

    def _require_embeddings(self, ids: "array[int]", *, has_images: bool = False) -> None:
        if has_images and self._id_limit:  # Llama 3.2 Vision has embeddings past its `vocab_size`, for this token.
            ids = array("i", set(ids) - {self._images.processor.image_token_id})
        if self._id_limit and (largest := max(ids, default=0)) >= self._id_limit:
            raise BadRecord(
                f"the token {self._tokenizer.decode([largest])!r} has id {largest}, and the model has embeddings for "
                f"only {self._id_limit}. Use the model's own tokenizer, or list it in recipes.model.special_tokens"
            )

    def _encode_text(self, chunk: TextChunk, origin: Origin, batch: EncodedBatch) -> None:
        """Tokenize raw text, with one BOS before a document if the tokenizer adds one, and one EOS after it."""
        tokenizer = self._tokenizer
        batch.stats.items += chunk.is_first
        if chunk.is_first and chunk.is_last and not chunk.text.strip():
            batch.stats.drop("the text is empty", origin)
            return
        if chunk.is_first and tokenizer.adds_bos:
            bos = tokenizer.special_tokens["bos_token"]
            ids = array("i", [tokenizer.backend.token_to_id(bos), *tokenizer.ids(chunk.text.removeprefix(bos))])
        else:
            ids = array("i", tokenizer.ids(chunk.text) if chunk.is_first else tokenizer.continuing_ids(chunk.text))
        if chunk.is_last and not chunk.text.rstrip().endswith(tokenizer.eos):
            ids.append(tokenizer.backend.token_to_id(tokenizer.eos))
        self._require_embeddings(ids)
        batch.items.append(EncodedText(origin, ids, chunk.is_last))

    def _encode_prompt(self, prompt: Prompt, origin: Origin, batch: EncodedBatch) -> None:
        """Tokenize a prompt. It is never truncated, because the model would then answer another question."""
        max_length = self._settings.max_length
        template = load_template(self._files)
        is_huge = sum(len(turn["content"]) for turn in prompt.turns) > self._max_characters
        rendered, images = ([], ()) if is_huge else render_prompt_with_images(prompt, template)
        ids = array("i", rendered)
        batch.stats.items += 1
        batch.stats.longest = max(batch.stats.longest, len(ids))
        if is_huge or len(ids) >= max_length:
            batch.stats.drop(f"the prompt fills max_length={max_length}", origin, NoteKind.TOO_LONG)
            return
        if len(ids) + self._settings.max_new_tokens > max_length:
            batch.stats.note(f"The prompt leaves less than max_new_tokens within max_length={max_length}", origin)
        has_tools = self._settings.multi_turn or bool(prompt.tools)
        for note in self._renderer.prompt_notes(prompt, has_tools=has_tools):
            batch.stats.note(note, origin)
        self._require_embeddings(ids, has_images=bool(images))
        batch.items.append(EncodedChat(origin, [(MaskedIds(ids, bytes(len(ids)), images),)], prompt.to_bytes()))

    def _encode_conversation(self, chat: Conversation, origin: Origin, batch: EncodedBatch) -> None:
        stats = batch.stats
        chat, notes = self._renderer.with_thinking(chat)
        both = [turns for turns in (chat.turns, chat.rejected) if turns is not None]
        sides = [self._renderer.render(turns, chat.tools, chat.template_kwargs) for turns in both]
        for note in dict.fromkeys([*notes, *(note for side in sides for note in side.notes)]):
            stats.note(note, origin)
        examples: list[EncodedExample] = []
        if chat.rejected is None:
            examples = [(self._tokenize(marked),) for marked in sides[0].texts]
        else:
            if any(len(side.texts) > 1 for side in sides):
                stats.note("Of a preference side that became several examples, only the last is used", origin)
            if all(side.texts for side in sides):
                examples = [tuple(self._tokenize(side.texts[-1]) for side in sides)]
        is_huge = any(len(marked.text) > self._max_characters for side in sides for marked in side.texts)
        self._add_examples(examples, origin, batch, is_cut=is_huge or any(side.is_truncated for side in sides))

    def _encode_token_ids(self, record: TokenizedRecord, origin: Origin, batch: EncodedBatch) -> None:
        vocabulary = self._tokenizer.backend.get_vocab_size()
        sequences = []
        for ids, is_trained in record.sequences:
            if (largest := max(ids, default=0)) >= vocabulary:
                raise BadRecord(
                    f"the token id {largest} is past the {vocabulary:,} tokens of {self._files.name}. "
                    "Tokenize the data with this model's tokenizer, or give the text"
                )
            sequences.append(MaskedIds(array("i", ids), b"\0" + bytes(is_trained[1:])).truncate(len(ids)))
        if not all(sequence.ids for sequence in sequences):
            batch.stats.items += 1
            batch.stats.drop("no token to train", origin)
            return
        self._add_examples([tuple(sequences)], origin, batch, is_cut=False)

    def _add_examples(
        self, examples: list[EncodedExample], origin: Origin, batch: EncodedBatch, *, is_cut: bool
    ) -> None:
        """Add what is usable of one record's examples. With `is_cut`, their text was too long to tokenize in full."""
        stats = batch.stats
        longest = max((len(sequence.ids) for example in examples for sequence in example), default=0)
        stats.longest = max(stats.longest, longest)
        stats.items += 1
        if is_cut or longest > self._settings.max_length:
            examples = self._truncate_or_drop(examples, origin, stats)
        elif not examples:
            stats.drop("no assistant turn to train", origin)
        elif _is_tied_pair(examples[0]):
            stats.drop("chosen and rejected are the same", origin)
            examples = []
        for example in examples:
            for sequence in example:
                self._require_embeddings(sequence.ids, has_images=bool(sequence.images))
        batch.items.append(EncodedChat(origin, examples))

    def _truncate_or_drop(
        self, examples: list[EncodedExample], origin: Origin, stats: DataStats
    ) -> list[EncodedExample]:
        """Return what is kept of a conversation over `max_length`."""
        max_length = self._settings.max_length
        truncated = [tuple(sequence.truncate(max_length) for sequence in example) for example in examples]
        kept = [example for example in truncated if all(sequence.ids for sequence in example)]
        if self._settings.overlong == "drop":
            reason = "longer than"
        elif not kept:
            reason = "the prompt fills"
        elif _is_tied_pair(kept[0]):
            reason = "chosen and rejected are the same up to"
        else:
            stats.truncated += 1
            stats.lost_labels += _count_labels(examples) - _count_labels(kept)
            stats.lost_items += 1 - _count_labels(kept) / _count_labels(examples)
            stats.note(Note(f"Truncated at max_length={max_length}", NoteKind.TOO_LONG), origin)
            return kept
        stats.lost_labels += _count_labels(examples)
        stats.drop(f"{reason} max_length={max_length}", origin, NoteKind.TOO_LONG)
        return []

    def _tokenize(self, marked: MarkedText) -> MaskedIds:
        """Tokenize a text, and put in its pictures' placeholders."""
        if not self._images.concern(marked.text):
            return self._tokenize_text(marked)
        spans, holes = (self._images.moved(marked.text, each) for each in (marked.spans, marked.holes))
        sequence = self._tokenize_text(MarkedText(self._images.with_tokens(marked.text), spans, holes))
        return self._images.expand(marked.text, sequence)

    def _tokenize_text(self, marked: MarkedText) -> MaskedIds:
        """Tokenize a text in one piece, and mask its spans by the tokens' offsets."""
        text = marked.text[: self._max_characters]
        spans = subtract(marked.spans, marked.holes)
        if isinstance(self._tokenizer.backend, PythonTokenizer):
            return self._tokenize_without_offsets(text, spans)
        encoding = self._tokenizer.backend.encode(text, add_special_tokens=False)
        ids, offsets = encoding.ids, encoding.offsets  # Each access builds a new list.
        loss_mask = bytearray(len(ids))
        for start, end in spans:
            first, after = (bisect_left(offsets, position, key=itemgetter(0)) for position in (start, end))
            prompt_end = self._last_id(text[max(0, start - _PROMPT_TAIL_CHARACTERS) : start])
            if not first or offsets[first - 1][1] > start or ids[first - 1 : first] != prompt_end:
                return self._tokenize_in_parts(text, spans)  # The answer has changed the prompt's last token.
            loss_mask[first:after] = b"\1" * (after - first)
        return MaskedIds(array("i", ids), bytes(loss_mask))

    def _tokenize_without_offsets(self, text: str, spans: list[tuple[int, int]]) -> MaskedIds:
        """Tokenize a text in one piece, and find each span's edges by tokenizing the text up to them."""
        if len(text) * len(spans) > _MAX_CHARACTERS_TOKENIZED_AGAIN and len(spans) > 1:
            return self._tokenize_in_parts(text, spans)
        ids = self._tokenizer.ids(text)
        loss_mask = bytearray(len(ids))
        for start, end in spans:
            before, through = self._tokenizer.ids(text[:start]), self._tokenizer.ids(text[:end])
            if ids[: len(before)] != before or ids[: len(through)] != through:
                return self._tokenize_in_parts(text, spans)
            loss_mask[len(before) : len(through)] = b"\1" * (len(through) - len(before))
        return MaskedIds(array("i", ids), b"\0" + bytes(loss_mask[1:]))

    def _tokenize_in_parts(self, text: str, spans: list[tuple[int, int]]) -> MaskedIds:
        """Tokenize each prompt and each answer on its own, as they are in generation."""
        ids = array("i")
        loss_mask = bytearray()
        position = 0
        for start, end in spans:
            for part, mask in ((text[position:start], b"\0"), (text[start:end], b"\1")):
                part_ids = self._tokenizer.continuing_ids(part) if ids else self._tokenizer.ids(part)
                ids.extend(part_ids)
                loss_mask += mask * len(part_ids)
            position = end
        return MaskedIds(ids, b"\0" + bytes(loss_mask[1:]))
