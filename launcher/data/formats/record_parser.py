"""Turn one file's records into what the technique reads, and refuse or report whatever would be lost on the way."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import lru_cache, partial
from typing import Any

from launcher.data.files.limits import BadRecord
from launcher.data.files.listing import DataFile
from launcher.data.formats.columns import (
    LABELS,
    RecordFormat,
    detect_format,
    detect_prompt_format,
    is_metadata,
    mapped_columns,
    mapped_image_column,
)
from launcher.data.formats.conversations import Conversation, parse_conversation, parse_system
from launcher.data.formats.converters import convert
from launcher.data.formats.items import Item, text_chunks
from launcher.data.formats.left_out import side_column_notes, turn_notes
from launcher.data.formats.messages import Turn
from launcher.data.formats.parts import NOT_TEXT, parse_text
from launcher.data.formats.prompts import Prompt, comparable_answer, parse_evaluation_prompt, parse_prompt
from launcher.data.formats.record_images import RecordImages
from launcher.data.formats.settings import ReadSettings
from launcher.data.formats.stats import DataStats, Note, NoteKind, Origin
from launcher.data.formats.suggestions import explain_unknown_format
from launcher.data.formats.token_ids import TOKEN_COLUMNS, TokenizedRecord, has_token_ids, parse_token_ids
from launcher.data.formats.turns import holds_turns
from launcher.data.formats.values import Fields, normalize_keys, parse_flag
from launcher.data.images.sources import ImageSource
from launcher.support.errors import Refusal

_MAX_COLUMN_SETS_CACHED = 1024
_MAX_LABELS = 1000  # A column with more values than this is no classification.
_MEDIA_COLUMN = re.compile(r"(decoded_)?(video|audio)s?(_(url|path|file|bytes|\d+)s?)?")
_MEDIA_TAG = re.compile(r"<(image|video|audio)>")
_ROW_WEIGHTS = ("kto_tag", "loss_weight", "sample_weight", "loss_scale")
_USE_PERPLEXITY = "For raw text, set recipes.evaluation.metrics=[perplexity]"
_RAW_TEXT = Note("Raw text: every token is trained, with no chat template", NoteKind.TRAINING_ONLY)
_CHOSEN_ONLY = Note("Preference data: SFT trains on the chosen side only", NoteKind.TRAINING_ONLY)
_LABEL_IS_ZERO = Note("A record with label 0 is kept. If that marks a bad answer, write false, and it is dropped")


def _is_absent(fields: Fields, name: str, found: RecordFormat) -> bool:
    return fields[name] is None or (name == found.messages and fields[name] == "")


def _is_false(value: Any) -> bool:
    return value is not None and str(value).strip().lower() == "false"


def _true_flags(fields: Fields) -> tuple[str, ...]:
    """Return the columns that say to train on the record, and that would drop it if they said otherwise."""
    if fields.keys().isdisjoint(("label", "loss", "train", "weight")):
        return ()
    flags = [name for name in ("label", "loss", "train") if str(fields.get(name)).strip().lower() == "true"]
    return (*flags, "weight") if fields.get("weight") in (1, "1") else tuple(flags)


def _label_judges_answer(found: RecordFormat) -> bool:
    # Beside `answer`, the label of a yes-or-no question is usually that answer again.
    return not (found.text or found.chosen or found.completion in (*LABELS, "answer"))


class _FormatDetector:
    """Detects the format of each record of one file. One that fits none is a broken record of the first format."""

    def __init__(self, settings: ReadSettings) -> None:
        self._settings = settings
        self._first: RecordFormat | None = None
        self._detect_cached = lru_cache(_MAX_COLUMN_SETS_CACHED)(self._detect_in_columns)

    def _detect_in_columns(
        self, columns: tuple[str, ...], flags: tuple[str, ...]
    ) -> tuple[RecordFormat | None, list[Note]]:
        mapped = mapped_columns(self._settings.columns)
        found = detect_format(columns, mapped, raw_text=self._settings.kind == "text")
        notes = []
        if found is None and mapped and not self._settings.must_use_columns:
            found = detect_format(columns, {}, raw_text=self._settings.kind == "text")
            notes.append(Note("recipes.data.columns was not applied, since the record lacks those columns"))
        if found and not _label_judges_answer(found):
            flags = tuple(name for name in flags if name != "label")
        if found and (unused := found.unused([name for name in columns if name not in (*_ROW_WEIGHTS, *flags)])):
            notes.append(Note(f"Columns not used: {', '.join(unused[:20])}", NoteKind.UNUSED_COLUMNS))
        if found and found.name == "text_label":
            message = f"Read as a classification: text is the prompt and {found.completion} the answer"
            notes.append(Note(message, NoteKind.DETECTED))
        return found, notes

    def detect(self, fields: dict[str, Any]) -> tuple[RecordFormat | None, list[Note]]:
        flags = _true_flags(fields)
        found, notes = self._detect_cached(tuple(fields), flags)
        if found and any(_is_absent(fields, name, found) for name in found.required):  # A table of several formats.
            present = tuple(name for name in fields if not _is_absent(fields, name, found))
            without_nulls = self._detect_cached(present, flags)
            if without_nulls[0] and not without_nulls[0].text:
                found, notes = without_nulls
        self._first = self._first or found
        if self._first and (found is None or (found.text and not self._first.text)):
            for name in self._first.required:
                if name not in fields:
                    hint = "".join(f". There is {close}" for close in get_close_matches(name, fields, n=1))
                    raise BadRecord.in_field(name, f"missing, though earlier records have it{hint}")
            return self._first, []
        return found, notes


class RecordParser:
    """Parses the records of one file, and counts in `stats`."""

    def __init__(
        self,
        files: Sequence[DataFile],
        settings: ReadSettings,
        stats: DataStats,
        add_image: Callable[[ImageSource, Origin], str],
    ) -> None:
        self._add_image = add_image
        self._has_seen_images = False
        self._image_column = mapped_image_column(settings.columns)
        self._files = files
        self._settings = settings
        self._stats = stats
        self._mapped = mapped_columns(settings.columns)
        self._detector = _FormatDetector(settings)
        self._detect_prompt_format = lru_cache(_MAX_COLUMN_SETS_CACHED)(
            partial(detect_prompt_format, mapped=self._mapped)
        )
        self._last_format: RecordFormat | None = None

    def parse(self, record: dict[str, Any], origin: Origin) -> list[Item]:
        fields = normalize_keys(record)
        if len(fields) < len(record):
            raise BadRecord("two fields have the same name but for letter case or spaces. Rename one")
        for ignored in self._settings.ignore_columns:
            fields.pop(ignored, None)
        self._refuse_audio_and_video(fields)
        images = self._images_of(fields, origin)
        name, converted = convert(images.without_columns(fields), self._settings.kind, self._mapped)
        if not converted:
            self._stats.leave_out("the tree's prompt is deleted, or no two answers to it are ranked", origin)
        items: list[Item] = []
        for each in converted:
            if self._has_no_weight(each) or self._is_bad_answer(each, origin):
                self._stats.leave_out("the record is labelled false, or has a weight of 0", origin)
            elif self._settings.kind == "prompts":
                items.append((origin, self._parse_prompt(record, each, images, origin)))
            else:
                items += self._parse_example(record, each, images, name, origin)
        for note in dict.fromkeys(images.notes):
            self._stats.note(note, origin)
        return items

    def _images_of(self, fields: Fields, origin: Origin) -> RecordImages:
        def add_image(source: ImageSource) -> str:
            self._has_seen_images = True
            return self._add_image(source, origin)

        images = RecordImages(fields, self._image_column, self._mapped, add_image)
        images.follows_pictures = self._has_seen_images
        images.is_optional |= self._settings.kind == "text"  # Pretraining reads only the text of a record.
        if self._image_column and self._image_column not in fields:
            self._stats.note(f"The record has no column {self._image_column}, which data.columns.images names", origin)
        return images

    def _refusal(self, origin: Origin, problem: str) -> Refusal:
        return Refusal(*self._stats.problems, f"{origin.describe(self._files)}: {problem}")

    def _unknown_format(self, record: dict[str, Any], origin: Origin) -> Refusal:
        settings = self._settings
        return self._refusal(
            origin, explain_unknown_format(record, settings.columns, settings.kind, settings.technique)
        )

    def _refuse_audio_and_video(self, fields: Fields) -> None:
        """Refuse a record with either, unless the user has named the columns and their text does not refer to it."""
        for name in filter(_MEDIA_COLUMN.fullmatch, fields):
            if fields[name] in (None, "", [], {}, "[]") or name in self._mapped.values():
                continue
            if any(_MEDIA_TAG.search(str(value)) for value in fields.values()):
                raise BadRecord.in_field(name, NOT_TEXT)
            if not self._mapped and self._settings.kind != "text":
                advice = "If the text stands alone, name its columns with recipes.data.columns"
                raise BadRecord.in_field(name, f"{NOT_TEXT}. {advice}")

    def _has_no_weight(self, fields: Fields) -> bool:
        """Tell whether the record as a whole is not to be trained on. A prompt has no loss, and so no weight."""
        if self._settings.kind == "prompts" or fields.keys().isdisjoint((*_ROW_WEIGHTS, "weight", "loss", "train")):
            return False
        given = [name for name in fields if fields[name] not in (None, "") and name not in self._mapped.values()]
        if not all(parse_flag(fields[name], name) for name in _ROW_WEIGHTS if name in given):
            return True
        # These names have other uses too, so any other value is only reported.
        if "weight" in given and fields["weight"] in (0, "0"):
            return True
        return any(_is_false(fields[name]) for name in ("loss", "train") if name in given)

    def _is_bad_answer(self, fields: Fields, origin: Origin) -> bool:
        """Tell whether the record is labelled as a bad answer, as in the unpaired preference data of KTO."""
        is_false = _is_false(fields.get("label")) or _is_false(fields.get("kto_tag"))
        if not is_false and fields.get("label") not in (0, "0", "0.0"):
            return False
        present = {name: value for name, value in fields.items() if value not in (None, "")}
        found = detect_format(present, self._mapped)
        if found is None:
            return is_false and has_token_ids(fields)
        if not _label_judges_answer(found):
            return False
        turns = parse_conversation(present, found, system_prompt=None).turns
        if not turns or turns[-1]["role"] != "assistant":  # There is no answer for the label to be about.
            return False
        if not is_false:
            self._stats.note(_LABEL_IS_ZERO, origin)
        return is_false

    def _record_prompt_columns(self, found: RecordFormat | None) -> None:
        if found and found is not self._last_format:
            self._last_format = found
            known = self._stats.prompt_columns
            known += [list(pair) for pair in found.prompt_columns if list(pair) not in known]

    def _count_label(self, label: Any) -> None:
        text = str(label)[:100]
        if text in self._stats.labels or len(self._stats.labels) < _MAX_LABELS:
            self._stats.labels[text] += 1

    def _require_pair_if_needed(self, fields: Fields, origin: Origin, *, is_pair: bool) -> None:
        if self._settings.kind == "pairs" and not is_pair:
            raise self._refusal(
                origin,
                f"technique={self._settings.technique} needs a chosen and a rejected answer. The columns are: "
                f"{', '.join(fields)}. Name them with recipes.data.columns.chosen and recipes.data.columns.rejected.",
            )
        if self._settings.kind != "pairs" and is_pair:
            self._stats.note(_CHOSEN_ONLY, origin)

    def _parse_example(
        self, record: dict[str, Any], fields: Fields, images: RecordImages, name: str | None, origin: Origin
    ) -> Iterable[Item]:
        settings = self._settings
        if not self._mapped and (tokens := self._parse_token_ids(fields, origin)):
            images.require_none("", "token ids")
            return [(origin, tokens)]
        found, notes = self._detector.detect(fields)
        if found is None:
            raise self._unknown_format(record, origin)
        self._stats.formats[name or found.name] += 1
        self._record_prompt_columns(found)
        for note in notes:
            self._stats.note(note, origin)
        if found.text:
            self.check_raw_text(origin)
            text = parse_text(fields[found.text], found.text)
            images.require_none(text, "raw text")
            return text_chunks([(origin, text)])
        chat = parse_conversation(fields, found, settings.system_prompt)
        self._require_pair_if_needed(fields, origin, is_pair=chat.rejected is not None)
        self._note_left_out(fields, found, chat.turns, origin)
        if found.completion in LABELS:
            self._count_label(chat.turns[-1]["content"])
        rejected = images.place(chat.rejected, is_rejected=True) if chat.rejected and settings.kind == "pairs" else None
        kwargs = dict(settings.template_kwargs) | chat.template_kwargs
        return [(origin, Conversation(images.place(chat.turns), chat.tools, rejected, kwargs))]

    def _note_left_out(self, fields: Fields, found: RecordFormat, turns: list[Turn], origin: Origin) -> None:
        notes = list(side_column_notes(fields, found, turns))
        for name in found.required:
            if isinstance(fields[name], list) and (name == found.messages or holds_turns(fields[name])):
                notes += turn_notes(fields[name])
        own_system = parse_system(fields, found)
        if own_system and not any(turn["content"] == own_system for turn in turns[:1]):
            notes.append(Note(f"The column {found.system} is not used, since the turns have a system turn"))
        for note in dict.fromkeys(notes):
            self._stats.note(note, origin)

    def _parse_token_ids(self, fields: Fields, origin: Origin) -> TokenizedRecord | None:
        """Return the record's token ids, unless it has none, or also has the conversation that they came from."""
        if not has_token_ids(fields) or detect_format(fields, {}, raw_text=self._settings.kind == "text"):
            return None
        tokens = parse_token_ids(fields)
        self._require_pair_if_needed(fields, origin, is_pair=len(tokens.sequences) > 1)
        self._stats.formats["token_ids"] += 1
        used = (*TOKEN_COLUMNS, *_ROW_WEIGHTS, *_true_flags(fields))
        unused = [name for name in fields if name not in used and not is_metadata(name)]
        if unused:
            self._stats.note(Note(f"Columns not used: {', '.join(unused[:20])}", NoteKind.UNUSED_COLUMNS), origin)
        if self._settings.system_prompt:
            self._stats.note("recipes.data.system_prompt has no effect on token ids", origin)
        return tokens if self._settings.kind == "pairs" else TokenizedRecord(tokens.sequences[:1])

    def check_raw_text(self, origin: Origin) -> None:
        """Refuse raw text if the technique cannot use it, and note what the user may not expect of it."""
        settings = self._settings
        if settings.kind == "pairs":
            raise self._refusal(origin, f"technique={settings.technique} needs chosen and rejected, not raw text.")
        if settings.for_metrics:
            raise self._refusal(origin, f"raw text has no prompts. {_USE_PERPLEXITY}.")
        if settings.kind == "prompts":
            raise self._refusal(origin, "reinforcement learning needs prompts in JSONL, CSV or Parquet.")
        if settings.kind == "chat":
            self._stats.note(_RAW_TEXT, origin)
        if settings.system_prompt:
            self._stats.note("recipes.data.system_prompt has no effect on raw text", origin)

    def _parse_prompt(self, record: dict[str, Any], fields: Fields, images: RecordImages, origin: Origin) -> Prompt:
        settings = self._settings
        parse = parse_evaluation_prompt if settings.for_metrics else parse_prompt
        prompt = parse(record, fields, self._mapped, settings.system_prompt)
        if prompt is None and has_token_ids(fields):
            advice = "Set recipes.evaluation.metrics=[perplexity]" if settings.for_metrics else "Give the text"
            raise self._refusal(origin, f"answers are generated from prompts as text, not as token ids. {advice}.")
        if prompt is None:
            raise self._unknown_format(record, origin)
        rewards = settings.rewards_needing_an_answer
        truth = comparable_answer(prompt.ground_truth, rewards[0]) if rewards else prompt.ground_truth
        if rewards and settings.for_metrics and truth is None:
            raise self._refusal(
                origin,
                f"the metric {rewards[0]} needs the right answer. Name its column with recipes.data.columns."
                f"completion, or only generate: recipes.evaluation.metrics=[inference]. {_USE_PERPLEXITY}.",
            )
        if rewards and truth in (None, ""):
            raise BadRecord(
                f"the reward {rewards[0]} needs the right answer. Name its column with "
                "recipes.data.columns.completion, or choose other recipes.technique.rewards"
            )
        if "gsm8k" in rewards and not any("####" in turn["content"] for turn in prompt.turns):
            note = "The reward gsm8k looks for `#### NUMBER`, and neither the prompt nor data.system_prompt asks for it"
            self._stats.note(note, origin)
        found = None if fields.keys().isdisjoint(LABELS) else detect_format(fields, self._mapped)
        if found and found.completion in LABELS:
            self._count_label(truth)
        self._stats.formats["prompts"] += 1
        self._record_prompt_columns(self._detect_prompt_format(tuple(fields)))
        kwargs = dict(settings.template_kwargs) | prompt.template_kwargs
        return images.place_in_prompt(replace(prompt, ground_truth=truth, template_kwargs=kwargs))
