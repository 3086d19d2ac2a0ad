"""Read a file of any supported type as dictionaries, and estimate its uncompressed size."""

import gzip
import io
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from launcher.data.files.arrow_reader import ArrowReader
from launcher.data.files.csv_reader import find_header, normalize_name, read_csv_records
from launcher.data.files.json_reader import parse_json, read_json_records
from launcher.data.files.limits import BadRecord
from launcher.data.files.listing import SUFFIXES, DataFile, suffix_of
from launcher.data.files.parquet_reader import ParquetReader
from launcher.data.files.table_reader import TableReader
from launcher.data.files.text_reader import TextFile
from launcher.data.files.xlsx_reader import XlsxReader
from launcher.support.decoding import windows_1252_warning
from launcher.support.errors import Refusal

_TABLE_READERS: tuple[type[TableReader], ...] = (ParquetReader, ArrowReader, XlsxReader)
_GZIP_MAGIC = b"\x1f\x8b"
_UNSUPPORTED_MAGIC = {
    b"\xd0\xcf\x11\xe0": "an older Office file, or one with a password. Save it as CSV or .xlsx, without a password",
    b"%PDF": "a PDF. Extract its text first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it, or use gzip",
    b"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull`",
}
_NAME_THE_ENCODING = "name its encoding, as in recipes.data.encoding=cp1251 or shift_jis, or save it as UTF-8"
_GZIP_BYTES_MEASURED = 16 * 2**20  # The rest of a larger file is assumed to compress as well as its start.
_GZIP_CHUNK_BYTES = 2**10  # At gzip's best ratio, this unpacks to 1 MiB.


@dataclass(frozen=True, slots=True)
class Record:
    """One JSON object, table row or line of plain text."""

    line: int  # Where it starts; in Parquet, Arrow or a workbook, its row.
    fields: dict[str, Any]


def _starts_with_json_line(head: str) -> bool:
    try:
        return isinstance(parse_json(head.lstrip().partition("\n")[0]), dict)
    except BadRecord:
        return False


def _table_reader(binary: io.BufferedIOBase, suffix: str) -> type[TableReader] | None:
    """Choose the reader of a binary table by the file's first bytes, or else by its suffix. None for text."""
    first_bytes = binary.read(32)
    binary.seek(0)
    for magic, description in _UNSUPPORTED_MAGIC.items():
        if first_bytes.startswith(magic):
            raise BadRecord(f"this is {description}")
    by_content = next((reader for reader in _TABLE_READERS if first_bytes.startswith(reader.magic)), None)
    return by_content or next((reader for reader in _TABLE_READERS if reader.suffix == suffix), None)


@contextmanager
def open_unpacked(path: Path) -> Iterator[io.BufferedIOBase]:
    """Open a file, through gzip if it is compressed."""
    with path.open("rb") as raw:
        yield gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(_GZIP_MAGIC) else raw


class RecordFile:
    """An iterable of a file's records, with a Refusal in place of each broken one. It raises if it cannot go on."""

    def __init__(self, file: DataFile, known_columns: Collection[str] = (), encoding: str | None = None) -> None:
        self.file = file
        self.is_plain_text = False  # If so, the records are the lines of one document.
        self.fraction_read = 0.0
        self._known_columns = known_columns  # They help to tell a table's header from a title above it.
        self._encoding = encoding
        self._reader: TextFile | TableReader | None = None
        self._notes: list[str] = []

    @cached_property
    def uncompressed_bytes(self) -> int:
        return uncompressed_bytes(self.file)

    @property
    def notes(self) -> list[str]:
        """The warnings about what was read of the file so far."""
        return [*self._notes, *self._encoding_notes]

    @property
    def _encoding_notes(self) -> list[str]:
        text = self._reader.windows_1252_text if isinstance(self._reader, TextFile) else None
        return [windows_1252_warning(text, _NAME_THE_ENCODING)] if text else []

    @property
    def _line(self) -> int:
        return self._reader.line if self._reader else 0

    def _refusal(self, problem: object) -> Refusal:
        message = f"{self.file.location(self._line)}: {problem}."
        for warning in self._encoding_notes:
            message += f" {warning}."  # In Shift-JIS, half of a character may look like a backslash or a delimiter.
        return Refusal(message)

    def _read_text(self, binary: io.BufferedIOBase, suffix: str) -> Iterator[Any]:
        """Choose a reader by the text's start and the file's suffix."""
        text = self._reader = TextFile(binary, self._encoding)
        if self._encoding and not text.named_encoding:  # The key is for all of a job's files, which may differ.
            self._notes.append(f"The file is Unicode, so recipes.data.encoding={self._encoding} was not applied")
            self._encoding = None
        if (text.head.isspace() and suffix in (".csv", ".tsv")) or not text.head:
            return iter(())
        first_cells = text.head.partition("\n")[0].split("\t")  # A spreadsheet's "Unicode text" is TSV, named .txt.
        if suffix in (".csv", ".tsv") or sum(normalize_name(cell) in self._known_columns for cell in first_cells) >= 2:
            header = find_header(text.head, self._known_columns)
            if header.title_rows:
                self._notes.append(f"{header.title_rows} row(s) above the header were skipped")
            return read_csv_records(text, header, self._notes)
        if suffix in (".txt", ".md") and not _starts_with_json_line(text.head):
            self.is_plain_text = True
            return ({"text": line} for line in text.document_lines())
        if suffix in SUFFIXES or text.head.lstrip().startswith(("{", "[")):
            return read_json_records(text, expect_lines=suffix != ".json")
        raise BadRecord(f"cannot tell what kind of file this is. End its name in one of {', '.join(SUFFIXES)}")

    def _read_values(self, binary: io.BufferedIOBase) -> Iterator[Any]:
        """Yield what the file's reader does, and keep `fraction_read` up to date."""
        suffix = suffix_of(self.file.name)
        if reader_class := _table_reader(binary, suffix):
            table = self._reader = reader_class(binary, self._known_columns, self._notes)
            for value in table:
                self.fraction_read = table.fraction_read
                yield value
            return
        buffered_to = 0
        for value in self._read_text(binary, suffix):
            # Buffers run ahead of the records. When one is refilled, what it held before has been used.
            if (position := binary.tell()) != buffered_to:
                self.fraction_read = buffered_to / max(position, self.uncompressed_bytes)
                buffered_to = position
            yield value

    def _to_record(self, value: Any) -> Record | Refusal:
        if isinstance(value, dict):
            return Record(self._line, value)
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return Record(self._line, {"messages": value})
        if isinstance(value, BadRecord):
            return self._refusal(value)
        return self._refusal(f"a record is a JSON object with named fields, not {str(value)[:40]!r}")

    def __iter__(self) -> Iterator[Record | Refusal]:
        path = self.file.fetch()
        try:
            with open_unpacked(path) as binary:
                for value in self._read_values(binary):
                    yield self._to_record(value)
            self.fraction_read = 1.0
        except BadRecord as problem:
            raise self._refusal(problem) from None
        except UnicodeError as error:
            if self._encoding:
                raise self._refusal(f"the text is not {self._encoding} ({error}). Fix recipes.data.encoding") from error
            raise self._refusal(f"the text is damaged ({error}). Save it as UTF-8") from error
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise self._refusal(f"the gzip data is damaged or cut short ({error})") from error
        except OSError as error:
            raise Refusal(f"Cannot read {self.file.name}: {error.strerror or error}.") from error


def _gzip_bytes(file: IO[bytes], size_bytes: int) -> int:
    """Extrapolate from the file's start. The size in gzip's trailer wraps at 4 GiB, and covers only the last member."""
    unpacked = 0
    member = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
    while unpacked < _GZIP_BYTES_MEASURED and (chunk := file.read(_GZIP_CHUNK_BYTES)):
        while chunk:
            unpacked += len(member.decompress(chunk))
            chunk = member.unused_data.lstrip(b"\0")
            if member.eof:
                member = zlib.decompressobj(wbits=16 + zlib.MAX_WBITS)
    return unpacked * size_bytes // file.tell()


def uncompressed_bytes(file: DataFile) -> int:
    """Estimate the size that decides how long a file takes to read. A damaged file counts by its size on disk."""
    try:
        with file.fetch().open("rb") as raw:
            is_gzip = raw.peek(2).startswith(_GZIP_MAGIC)
            content = gzip.GzipFile(fileobj=raw) if is_gzip else raw
            if reader_class := _table_reader(content, suffix_of(file.name)):
                return max(file.size_bytes, reader_class(content, (), []).uncompressed_bytes())
            raw.seek(0)
            return _gzip_bytes(raw, file.size_bytes) if is_gzip else file.size_bytes
    except (OSError, EOFError, zlib.error, BadRecord):  # The file's reader reports it.
        return file.size_bytes


def is_larger_than(files: Iterable[DataFile], limit_bytes: int) -> bool:
    """Tell whether the files exceed a size when uncompressed. It opens only as many as it must."""
    total = 0
    for file in files:
        total += file.size_bytes if total + file.size_bytes > limit_bytes else uncompressed_bytes(file)
        if total > limit_bytes:
            return True
    return False
