"""Read a split's files as conversations, prompts and raw text. It needs no tokenizer."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from math import inf

from launcher.data.files.limits import BadRecord
from launcher.data.files.listing import DataFile, split_key
from launcher.data.files.records import Record, RecordFile
from launcher.data.formats.columns import KNOWN_COLUMNS, mapped_columns
from launcher.data.formats.items import Item, text_chunks
from launcher.data.formats.record_parser import RecordParser
from launcher.data.formats.settings import ReadSettings
from launcher.data.formats.stats import DataStats, Origin
from launcher.data.images.sources import ImageReader, ImageSource
from launcher.support.errors import Refusal

_MIN_RECORD_BYTES = 64  # A record counts as at least this much of a sample, however short it is.


class DataReader:
    """An iterable of the files' items, in order, which counts in `stats`. A sample's limits are uncompressed sizes."""

    def __init__(
        self,
        files: Sequence[DataFile],
        settings: ReadSettings,
        *,
        bytes_per_file: float = inf,
        max_bytes: float = inf,
        add_image: Callable[[ImageSource, Origin], str] | None = None,
    ) -> None:
        """`add_image` returns a picture's digest. By default, it reads the picture into the cache."""
        self.files = files
        self.settings = settings
        self.stats = DataStats()
        self.disk_bytes_read = 0.0
        self._bytes_per_file = bytes_per_file
        self._bytes_left = max_bytes
        self._mapped = mapped_columns(settings.columns)
        images = ImageReader(settings.images)
        self._add_image = add_image or (lambda source, origin: images.add(source, files[origin.file].name))

    def __iter__(self) -> Iterator[Item]:
        for index in range(len(self.files)):
            if self.stats.records != self.settings.limit and self._bytes_left > 0:
                yield from self._read_file(index)
        if len(self.stats.labels) == 1 and self.stats.records == self.settings.limit and self.stats.records > 1:
            note = (
                f"recipes.data.limit keeps the first {self.stats.records:,} records, and all have the label "
                f"{next(iter(self.stats.labels))}. Shuffle the file, or remove the limit"
            )
            self.stats.note(note, Origin(0, 0))

    def require_valid(self, split: str) -> None:
        """Refuse the data that was read if it had broken records, or none at all."""
        self.stats.require_no_problems()
        if not self.stats.records:
            raise Refusal(f"{split_key(split)}: {self.files[0].name} has no records.")

    def _read_records(self, source: RecordFile, whole_file: Origin) -> Iterator[Record]:
        """Yield a file's valid records, up to `limit` or the size of a sample."""
        stats = self.stats
        earlier_records = stats.records
        max_bytes = min(self._bytes_per_file, self._bytes_left)
        is_empty = True
        for record in source:
            is_empty = False
            if isinstance(record, Refusal):
                stats.add_problems(*record.problems)
                continue
            stats.records += 1
            yield record
            min_bytes_read = (stats.records - earlier_records) * _MIN_RECORD_BYTES
            bytes_read = max(source.fraction_read * source.uncompressed_bytes, min_bytes_read)
            if (0 < source.fraction_read < 1 and bytes_read >= max_bytes) or stats.records == self.settings.limit:
                break
        self.disk_bytes_read += source.fraction_read * source.file.size_bytes
        self._bytes_left -= source.fraction_read * source.uncompressed_bytes
        for note in source.notes:
            stats.note(note, whole_file)
        if is_empty:
            stats.note("The file has no records", whole_file)

    def _read_file(self, index: int) -> Iterator[Item]:
        source = RecordFile(self.files[index], KNOWN_COLUMNS | set(self._mapped.values()), self.settings.encoding)
        whole_file = Origin(index, 0)
        parser = RecordParser(self.files, self.settings, self.stats, self._add_image)
        records = self._read_records(source, whole_file)
        for record in records:
            if source.is_plain_text:
                parser.check_raw_text(whole_file)
                if self._mapped:
                    self.stats.note("recipes.data.columns has no effect on a plain text file", whole_file)
                yield from text_chunks(self._text_lines(chain([record], records), index))
                return
            origin = Origin(index, record.line)
            try:
                yield from parser.parse(record.fields, origin)
            except BadRecord as problem:
                self.stats.add_problems(f"{origin.describe(self.files)}: {problem}.")

    def _text_lines(self, records: Iterable[Record], index: int) -> Iterator[tuple[Origin, str]]:
        for record in records:
            self.stats.formats["text"] += 1
            yield Origin(index, record.line), record.fields["text"]
