"""Load a technique's `extra_data`: general text or conversations that each step reads beside its training examples."""

import logging
from dataclasses import replace

from launcher.data.dataset.splits import Split, SplitLoader
from launcher.data.examples import Dataset
from launcher.data.files.limits import BadRecord
from launcher.data.files.listing import DataFile, Listing, split_key
from launcher.data.files.records import Record, RecordFile
from launcher.data.formats.columns import KNOWN_COLUMNS, detect_format
from launcher.data.formats.converters import convert
from launcher.data.formats.settings import ReadSettings
from launcher.data.formats.stats import NoteKind
from launcher.data.formats.token_ids import has_token_ids
from launcher.data.formats.values import normalize_keys
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.recipe.schema import Config
from launcher.recipe.schema.data import Columns
from launcher.support.errors import Refusal

logger = logging.getLogger(__name__)


class _ExtraDataLoader(SplitLoader):
    def _require_enough_kept(self, split: Split) -> None:
        """Require two pieces with no pictures. Conversations are meant to be cut, so `data.max_lost` does not apply."""
        key = split_key(self.name)
        if len(split.examples.image_table):
            raise Refusal(f"{key} has pictures. Give text, or conversations without pictures.")
        if len(split.examples) < 2:
            fix = "Give more text"
            if split.stats.dropped and any(note.kind == NoteKind.TOO_LONG for note in split.notes):
                fix = f"Its prompts fill the {self.settings.max_length:,} tokens of a piece, so make the pieces longer"
            raise Refusal(f"{key} is too short to hold out a part for validation. {fix}.")


def _has_conversations(file: DataFile, encoding: str | None, key: str) -> bool:
    """Tell from a file's first record whether it has conversations, as opposed to raw text. Refuse one with neither."""
    first = next(iter(RecordFile(file, KNOWN_COLUMNS, encoding)), None)
    if not isinstance(first, Record):  # The loader reports an empty or a broken file.
        return False
    fields = normalize_keys(first.fields)
    if detect_format(fields, {}, raw_text=True) or has_token_ids(fields):
        return False
    try:
        _, converted = convert(fields, "chat", {})
    except BadRecord:
        return True
    if all(detect_format(each, {}) for each in converted):
        return True
    raise Refusal(
        f"{key}: cannot tell which column of {file.name} has the text. The columns are: {', '.join(fields)}. "
        "Name it `text`, or `messages` for conversations. recipes.data.columns does not apply to this file."
    )


def extra_data_loader(config: Config, listing: Listing) -> SplitLoader:
    """Return a loader that cuts text into pieces as pretraining does, and conversations to the length of a piece.

    The training data's columns and system prompt do not apply.
    """
    extra_data = config.recipes.technique.compute_profile().extra_data
    assert extra_data
    settings = ReadSettings.of(config, extra_data.key, len(listing.files))
    key = split_key(extra_data.key)
    are_conversations = [_has_conversations(file, settings.encoding, key) for file in listing.files]
    settings = replace(
        settings,
        kind="chat" if any(are_conversations) else "text",
        columns=Columns(),
        ignore_columns=(),
        system_prompt=None,
        max_length=min(extra_data.max_length, config.recipes.data.max_length),
        overlong="truncate",
    )
    return _ExtraDataLoader(config, extra_data.key, listing, settings)


def load_extra_data(config: Config, listing: Listing, *, log_report: bool) -> Dataset:
    split = extra_data_loader(config, listing).load(TokenizerFiles.of(config))
    if log_report:
        key = split_key(split.name)
        logger.info("%s: %s pieces, %s tokens", key, f"{len(split.examples):,}", f"{split.examples.lengths.sum():,}")
        for note in split.notes:
            if note != split.window_note:  # The training data's report has that.
                logger.log(
                    logging.INFO if note.kind == NoteKind.DETECTED else logging.WARNING, "%s: %s", key, note.message
                )
    return split.examples
