"""Find all the pictures of some data files without tokenizing them, to check them, hash them and ship them."""

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from launcher.data.cache import cached_digest, code_version, content_hash, entry_path, get_or_build_checked, stable_hash
from launcher.data.files.image_search import may_have_images
from launcher.data.files.limits import BadRecord
from launcher.data.files.listing import DataFile, suffix_of
from launcher.data.formats.reader import DataReader
from launcher.data.formats.settings import ReadSettings
from launcher.data.formats.stats import DataStats, Origin
from launcher.data.images.sources import ImageReader, ImageSettings, ImageSource, is_local
from launcher.data.lookups import look_up
from launcher.support.errors import Refusal
from launcher.support.files import read_json, write_atomically, write_json

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
_SCAN_FILE = "images.json"
_THREADS = 8  # Each may hold a decoded picture.
_BATCH_PICTURES = 256
_MIN_PICTURES_ANNOUNCED = 1000


class ImageReference(NamedTuple):
    """A picture outside the data file, as its first record there names it."""

    source: str
    origin: Origin


def _scan(files: Sequence[DataFile], settings: ReadSettings, folder: Path) -> None:
    """Read all the records. Pictures inside them are checked at once, and the others are listed."""
    embedded = ImageReader(settings.images)
    first_lines: dict[tuple[int, str], int] = {}
    has_images = False

    def add_image(source: ImageSource, origin: Origin) -> str:
        nonlocal has_images
        has_images = True
        if isinstance(source, bytes):
            return embedded.add(source)
        first_lines.setdefault((origin.file, source), origin.line)
        return hashlib.sha256(source.encode(errors="replace")).hexdigest()

    reader = DataReader(files, settings, add_image=add_image)
    try:
        for _ in reader:
            pass
        reader.stats.require_no_problems()
    except Refusal:
        if has_images:  # Other data is checked as if it had not been scanned.
            raise
    references = [[source, file, line] for (file, source), line in first_lines.items()]
    write_json(folder / _SCAN_FILE, {"has_images": has_images, "references": references})


@dataclass(frozen=True)
class ImageScan:
    """The pictures of files that have some. Its methods refuse a bad one with its file and line."""

    files: Sequence[DataFile]
    references: list[ImageReference]
    reader: ImageReader

    @classmethod
    def of(cls, files: Sequence[DataFile], settings: ReadSettings) -> "ImageScan | None":
        """Return None for text-only data. The records are read once for each content of the files."""
        if settings.kind == "text":
            return None
        if not (settings.columns.images or any(may_have_images(file, settings.encoding) for file in files)):
            return None
        plain = replace(settings, max_length=0, overlong="", max_new_tokens=0, images=ImageSettings())
        contents = [(content_hash(file.fetch()), suffix_of(file.name)) for file in files]
        key = stable_hash(code_version(), contents, asdict(plain) | {"columns": settings.columns.model_dump()})

        def load() -> "ImageScan | None":
            folder = get_or_build_checked(entry_path("image-scans", key), lambda new: _scan(files, settings, new))
            saved = read_json(folder / _SCAN_FILE) or {}
            references = [ImageReference(source, Origin(file, line)) for source, file, line in saved["references"]]
            return cls(files, references, ImageReader(settings.images)) if saved["has_images"] else None

        return look_up((key, settings.images, *(file.name for file in files)), load)

    def _for_each(self, function: Callable[[str, str], Result], *, threads: bool = False) -> list[Result]:
        """Call a function with each picture's source and the name of its data file."""

        def attempt(reference: ImageReference) -> Result | BadRecord:
            try:
                return function(reference.source, self.files[reference.origin.file].name)
            except BadRecord as problem:
                return problem

        stats = DataStats()
        results = []
        with ThreadPoolExecutor(_THREADS) as pool:
            for start in range(0, len(self.references), _BATCH_PICTURES):
                batch = self.references[start : start + _BATCH_PICTURES]
                outcomes = pool.map(attempt, batch) if threads else map(attempt, batch)
                for reference, outcome in zip(batch, outcomes, strict=True):
                    if isinstance(outcome, BadRecord):
                        stats.add_problems(f"{reference.origin.describe(self.files)}: {outcome}.")
                    else:
                        results.append(outcome)
        stats.require_no_problems()
        return results

    @cached_property
    def locations(self) -> list[str]:
        """The full path, S3 URI or URL of each of `references`."""
        return self._for_each(self.reader.locate)

    @cached_property
    def s3_bytes(self) -> int:
        return sum(self._for_each(self.reader.s3_bytes))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the pictures' contents, whatever their paths. Those on S3 count by their ETags."""

        def compute() -> str:
            return stable_hash(self._for_each(self.reader.version, threads=True))

        if not all(is_local(each) and os.path.isfile(each) for each in self.locations):  # noqa: PTH113
            return compute()
        return cached_digest(stable_hash("images", self.locations), list(map(Path, self.locations)), compute)

    def add_all(self) -> None:
        """Check every picture, and put it into the cache. The same pictures are skipped next time."""
        done = entry_path("image-checks", self.fingerprint)
        if done.exists():
            return
        if len(self.references) >= _MIN_PICTURES_ANNOUNCED:
            logger.info("Checking %s pictures, once.", f"{len(self.references):,}")
        self._for_each(self.reader.add, threads=True)
        with suppress(OSError):
            write_atomically(done, "")
