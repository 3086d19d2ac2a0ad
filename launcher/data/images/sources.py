"""Read pictures from where a data file says they are: a path, S3, a URL, or the record itself."""

import hashlib
import os
import posixpath
import threading
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from launcher.data.cache import entry_path, stable_hash
from launcher.data.files.limits import BadRecord
from launcher.data.files.listing import OutOfReach
from launcher.data.files.remote import explain_s3_errors
from launcher.data.images.store import add_image, image_path
from launcher.data.images.urls import MAX_IMAGE_BYTES, TOO_MANY_BYTES, download, is_url, without_secrets
from launcher.recipe.schema import Config
from launcher.recipe.schema.base import exists
from launcher.recipe.schema.data import HUB
from launcher.support.errors import Refusal
from launcher.support.files import write_atomically
from launcher.support.store import S3Object, S3Store, is_s3, split_uri

ImageSource = str | bytes  # A path, an S3 URI or a URL, as the record has it. Or else the picture's file itself.
_SHIPPED_FOLDER = "_images"  # A listing of data files skips names that start with an underscore.


@dataclass(frozen=True)
class ImageSettings:
    """The keys of `recipes.data` that say how to find pictures."""

    folder: str | None = None
    allow_urls: bool = False

    @classmethod
    def of(cls, config: Config) -> "ImageSettings":
        return cls(config.recipes.data.image_folder, config.recipes.data.allow_image_urls)


def shipped_image_path(data_file: str, source: str) -> str:
    """Return where a backend puts a picture beside a data file that it ships. The data itself stays as it is."""
    folder, name = posixpath.split(data_file)
    hashed = hashlib.sha256(source.encode(errors="replace")).hexdigest()[:32]
    return posixpath.join(folder, _SHIPPED_FOLDER, name, hashed)


def is_local(location: str) -> bool:
    return not (is_s3(location) or is_url(location))


def _as_on_disk(path: str) -> str:
    """Return the spelling of a path that exists. Windows writes backslashes, and macOS decomposes accents."""
    if (path.isascii() and "\\" not in path) or exists(path):
        return path
    spellings = (unicodedata.normalize(form, path.replace("\\", "/")) for form in ("NFC", "NFD"))
    return next(filter(exists, spellings), path)


@contextmanager
def _naming(picture: str) -> Iterator[None]:
    try:
        yield
    except BadRecord as problem:
        raise BadRecord(f"{picture}: {problem}") from None


def _require_file(path: str) -> None:
    if not os.path.isfile(path):  # noqa: PTH113 - the text may be too long for a path.
        problem = "is not a file" if exists(path) else "does not exist"
        raise BadRecord(f"it {problem}. A relative path starts at the data file's folder, or at data.image_folder")
    if Path(path).stat().st_size > MAX_IMAGE_BYTES:
        raise BadRecord(TOO_MANY_BYTES)


def _add_once(key: object, read: Callable[[], bytes]) -> str:
    """Return the digest of a remote picture, and download it unless the cache has it under this key."""
    saved = entry_path("image-sources", stable_hash(key))
    with suppress(OSError, ValueError):
        if (digest := saved.read_text()).isalnum() and image_path(digest).is_file():
            return digest
    digest = add_image(read())
    with suppress(OSError):
        write_atomically(saved, digest)
    return digest


class ImageReader:
    """Finds pictures, and puts them into the cache. Threads may share it. A bad picture raises BadRecord."""

    def __init__(self, settings: ImageSettings) -> None:
        self._settings = settings
        self._digests: dict[str, str] = {}
        self._buckets: dict[str, S3Store] = {}
        self._s3_folders: dict[str, dict[str, S3Object]] = {}
        self._s3_lock = threading.Lock()

    def locate(self, source: str, data_file: str | None) -> str:
        """Return a picture's full path, S3 URI or URL. Without a data file, a path starts at the working directory."""
        if is_url(source) and not self._settings.allow_urls:
            raise BadRecord(
                f"the picture {without_secrets(source)} is a URL. To download such pictures, add "
                "recipes.data.allow_image_urls=true"
            )
        if not is_local(source):
            return source
        if data_file and os.path.isfile(shipped := shipped_image_path(data_file, source)):  # noqa: PTH113
            return shipped
        path = unquote(urlsplit(source).path) if source.startswith("file://") else source
        if "://" in path:
            raise BadRecord(f"a picture cannot be read from {path.partition('://')[0][:20]}://. Give a path or s3://")
        folder = self._settings.folder or posixpath.dirname(data_file or "")
        if path.startswith(("/", "~")):
            return _as_on_disk(os.path.expanduser(path))  # noqa: PTH111
        if folder.startswith(HUB):
            raise BadRecord(
                f"the picture {path[:200]} is beside a file on the hub, and only that file is downloaded. Get the "
                "pictures with `hf download`, and name their folder with recipes.data.image_folder"
            )
        if is_s3(folder):
            return "s3://" + posixpath.normpath(posixpath.join(folder.removeprefix("s3://"), path))
        return _as_on_disk(posixpath.join(folder, path))

    def _s3_object(self, uri: str) -> S3Object:
        """Look a picture up in a listing of its folder. One request then serves a thousand pictures."""
        bucket, key = split_uri(uri)
        folder = uri.rpartition("/")[0]
        with self._s3_lock:
            if bucket not in self._buckets:
                try:
                    self._buckets[bucket] = S3Store(f"s3://{bucket}")
                except Refusal as no_boto3:
                    raise OutOfReach(*no_boto3.problems) from no_boto3
            if folder not in self._s3_folders:
                with explain_s3_errors(uri):
                    listed = self._buckets[bucket].objects(key[: key.rfind("/") + 1], recursive=False)
                self._s3_folders[folder] = {each.name: each for each in listed}
        if not (found := self._s3_folders[folder].get(key)):
            raise BadRecord("it does not exist")
        if found.size > MAX_IMAGE_BYTES:
            raise BadRecord(TOO_MANY_BYTES)
        return found

    def _read_s3(self, uri: str) -> bytes:
        bucket, key = split_uri(uri)
        with explain_s3_errors(uri):
            return self._buckets[bucket].read(key)

    def _add(self, location: str) -> str:
        if is_url(location):
            return _add_once(location, lambda: download(location))
        if is_s3(location):
            return _add_once((location, self._s3_object(location).etag), lambda: self._read_s3(location))
        _require_file(location)
        try:
            return add_image(Path(location).read_bytes())
        except OSError as error:
            raise BadRecord(f"it cannot be read: {error.strerror or error}") from error

    def add(self, source: ImageSource, data_file: str | None = None) -> str:
        """Put a picture into the cache, and return its digest."""
        if isinstance(source, bytes):
            with _naming("a picture in the record"):
                return add_image(source)
        location = self.locate(source, data_file)
        if location not in self._digests:
            with _naming(f"the picture {without_secrets(location)}"):
                self._digests[location] = self._add(location)
        return self._digests[location]

    def version(self, source: str, data_file: str) -> str:
        """Return a text that changes with a picture's content. On S3 it is the ETag, which needs no download."""
        if not is_s3(location := self.locate(source, data_file)):
            return self.add(source, data_file)
        with _naming(f"the picture {location}"):
            return self._s3_object(location).etag

    def s3_bytes(self, source: str, data_file: str) -> int:
        """Return a picture's size if it is on S3, and otherwise 0."""
        location = self.locate(source, data_file)
        with _naming(f"the picture {location}"):
            return self._s3_object(location).size if is_s3(location) else 0
