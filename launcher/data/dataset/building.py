"""Build a tokenized dataset. This process reads and writes. If the data proves large, worker processes tokenize."""

import multiprocessing
import os
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path

from launcher.data.dataset.memmap import DatasetWriter
from launcher.data.formats.items import Item, size_of
from launcher.data.formats.reader import DataReader
from launcher.data.formats.settings import ReadSettings
from launcher.data.formats.stats import Origin
from launcher.data.tokenization.encoding import EncodedBatch, EncodedChat, EncodedText, Encoder
from launcher.data.tokenization.images import MaskedIds
from launcher.data.tokenization.tokenizer import TokenizerFiles

_BATCH_CHARACTERS = 2**17
_ITEM_OVERHEAD_CHARACTERS = 256
_BATCHES_BEFORE_WORKERS = 8
_MAX_PENDING_CHARACTERS = 2**25  # A tokenizer takes over 100 bytes for each character of the text that it works on.
_MAX_WORKERS = 16  # One process reads for all, and cannot feed more.


def _batches(items: Iterable[Item]) -> Iterator[list[Item]]:
    batch = []
    characters = 0
    for origin, item in items:
        batch.append((origin, item))
        characters += size_of(item) + _ITEM_OVERHEAD_CHARACTERS
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


@lru_cache(maxsize=4)
def _load_encoder(tokenizer: TokenizerFiles, settings: ReadSettings) -> Encoder:
    return Encoder(tokenizer, settings)


def _encode(tokenizer: TokenizerFiles, settings: ReadSettings, batch: list[Item]) -> EncodedBatch:
    return _load_encoder(tokenizer, settings).encode(batch)


def _exit_with_parent(parent_pid: int) -> None:
    """Make this worker exit when its parent dies. An orphan would hold the cache's lock forever."""

    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _map_batches(encode: Callable[[list[Item]], EncodedBatch], batches: Iterator[list[Item]]) -> Iterator[EncodedBatch]:
    """Encode the batches in their order, with only a few of them in memory."""
    workers = min(_usable_cores(), _MAX_WORKERS)
    yield from map(encode, islice(batches, _BATCHES_BEFORE_WORKERS if workers > 1 else None))
    if (next_batch := next(batches, None)) is None:
        return
    # Forked, so that workers share the loaded encoder and do not run the caller's script again.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), partial(_exit_with_parent, os.getpid()))
    pending: deque[tuple[Future[EncodedBatch], int]] = deque()  # Each with its size.
    try:
        for batch in chain([next_batch], batches):
            pending.append((pool.submit(encode, batch), sum(size_of(item) for _, item in batch)))
            while len(pending) > 2 * workers or sum(size for _, size in pending) > _MAX_PENDING_CHARACTERS:
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(cancel_futures=True)


class _TextPacker:
    """Packs raw text into examples of full length."""

    def __init__(self, writer: DatasetWriter, length: int) -> None:
        self._writer = writer
        self._length = length
        self._buffer = array("i")
        self._last_written = array("i")  # At most one token.
        self._origin = Origin(0, 0)  # Of the buffer's first token.

    def _write(self, ids: "array[int]") -> None:
        self._writer.add(self._origin, [[MaskedIds(ids, b"\0" + b"\1" * (len(ids) - 1))]])
        self._last_written = ids[-1:]

    def add(self, text: EncodedText) -> None:
        if not self._buffer:
            self._origin = text.origin
        self._buffer += text.ids
        end = len(self._buffer) - len(self._buffer) % self._length
        for start in range(0, end, self._length):
            self._write(self._buffer[start : start + self._length])
            self._origin = text.origin
        del self._buffer[:end]

    def flush(self) -> None:
        # A last token alone would have nothing to be predicted from, so it keeps the one before it.
        ids = self._last_written + self._buffer if len(self._buffer) == 1 else self._buffer
        if len(ids) > 1:
            self._write(ids)
        del self._buffer[:], self._last_written[:]


def build_dataset(folder: Path, reader: DataReader, tokenizer: TokenizerFiles) -> None:
    """Tokenize all that the reader yields into a folder, and count in `reader.stats`."""
    _load_encoder(tokenizer, reader.settings)  # A tokenizer that cannot be loaded is reported before the data.
    with ExitStack() as open_files:
        writer = DatasetWriter(folder, open_files)
        packer = _TextPacker(writer, reader.settings.max_length)
        for batch in _map_batches(partial(_encode, tokenizer, reader.settings), _batches(reader)):
            reader.stats.merge(batch.stats)
            reader.stats.add_problems(*(f"{origin.describe(reader.files)}: {why}." for origin, why in batch.problems))
            for item in batch.items:
                if isinstance(item, EncodedChat):
                    writer.add(item.origin, item.examples, item.extra)
                    continue
                writer.add_document(item.ids)
                packer.add(item)
                if item.is_last and reader.settings.kind != "text":  # Only pretraining packs documents together.
                    packer.flush()
        packer.flush()
