"""A job's pictures as inputs: their check before a launch, their part in a run's identity, and the files to ship."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from launcher.data.files.image_search import may_have_images
from launcher.data.files.listing import DataFile, Listing, OutOfReach
from launcher.data.files.sources import MAX_DOWNLOAD_BYTES, TRAINING_SPLITS, fetch_splits, local_files, sources_of
from launcher.data.images.sources import is_local
from launcher.data.images.urls import without_secrets
from launcher.recipe.schema import Config
from launcher.recipe.schema.base import exists
from launcher.support.errors import Refusal

if TYPE_CHECKING:
    from launcher.data.dataset.image_scan import ImageScan

_MOUNT_DEPTH = 3  # The parts of a path such as /fsx/images.


def _scans(config: Config, split: str, listing: Listing) -> list["ImageScan"]:
    """Return the scans of a split as the job reads it. Text-only data has none, and imports nothing heavy."""
    data = config.recipes.data
    technique = config.recipes.technique
    if technique.data_kind == "text" or split.endswith("answers") or not listing.files:
        return []
    if (extra_data := technique.compute_profile().extra_data) and split == extra_data.key:
        return []
    if not (data.columns.images or any(may_have_images(file, data.encoding) for file in listing.files)):
        return []
    from launcher.data.dataset.splits import SplitLoader
    from launcher.data.prepare import evaluation_loaders

    if technique.job_kind == "train" and split in TRAINING_SPLITS:
        loaders = SplitLoader.of(config, split, listing).per_source()
    else:
        loaders = evaluation_loaders(config, listing)[:1]
    return [scan for loader in loaders if (scan := loader.images())]


def _accessible_scans(config: Config, splits: Sequence[str], listings: list[Listing]) -> list["ImageScan"]:
    """Return the splits' scans. Raises OutOfReach if only the job may, or can, open their pictures."""
    scans = [scan for split, listing in zip(splits, listings, strict=True) for scan in _scans(config, split, listing)]
    for scan in scans:
        if config.dry_run and (remote := next((each for each in scan.locations if not is_local(each)), None)):
            raise OutOfReach(f"A dry run does not open {without_secrets(remote)}.")
        if config.cluster.type != "local" and (folder := _folder_elsewhere(scan, config.recipes.data.image_folder)):
            raise OutOfReach(f"{scan.files[0].name} has pictures in {folder}, which is not on this machine.")
    return scans


def _folder_elsewhere(scan: "ImageScan", image_folder: str | None) -> str | None:
    """Return a folder of pictures that may be only on the cluster. A picture that its folder lacks is a mistake."""
    for reference, location in zip(scan.references, scan.locations, strict=True):
        if is_local(location) and not exists(location):
            is_relative = not reference.source.startswith(("/", "~", "file://"))
            folder = image_folder if is_relative else str(Path(*Path(location).parent.parts[:_MOUNT_DEPTH]))
            return folder if folder and not exists(folder) else None
    return None


def image_fingerprints(config: Config, splits: Sequence[str], listings: list[Listing]) -> list[str]:
    """Hash the pictures outside the data files. Those inside count as part of their file."""
    return [scan.fingerprint for scan in _accessible_scans(config, splits, listings) if scan.references]


def check_images(config: Config, splits: Sequence[str], listings: list[Listing]) -> None:
    """Refuse a missing or broken picture anywhere in the data, also past the sample that a launch tokenizes."""
    scans = _accessible_scans(config, splits, listings)
    if sum(scan.s3_bytes for scan in scans) > MAX_DOWNLOAD_BYTES and config.cluster.type != "local":
        raise OutOfReach("Its pictures on S3 exist, and are too large to download here.")
    for scan in scans:
        scan.add_all()


def _listing_here(config: Config, split: str) -> Listing:
    """List a split, or only its local files if it has others that this machine does not open."""
    try:
        return fetch_splits(config, [split])[0]
    except OutOfReach:
        paths = (path for source in sources_of(config, split) for path in local_files(source, split) or [])
        return Listing(list(map(DataFile.local, paths)))


def local_images(config: Config, split: str) -> dict[Path, dict[str, Path]]:
    """Return, for each data file of a split, its pictures on this machine, by the source that it gives for each."""
    found: dict[Path, dict[str, Path]] = {}
    with suppress(Refusal):  # The check of the data reports it.
        for scan in _scans(config, split, _listing_here(config, split)):
            for (source, origin), location in zip(scan.references, scan.locations, strict=True):
                if is_local(location) and exists(location):
                    found.setdefault(Path(scan.files[origin.file].name), {})[source] = Path(location)
    return found
