"""Read a file for batch inference: each record as it is, with the prompt in it."""

import logging
from dataclasses import dataclass
from functools import partial
from typing import Any

from launcher.data.files.csv_reader import normalize_name
from launcher.data.files.limits import BadRecord
from launcher.data.files.listing import DataFile, Listing
from launcher.data.files.records import RecordFile
from launcher.data.files.sources import list_source
from launcher.data.formats.columns import (
    KNOWN_COLUMNS,
    PROMPTS,
    TEXTS,
    RecordFormat,
    detect_prompt_format,
    mapped_columns,
    mapped_image_column,
)
from launcher.data.formats.conversations import parse_conversation
from launcher.data.formats.converters import convert
from launcher.data.formats.parts import parse_text
from launcher.data.formats.prompts import Prompt, parse_prompt
from launcher.data.formats.record_images import RecordImages
from launcher.data.formats.stats import DataStats
from launcher.data.formats.values import Fields, normalize_keys, parse_scalar
from launcher.data.images.sources import ImageReader, ImageSettings, ImageSource
from launcher.recipe.schema import Config
from launcher.support.errors import Refusal, did_you_mean

logger = logging.getLogger(__name__)
_MAIN_PARTS = ("messages", "prompt", "text")
# For a run whose data summary has only its format, the column that held its prompts.
_PROMPT_COLUMNS = {"text_label": "text", "alpaca": "instruction", "question_answer": "question"}


@dataclass(frozen=True, slots=True)
class InputRow:
    """A record, and what the model is to answer or continue."""

    origin: str
    fields: dict[str, Any]  # Under the file's own names.
    prompt: Prompt | str | None  # None if its cell is empty.


def list_inputs(config: Config, source: str) -> Listing:
    """List a file, a folder, a glob or a remote dataset. Of a dataset with splits, it takes the test split."""
    listing = list_source(source, "evaluation.data", config)
    if listing.skipped:
        logger.warning("%d file(s) of %s are skipped, first %s.", len(listing.skipped), source, listing.skipped[0])
    return listing


class _NoPromptColumn(BadRecord):
    """A record has no column that is known to hold the prompt."""


def _is_blank(value: Any) -> bool:
    return not (value if isinstance(value, list | dict | bytes) else parse_scalar(value, "prompt").strip())


def _trained_columns(data_summary: dict[str, Any]) -> dict[str, list[str]]:
    """Return, for each part of the prompt, the columns that held it in training."""
    if "prompt_columns" in data_summary:
        return dict(data_summary["prompt_columns"])
    name = _PROMPT_COLUMNS.get(data_summary.get("format", ""))
    return {"prompt": [name]} if name else {}


def _is_readable(part: str, name: str, value: Any) -> bool:
    """Tell whether a value can be the system text, the tools, the history or the context of a prompt."""
    column: Any = (name,) if part == "context" else name
    try:
        parse_conversation(
            {"prompt": "", name: value}, RecordFormat("prompts", prompt="prompt", **{part: column}), system_prompt=None
        )
    except BadRecord:
        return False
    return True


class _PromptFinder:
    """Finds the prompt in a record: in the column that the user names, or in the run's, or by the usual names."""

    def __init__(
        self, config: Config, column: str | None, data_summary: dict[str, Any], images: ImageSettings | None
    ) -> None:
        self._column = column
        self._images = ImageReader(images) if images else None
        self._image_column = mapped_image_column(config.recipes.data.columns)
        self._system_prompt = config.recipes.data.system_prompt
        self._is_raw_text = config.recipes.technique.data_kind == "text"
        self._mapped = {"prompt": normalize_name(column)} if column else mapped_columns(config.recipes.data.columns)
        self._ignored = set(map(normalize_name, config.recipes.data.ignore_columns)) - set(self._mapped.values())
        self._trained = _trained_columns(data_summary)
        self.known_columns = KNOWN_COLUMNS.union(self._mapped.values(), *self._trained.values())
        self.columns_read: dict[str, None] = {}
        self.optional_columns_read: dict[str, None] = {}
        self.columns_left_out: dict[str, None] = {}

    def _mapping_for(self, fields: Fields) -> dict[str, str]:
        """Return the named columns that the record has. If none is the prompt, add the one that the run trained on."""
        mapped = {part: name for part, name in self._mapped.items() if name in fields}  # New data has no answers.
        if not mapped.keys().isdisjoint(_MAIN_PARTS):
            return mapped
        for part in _MAIN_PARTS:
            for name in self._trained.get(part, ()):
                if fields.get(name) is not None:
                    return mapped | {part: name}
        return mapped

    def _without_unreadable(self, fields: Fields, mapped: dict[str, str]) -> Fields:
        """Leave out each column that only has the name of a prompt's part, such as `history` with a note in it."""
        found = detect_prompt_format(fields, mapped)
        for part, name in found.prompt_columns if found else ():
            if part in _MAIN_PARTS or name in self._trained.get(part, ()) or _is_readable(part, name, fields[name]):
                continue
            self.columns_left_out[name] = None
            fields = {key: value for key, value in fields.items() if key != name}
            return self._without_unreadable(fields, mapped)  # `functions` may take the place of `tools`.
        return fields

    def _no_prompt_error(self, record: dict[str, Any]) -> BadRecord:
        found = f"The columns are: {', '.join(name[:60] for name in list(record)[:40])}"
        if self._column:
            return _NoPromptColumn(f"there is no column {self._column}.{did_you_mean(self._column, record)} {found}")
        return _NoPromptColumn(f"cannot tell which column is the prompt. {found}. Name it with --column")

    def _raw_text(self, record: dict[str, Any], fields: Fields, mapped: dict[str, str]) -> str | None:
        names = (mapped.get("text"), mapped.get("prompt"), *TEXTS, *PROMPTS)
        name = next((name for name in names if name and name in fields), None)
        if name is None:
            raise self._no_prompt_error(record)
        self.columns_read[name] = None
        return None if _is_blank(fields[name]) else parse_text(fields[name], name)

    def _prompt(self, record: dict[str, Any], fields: Fields, mapped: dict[str, str]) -> Prompt | None:
        fields = self._without_unreadable(fields, mapped)
        if found := detect_prompt_format(fields, mapped):
            names = [name for name in (found.messages, found.prompt, *found.context) if name]
            self.columns_read |= dict.fromkeys(names)
            self.optional_columns_read |= dict.fromkeys(filter(None, (found.system, found.history, found.tools)))
            if all(_is_blank(fields[name]) for name in names):
                return None
        if prompt := parse_prompt(record, fields, mapped, self._system_prompt):
            return prompt
        raise self._no_prompt_error(record)

    def _add_image(self, source: ImageSource, data_file: str) -> str:
        if not self._images:
            raise BadRecord("the record has a picture, and the run was trained on text alone")
        return self._images.add(source, data_file)

    def prompts(self, record: dict[str, Any], data_file: str) -> list[Prompt | str | None]:
        """Return the record's prompts. Only a few formats, such as a tree of replies, have more than one."""
        fields = normalize_keys(record)
        if len(fields) < len(record):
            raise BadRecord("two fields have the same name but for letter case or spaces. Rename one")
        if self._column and self._mapped["prompt"] not in fields:
            raise self._no_prompt_error(record)
        fields = {name: value for name, value in fields.items() if name not in self._ignored}
        mapped = self._mapping_for(fields)
        if self._is_raw_text:
            return [self._raw_text(record, fields, mapped)]
        if "text" in mapped:
            mapped = {"prompt": mapped["text"]}
        images = RecordImages(fields, self._image_column, mapped, partial(self._add_image, data_file=data_file))
        images.is_optional = not self._images  # A column such as `image` is then only copied to the output.
        _, converted = convert(images.without_columns(fields), "prompts", mapped)
        prompts = (self._prompt(record, each, mapped) for each in converted)
        return [prompt and images.place_in_prompt(prompt) for prompt in prompts] or [None]


def read_inputs(
    config: Config,
    files: list[DataFile],
    column: str | None,
    data_summary: dict[str, Any],
    images: ImageSettings | None = None,
) -> list[InputRow]:
    """Read every record, in order. In a plain text file, each line that is not blank is one.

    `images` is None for a model that takes no pictures.
    """
    finder = _PromptFinder(config, column, data_summary, images)
    stats = DataStats()
    rows = []
    for file in files:
        source = RecordFile(file, finder.known_columns, config.recipes.data.encoding)
        for record in source:
            if isinstance(record, Refusal):
                stats.add_problems(*record.problems)
                continue
            origin = file.location(record.line)
            fields = {"text": record.fields["text"].strip("\n")} if source.is_plain_text else record.fields
            try:
                rows += [InputRow(origin, fields, prompt) for prompt in finder.prompts(fields, file.name)]
            except _NoPromptColumn as problem:  # The other records would only repeat it.
                raise Refusal(*stats.problems, f"{origin}: {problem}.") from None
            except BadRecord as problem:
                stats.add_problems(f"{origin}: {problem}.")
        for note in source.notes:
            logger.warning("%s: %s.", file.name, note)
    if optional := ", ".join(finder.optional_columns_read):
        logger.warning("These columns are part of the prompt too: %s. Rename one to leave it out.", optional)
    if left_out := ", ".join(finder.columns_left_out):
        logger.warning("These columns are kept, but are left out of the prompts that cannot take them: %s.", left_out)
    stats.require_no_problems()
    if not any(row.prompt for row in rows):
        raise Refusal(f"{files[0].name} has no prompts.")
    logger.info("%s records, with the prompt in: %s", f"{len(rows):,}", ", ".join(finder.columns_read) or "chosen")
    return rows
