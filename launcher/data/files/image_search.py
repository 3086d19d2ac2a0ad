"""Tell quickly whether a data file may have pictures, so that text-only data is never parsed to find out."""

import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from launcher.data.cache import cached_digest
from launcher.data.files.listing import DataFile, suffix_of
from launcher.data.files.records import Record, RecordFile, open_unpacked

# In JSON of lower case, also within a string or a CSV cell: a key such as "images", or a type such as "image_url".
_BEFORE_WORD = re.compile(rb'"(?:decoded[_ ]|input_)?$')
_AFTER_WORD = re.compile(rb'[a-z_ \d]{0,10}["\\]{1,8}\s{0,64}[:,}]')
_IN_SCHEMA = re.compile(r"image|img|\btype:", re.IGNORECASE)  # A field named `type` may say that a part is an image.
_CHUNK_BYTES = 2**22
_OVERLAP_BYTES = 128
_ROWS_READ = 100


def _matches(chunk: bytes) -> bool:
    text = chunk.lower()
    for word in (b"image", b"img"):
        at = text.find(word)  # It is several times as fast as a pattern.
        while at >= 0:
            if _AFTER_WORD.match(text, at + len(word)) and _BEFORE_WORD.search(text, max(0, at - 9), at):
                return True
            at = text.find(word, at + 1)
    return False


def _search_first_rows(file: DataFile, encoding: str | None) -> bool:
    """Search a table's header and first rows. They are not JSON in the file."""
    rows = [each.fields for each in islice(RecordFile(file, (), encoding), _ROWS_READ) if isinstance(each, Record)]
    return _matches(json.dumps(rows, default=str).encode())


def _arrow_batches(binary: Any, first_bytes: bytes) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    if first_bytes.startswith(b"PAR1"):
        yield from pyarrow.parquet.ParquetFile(binary).iter_batches(1024, use_threads=False)
    elif first_bytes.startswith(b"ARROW1"):
        table = pyarrow.ipc.open_file(binary)
        yield from map(table.get_batch, range(table.num_record_batches))
    else:
        yield from pyarrow.ipc.open_stream(binary)


def _search_batch(batch: Any) -> bool:
    if _IN_SCHEMA.search(batch.schema.to_string(show_schema_metadata=False, show_field_metadata=False)):
        return True
    return any(_matches(each.to_pybytes()) for column in batch.columns for each in column.buffers() if each)


def _search(file: DataFile, path: Path, encoding: str | None) -> bool:
    with open_unpacked(path) as binary:
        first_bytes = binary.read(8)
        binary.seek(0)
        if first_bytes.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            return any(map(_search_batch, _arrow_batches(binary, first_bytes)))
        if suffix_of(file.name) not in (".json", ".jsonl", ".ndjson") and _search_first_rows(file, encoding):
            return True
        end = b""
        for chunk in iter(partial(binary.read, _CHUNK_BYTES), b""):
            if b"\0" in first_bytes:  # UTF-16 or UTF-32.
                chunk = chunk.replace(b"\0", b"")
            if _matches(end + chunk[:_OVERLAP_BYTES]) or _matches(chunk):
                return True
            end = chunk[-_OVERLAP_BYTES:]
    return False


def may_have_images(file: DataFile, encoding: str | None) -> bool:
    """Search a file for the keys that hold pictures. The answer for a large file is cached."""
    path = file.fetch()

    def search() -> str:
        try:
            return str(_search(file, path, encoding))
        except Exception:  # The file is damaged, and each format has its own errors. Its reader reports that.
            return str(False)

    return cached_digest(f"image keys {encoding}", [path], search) == str(True)
