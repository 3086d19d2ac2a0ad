"""Load one split of the data, tokenized, from the cache or from its files, and check the result."""

import logging
from collections import deque
from dataclasses import asdict, dataclass, replace
from itertools import accumulate, pairwise
from math import ceil, inf
from pathlib import Path
from typing import Any, cast

import numpy as np

from launcher.data.cache import code_version, content_hash, entry_path, get_or_build_checked, stable_hash
from launcher.data.dataset.building import build_dataset
from launcher.data.dataset.image_scan import ImageScan
from launcher.data.dataset.memmap import ConcatDataset, MemmapDataset, StoredDataset
from launcher.data.examples import image_digests
from launcher.data.files.listing import SUFFIXES, Listing, split_key, split_named_in, suffix_of
from launcher.data.files.records import is_larger_than
from launcher.data.formats.reader import DataReader
from launcher.data.formats.settings import ReadSettings
from launcher.data.formats.stats import DataStats, Note, NoteKind
from launcher.data.images.store import image_path
from launcher.data.model.config import context_window, position_limit, text_config
from launcher.data.model.rope_scaling import describe_rope, rope_settings
from launcher.data.tokenization.images import load_image_processor
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.recipe.schema import Config
from launcher.support.errors import Refusal
from launcher.support.files import read_json, write_json

logger = logging.getLogger(__name__)

_STATS_FILE = "stats.json"
_MAX_FILES_SAMPLED = 16
_MIN_RECORDS_TO_REFUSE = 16  # A sample of long examples may have only one or two.
_SAMPLE_GROWTH = (1, 4, 16)
_MIN_BYTES_ANNOUNCED = 16 * 2**20
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif")
_EXPLAINS_LOSS = (NoteKind.TOO_LONG, NoteKind.DROPPED, NoteKind.UNUSED_COLUMNS)


def _split_in_name(file_name: str) -> str | None:
    path = Path(file_name)
    saved_as = split_named_in(path.parent.name) if path.suffix == ".arrow" else None  # As `save_to_disk` does it.
    return split_named_in(path.name) or saved_as


@dataclass(frozen=True)
class Split:
    """A tokenized split, or a sample of one."""

    name: str  # As `split_key` takes it.
    listing: Listing
    examples: MemmapDataset | ConcatDataset
    stats: DataStats
    fraction_read: float = 1.0  # Below 1 for a sample.
    window_note: Note | None = None  # On how `max_length` and the context window compare.
    sources: tuple["Split", ...] = ()  # With `data.weights`, each source alone.

    @classmethod
    def concatenate(cls, sources: list["Split"]) -> "Split":
        """Join the sources of one split."""
        first = sources[0]
        listing = Listing()
        stats = DataStats()
        for source in sources:
            stats.merge(source.stats, first_file=len(listing.files))
            listing.files += source.listing.files
            listing.skipped += source.listing.skipped
        examples = ConcatDataset([cast(MemmapDataset, source.examples) for source in sources])
        fraction_read = min(source.fraction_read for source in sources)
        return cls(first.name, listing, examples, stats, fraction_read, first.window_note, tuple(sources))

    @property
    def lost_fraction(self) -> float:
        """How much of the data was dropped or truncated."""
        return self.stats.lost_items / self.stats.items if self.stats.items else 1.0

    @property
    def notes(self) -> list[Note]:
        files = self.listing.files
        notes = self.stats.located_notes(files)
        if self.window_note:
            notes.append(self.window_note)
        skipped = self.listing.skipped
        if skipped and len(self.examples.image_table):
            skipped = [name for name in skipped if suffix_of(name) not in _IMAGE_SUFFIXES]
        if skipped:
            readable = next((name for name in skipped if suffix_of(name) in SUFFIXES), None)
            why = f"{readable} is read only if it is named by itself" if readable else "Their type is not supported"
            notes.append(Note(f"{len(skipped):,} file(s) were skipped, first {skipped[0]}. {why}."))
        held_out = [file.name for file in files if _split_in_name(file.name) in ("val", "test")]
        if self.name == "train" and 0 < len(held_out) < len(files):
            notes.append(Note(f"{held_out[0]} is named like held-out data, and is trained on."))
        return notes


@dataclass(frozen=True)
class SplitLoader:
    """A split's files, and the settings to read them with."""

    config: Config
    name: str
    listing: Listing
    settings: ReadSettings

    @classmethod
    def of(cls, config: Config, name: str, listing: Listing) -> "SplitLoader":
        return cls(config, name, listing, ReadSettings.of(config, name, len(listing.files)))

    def per_source(self) -> list["SplitLoader"]:
        """Return a loader for each source if `data.weights` mixes them, with its share of `limit`. Or else this one."""
        data = self.config.recipes.data
        is_mixed = self.name == "train" and self.config.recipes.technique.job_kind == "train" and data.shares
        if not is_mixed or len(self.listing.files_per_source) < 2:
            return [self]
        file_ranges = pairwise(accumulate(self.listing.files_per_source, initial=0))
        share_ranges = pairwise(accumulate(data.shares, initial=0.0))
        loaders: list[SplitLoader] = []
        for (start, end), (low, high) in zip(file_ranges, share_ranges, strict=True):
            listing = Listing(self.listing.files[start:end], [] if loaders else self.listing.skipped)
            limit = self.settings.limit and max(1, round(high * self.settings.limit) - round(low * self.settings.limit))
            loaders.append(replace(self, listing=listing, settings=replace(self.settings, limit=limit)))
        return loaders

    def images(self) -> ImageScan | None:
        return ImageScan.of(self.listing.files, self.settings)

    def cache_entry(self, tokenizer: TokenizerFiles) -> Path:
        files = [(content_hash(file.fetch()), suffix_of(file.name)) for file in self.listing.files]
        # Techniques that read the data in the same way share an entry.
        settings = asdict(self.settings) | {"columns": self.settings.columns.model_dump(), "technique": None}
        key = stable_hash(code_version(), files, settings, tokenizer.files_key, tokenizer.custom_template)
        if images := self.images():
            key = stable_hash(key, load_image_processor(tokenizer).key, images.fingerprint)
        return entry_path("examples", key)

    def load(self, tokenizer: TokenizerFiles) -> Split:
        """Return the whole split, and tokenize it unless the cache has it."""
        if len(sources := self.per_source()) > 1:
            return Split.concatenate([source.load(tokenizer) for source in sources])

        def build(folder: Path) -> None:
            if not self.settings.limit and is_larger_than(self.listing.files, _MIN_BYTES_ANNOUNCED):
                logger.info("Tokenizing the data (%s MiB on disk), once.", f"{self.listing.size_bytes / 2**20:,.1f}")
            if images := self.images():
                images.add_all()
            reader = DataReader(self.listing.files, self.settings)
            build_dataset(folder, reader, tokenizer)
            reader.require_valid(self.name)
            write_json(folder / _STATS_FILE, reader.stats.to_json())

        folder = get_or_build_checked(self.cache_entry(tokenizer), build)
        stats = DataStats.from_json(read_json(folder / _STATS_FILE) or {})
        examples = MemmapDataset.open(folder, self.listing.files)
        if not all(image_path(digest).is_file() for digest in image_digests(examples)):  # Someone has made room.
            reader = DataReader(self.listing.files, self.settings)
            deque(reader, maxlen=0)
            reader.stats.require_no_problems()
        return self._checked(Split(self.name, self.listing, examples, stats), tokenizer)

    def sample_reader(self, sample_bytes: int) -> DataReader:
        """Return a reader of the start of files from all over the listing. With `limit`, it reads the first files."""
        files = self.listing.files
        if self.settings.limit:
            return DataReader(files, self.settings, max_bytes=sample_bytes)
        files = files[:: ceil(len(files) / _MAX_FILES_SAMPLED)]
        return DataReader(files, self.settings, bytes_per_file=sample_bytes // len(files))

    def load_sample(self, tokenizer: TokenizerFiles, sample_bytes: int, folder: Path) -> Split:
        """Tokenize a sample of the split into an empty folder. One of too few records to refuse the data by grows."""
        for factor in _SAMPLE_GROWTH:
            (own_folder := folder / str(factor)).mkdir()
            split = self._tokenize_sample(tokenizer, factor * sample_bytes, own_folder)
            if split.fraction_read == 1 or split.stats.records >= _MIN_RECORDS_TO_REFUSE:
                break
            needed_records = 2 if self.config.recipes.data.val_fraction else 1
            if self._keeps_enough(split) and split.examples.column("group")[-1] + 1 >= needed_records:
                break
        return self._checked(split, tokenizer)

    def _tokenize_sample(self, tokenizer: TokenizerFiles, sample_bytes: int, folder: Path) -> Split:
        reader = self.sample_reader(sample_bytes)
        build_dataset(folder, reader, tokenizer)
        reader.require_valid(self.name)
        of_limit = reader.stats.records / (self.settings.limit or inf)
        fraction = min(1.0, max(reader.disk_bytes_read / self.listing.size_bytes, of_limit))
        listing = replace(self.listing, files=list(reader.files))
        examples = MemmapDataset.open(folder, reader.files)
        return Split(self.name, listing, examples, reader.stats, fraction)

    def _checked(self, split: Split, tokenizer: TokenizerFiles) -> Split:
        """Refuse a split that cannot be used, and add a note on the context window."""
        self._require_enough_kept(split)
        model_config = text_config(tokenizer.folder)
        max_length = self.settings.max_length
        if (limit := position_limit(model_config)) and max_length > limit:
            self._require_positions(split.examples, limit, tokenizer.name)
        if self.name == "val":
            return split
        return replace(split, window_note=self._window_note(model_config, tokenizer.name))

    def _window_note(self, model_config: dict[str, Any], model_name: str) -> Note | None:
        """Say how RoPE scaling changes the context window, or warn that `max_length` is past it."""
        max_length = self.settings.max_length
        changes = rope_settings(self.config, model_config)
        scaling = self.config.recipes.model.rope_scaling
        if not (window := context_window(model_config | changes)):
            return None
        if max_length > window:
            return Note(
                f"max_length={max_length} is past the context window of {model_name}, {window:,} tokens. "
                f"The model was not trained on later positions; recipes.data.max_length={window} stays within it, and "
                "recipes.model.rope_scaling=auto extends it."
            )
        if changes:
            return Note(f"RoPE scaling: {describe_rope(model_config | changes)}.", NoteKind.DETECTED)
        if scaling:
            return Note(f"recipes.model.rope_scaling has no effect: {model_name} takes {window:,} tokens as it is.")
        return None

    def _keeps_enough(self, split: Split) -> bool:
        return len(split.examples) > 0 and split.lost_fraction <= self.config.recipes.data.max_lost

    def _require_enough_kept(self, split: Split) -> None:
        if self._keeps_enough(split):
            return
        reasons = [note for note in split.notes if note.kind in _EXPLAINS_LOSS]
        fix = "Fix the records"
        if any(note.kind == NoteKind.TOO_LONG for note in reasons):
            fix = "Raise recipes.data.max_length"
            if split.stats.longest > self.settings.max_length:
                fix += f" (the longest example has {split.stats.longest:,} tokens)"
            if self.images():
                fix += ", or lower recipes.data.image_max_tokens"
        if len(split.examples):
            fix += ", or accept the loss with recipes.data.max_lost=1"
        listed = "".join(f"  {note.message}\n" for note in reasons)
        is_one_source = not self.listing.files_per_source  # Of several that are mixed.
        what = f"the source with {self.listing.files[0].name}" if is_one_source else "the data"
        raise Refusal(f"{split_key(self.name)}: {split.lost_fraction:.0%} of {what} would be lost.\n{listed}{fix}.")

    def _require_positions(self, examples: StoredDataset, limit: int, model_name: str) -> None:
        """Refuse an example that is longer than the model's table of positions."""
        first_lengths = examples.column("first_length")
        lengths = np.maximum(first_lengths, examples.lengths - first_lengths)  # Of a pair, the longer side.
        longest = int(lengths.argmax())
        needed = self.settings.max_length  # An episode of several turns may go on up to here.
        if not self.settings.multi_turn:
            needed = min(needed, int(lengths[longest]) + self.settings.max_new_tokens)
        if needed > limit:
            counting = " with what is generated" if self.settings.kind == "prompts" else ""
            raise Refusal(
                f"{examples[longest].origin}: the example takes {needed:,} tokens{counting}, and "
                f"{model_name} has only {limit:,} positions. Add recipes.data.max_length={limit}."
            )
