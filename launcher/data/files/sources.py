"""From the config's data keys to files, and which of them are accessible from this machine."""

from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path

from launcher.data.files.listing import Listing, OutOfReach, list_local, split_key
from launcher.data.files.remote import list_hub, list_s3
from launcher.recipe.schema import Config
from launcher.recipe.schema.data import HUB, is_hub_id
from launcher.recipe.schema.recipe import ResolvedEvaluation
from launcher.support.errors import Refusal
from launcher.support.store import is_s3

TRAINING_SPLITS = ("train", "val")
MAX_DOWNLOAD_BYTES = 256 * 2**20  # To a machine that only submits the job.


class TooLargeToDownload(OutOfReach):
    """Remote data that counts by its path in a run's identity, at the launch and in the job alike."""


def is_remote(source: str) -> bool:
    return is_s3(source) or source.startswith(HUB) or is_hub_id(source)


def local_files(source: str, split: str) -> list[Path] | None:
    """Return a source's files in reading order, for a backend to stage. None if they are not on this machine."""
    try:
        return None if is_remote(source) else [file.fetch() for file in list_local(source, split).files]
    except OutOfReach:
        return None


def sources_of(config: Config, split: str) -> list[str]:
    """Return the paths, globs and URIs that the config gives for a split."""
    given = attrgetter(split_key(split))(config) or []
    if not given and split in ("train", "evaluation.data"):
        demo = " To try a model on the demo's data, add recipes=demo." if split == "train" else ""
        raise Refusal(f"{split_key(split)}: required. Add {split_key(split)}=FILE.{demo}")
    return [given] if isinstance(given, str) else given


def remote_sources(config: Config, splits: Sequence[str]) -> list[str]:
    return [source for split in splits for source in sources_of(config, split) if is_remote(source)]


def evaluated_splits(config: Config) -> list[str]:
    """Return the split that the job evaluates on, if any, and then the base model's saved answers, if any."""
    evaluation = ResolvedEvaluation(config.recipes)
    if not evaluation.data_key:
        return []
    split = evaluation.data_key.removeprefix("data.")
    return [split, "evaluation.base_answers"] if evaluation.settings.base_answers else [split]


def job_splits(config: Config) -> Sequence[str]:
    """Return the splits that decide the job's result, and so its identity."""
    technique = config.recipes.technique
    if technique.job_kind == "evaluate":
        return evaluated_splits(config)
    if extra_data := technique.compute_profile().extra_data:
        return (*TRAINING_SPLITS, extra_data.key)
    return () if technique.data_kind == "none" else TRAINING_SPLITS


def list_source(source: str, split: str, config: Config) -> Listing:
    if is_s3(source):
        return list_s3(source, split)
    return list_hub(source, split, config) if is_remote(source) else list_local(source, split)


def list_files(config: Config, split: str) -> Listing:
    """List the files of all of a split's sources. Nothing is downloaded."""
    listing = Listing()
    for source in sources_of(config, split):
        try:
            part = list_source(source, split, config)
        except Refusal as refusal:
            raise type(refusal)(f"{split_key(split)}: {refusal}") from refusal
        listing.files += part.files
        listing.skipped += part.skipped
        listing.files_per_source.append(len(part.files))
    return listing


def fetch_splits(config: Config, splits: Sequence[str]) -> list[Listing]:
    """List each split and download its files. Raises OutOfReach if this machine cannot or should not do that."""
    key = split_key(splits[0])
    if config.dry_run and not attrgetter(key)(config):  # So that a shipped recipe can be previewed as it is.
        raise OutOfReach(f"None is given, and a launch will need {key}.")
    remote = remote_sources(config, splits)
    if remote and config.dry_run:
        raise OutOfReach(f"A dry run does not open {remote[0]}.")
    listings = [list_files(config, split) for split in splits]
    if remote and config.cluster.type != "local" and sum(each.size_bytes for each in listings) > MAX_DOWNLOAD_BYTES:
        raise TooLargeToDownload(f"{remote[0]} is too large to download here.")
    for listing in listings:
        for file in listing.files:
            file.fetch()
    return listings
