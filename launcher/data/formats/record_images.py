"""Put a record's pictures into its turns, as markers with their digests."""

import ast
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from launcher.data.files.csv_reader import normalize_name
from launcher.data.files.limits import BadRecord
from launcher.data.formats.image_parts import PENDING, has_pending, parse_source, read_pending
from launcher.data.formats.messages import Turn
from launcher.data.formats.prompts import Prompt
from launcher.data.formats.stats import Note, NoteKind
from launcher.data.formats.values import Fields, decode_json
from launcher.data.images.markers import IMAGE_TAG, image_marker
from launcher.data.images.sources import ImageSource
from launcher.data.images.store import image_path

AddImage = Callable[[ImageSource], str]  # Returns the picture's digest.
_IMAGE_COLUMN = re.compile(r"(decoded_)?(image|img)s?(_(url|path|file|bytes|\d+)s?)?")
_REJECTED_COLUMN = "rejected_images"  # ms-swift's, for a pair whose sides see different pictures.
_PUT_FIRST = Note(f"No {IMAGE_TAG} marks the pictures' places, so they open the first user turn", NoteKind.DETECTED)
_NO_PICTURE = f"The text has {IMAGE_TAG}, and the record has no picture"


@lru_cache(maxsize=256)
def _image_columns(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(_IMAGE_COLUMN.fullmatch, names))


def _is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return value.strip() in ("", "[]")
    if isinstance(value, dict):  # `datasets` may store no picture as one with neither bytes nor a path.
        return not any(value.values())
    return value in (None, []) or (isinstance(value, float) and math.isnan(value))


def _parse_column(value: Any, name: str) -> list[ImageSource]:
    if isinstance(value, str) and value.startswith("['"):  # As pandas writes a list into a cell.
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(value)
    elif isinstance(value, str) and value.startswith(('["', "[{", '{"')):
        value = decode_json(value, name)
    if isinstance(value, list):
        return [parse_source(item, f"{name}[{index}]") for index, item in enumerate(value)]
    return [parse_source(value, name)]


def _count_mismatch(pictures: int, places: int, column: str | None, what: str) -> BadRecord:
    if column is None:
        return BadRecord(
            f"{places} image part(s) name no picture, and the record has none. Give each part a path, or list the "
            "pictures in a column named images, or in the one that recipes.data.columns.images names"
        )
    return BadRecord.in_field(column, f"{pictures} picture(s) for {places} {what}. Give one picture for each")


class RecordImages:
    """The pictures of one record. `column` is `data.columns.images`, and `mapped` the columns named for its text."""

    def __init__(self, fields: Fields, column: str | None, mapped: Mapping[str, str], add_image: AddImage) -> None:
        names = [column] if column in fields else _image_columns(tuple(fields))
        self._given = {name: fields[name] for name in names if name and name not in mapped.values()}
        self._filled = [name for name, value in self._given.items() if not _is_empty(value)]
        self._rejected = fields.get(_REJECTED_COLUMN)
        # Whoever names the text's columns and not the pictures' trains on the text alone, unless that refers to them.
        self.is_optional = bool(mapped) and column not in fields
        self.follows_pictures = False  # An earlier record of the file has some, so a tag without one is reported.
        self._add_image = add_image
        self._embedded: dict[ImageSource, str] = {}
        self.notes: list[Note] = []
        self.columns = [*self._given, _REJECTED_COLUMN] if self._filled else list(self._given)

    def without_columns(self, fields: Fields) -> Fields:
        return {name: value for name, value in fields.items() if name not in self.columns} if self._given else fields

    def require_none(self, text: str, what: str) -> None:
        """Refuse pictures in a record that is no conversation."""
        if has_pending(text) or (self._filled and (IMAGE_TAG in text or not self.is_optional)):
            raise BadRecord(
                f"{what} cannot have pictures. Give a conversation, or a prompt and its answer. If the text stands "
                "alone, name the pictures' column in recipes.data.ignore_columns"
            )
        self._note_unused()

    def _note_unused(self) -> None:
        if self._filled:
            message = f"Columns not used: {', '.join(self._filled)}. To train on pictures, set data.columns.images"
            self.notes.append(Note(message, NoteKind.UNUSED_COLUMNS))

    def _note_tag_without_picture(self) -> None:
        """An empty list is probably a mistake. A null is also what a table has for a text-only record."""
        if name := next((name for name, value in self._given.items() if value in ([], "[]")), None):
            message = (
                f"{_NO_PICTURE}: its column {name} is empty. A new run is refused until you give the picture, or "
                f"remove {name} from the record to keep the tag as text"
            )
            self.notes.append(Note(message, NoteKind.REFUSES_NEW_RUN))
        else:
            self.notes.append(Note(f"{_NO_PICTURE}, so it stays text"))

    def _listed(self, *, is_rejected: bool) -> tuple[str | None, list[ImageSource]]:
        if is_rejected and not _is_empty(self._rejected):
            return _REJECTED_COLUMN, _parse_column(self._rejected, _REJECTED_COLUMN)
        if len(self._filled) > 1:
            advice = "Name one with recipes.data.columns.images; it may hold a list"
            raise BadRecord(f"the columns {', '.join(self._filled)} all hold pictures. {advice}")
        name = next(iter(self._filled), None)
        return name, _parse_column(self._given[name], name) if name else []

    def _marker(self, source: ImageSource) -> str:
        if isinstance(source, str):
            return image_marker(self._add_image(source))
        if source not in self._embedded:
            self._embedded[source] = self._add_image(source)
        return image_marker(self._embedded[source])

    def _sources_of_parts(self, parts: list[ImageSource | int | None], *, is_rejected: bool) -> list[ImageSource]:
        """Return each part's picture: its own, or else the next one in the column, or the one at its `index`."""
        own = [part for part in parts if isinstance(part, str | bytes)]
        wanted = [part for part in parts if not isinstance(part, str | bytes)]
        if not wanted:
            self._note_unused()
            return own
        name, listed = self._listed(is_rejected=is_rejected)
        indices = [at if index is None else index for at, index in enumerate(wanted)]
        if set(indices) != set(range(len(listed))):
            raise _count_mismatch(len(listed), len(set(indices)), name, "image part(s)")
        taken = (listed[index] for index in indices)
        return [part if isinstance(part, str | bytes) else next(taken) for part in parts]

    def place(self, turns: list[Turn], *, is_rejected: bool = False) -> list[Turn]:
        """Return the turns with a marker for each picture. `<image>` is text in an answer, and beside image parts."""
        has_parts = any(has_pending(turn["content"]) for turn in turns)
        if not (has_parts or self._given or self.follows_pictures):
            return turns
        prompts = [turn["content"] for turn in turns if turn["role"] != "assistant"]
        tags = sum(text.count(IMAGE_TAG) for text in prompts)
        if has_parts:
            parts = [read_pending(found) for text in prompts for found in PENDING.finditer(text)]
            return self._with_markers(turns, PENDING, self._sources_of_parts(parts, is_rejected=is_rejected))
        if not self._filled:
            if tags:
                self._note_tag_without_picture()
            return turns
        if not tags and self.is_optional:
            self._note_unused()
            return turns
        name, listed = self._listed(is_rejected=is_rejected)
        if not tags:
            return self._put_first(turns, listed)
        if tags != len(listed):
            raise _count_mismatch(len(listed), tags, name, f"{IMAGE_TAG} placeholder(s)")
        return self._with_markers(turns, re.compile(IMAGE_TAG), listed)

    def _with_markers(self, turns: list[Turn], pattern: re.Pattern[str], sources: list[ImageSource]) -> list[Turn]:
        markers = map(self._marker, sources)

        def marked(turn: Turn) -> Turn:
            return turn | {"content": pattern.sub(lambda _: next(markers), turn["content"])}

        return [turn if turn["role"] == "assistant" else marked(turn) for turn in turns]

    def _put_first(self, turns: list[Turn], sources: list[ImageSource]) -> list[Turn]:
        first = next((at for at, turn in enumerate(turns) if turn["role"] == "user"), None)
        if first is None:
            raise BadRecord("the record has pictures, and no user turn to put them in")
        self.notes.append(_PUT_FIRST)
        content = "".join(map(self._marker, sources)) + turns[first]["content"]
        return [*turns[:first], turns[first] | {"content": content}, *turns[first + 1 :]]

    def place_in_prompt(self, prompt: Prompt) -> Prompt:
        if (turns := self.place(prompt.turns)) is prompt.turns:
            return prompt
        columns = {name: self._with_paths(value, normalize_name(name)) for name, value in prompt.columns.items()}
        return replace(prompt, turns=turns, columns=columns)

    def _with_paths(self, value: Any, name: str) -> Any:
        """Return a column's value for rewards and metrics, with a path in the cache for a picture that it embeds."""
        if name not in self._filled or not self._embedded:
            return value
        sources = _parse_column(value, name)
        paths = [str(image_path(self._embedded[each])) if each in self._embedded else each for each in sources]
        return paths if isinstance(value, list) or len(paths) > 1 else paths[0]
