"""What the launcher can learn of the data before a job starts. Out of reach, it costs no heavy import."""

import logging
from typing import TYPE_CHECKING

from launcher.data.cache import content_hash, key_of
from launcher.data.sources import Listing, OutOfReach, is_remote, list_files, sources_of
from launcher.recipe.schema import Config

if TYPE_CHECKING:
    from launcher.data.examples import DataProfile

logger = logging.getLogger(__name__)

# More than this is not downloaded to a machine that only submits the job.
_MOST_DOWNLOADED_BYTES = 256 * 2**20


def _fetched(config: Config) -> list[Listing]:
    """The files of train and of val, on this machine."""
    if config.dry_run and not config.recipes.data.train:  # So that a shipped recipe can be previewed as it is.
        raise OutOfReach("None is given, and a launch will need recipes.data.train.")
    splits = {name: sources_of(config, name) for name in ("train", "val")}
    remote = [source for sources in splits.values() for source in sources if is_remote(source)]
    if remote and config.dry_run:
        raise OutOfReach(f"A dry run does not open {remote[0]}.")
    listings = [list_files(config, name) for name in splits]
    if remote and config.cluster.type != "local" and sum(part.size_bytes for part in listings) > _MOST_DOWNLOADED_BYTES:
        raise OutOfReach(f"{remote[0]} is too large to download here.")
    for file in (file for listing in listings for file in listing.files):
        file.fetch()
    return listings


def fingerprint(config: Config) -> str | None:
    """A hash of the data's content, whatever its files are named. None where the data is out of reach."""
    if config.recipes.technique.name == "script":
        return None
    try:
        return key_of([[content_hash(file.fetch()) for file in listing.files] for listing in _fetched(config)])
    except OutOfReach:
        return None


def check_before_launch(config: Config, *, launching: bool = False) -> "DataProfile | None":
    """Refuse bad data. None where the data or the tokenizer is out of reach, so that the job checks first thing.

    With `launching`, a job for this machine is about to start. What is out of reach now is so for that job too, and is
    refused; and the job logs the findings itself.
    """
    if config.recipes.technique.name == "script":
        return None
    starts_here = launching and config.cluster.type == "local" and not config.dry_run
    try:
        listings = _fetched(config)
    except OutOfReach as why:
        if starts_here:
            raise
        logger.info("The data was not checked. %s", why)
        return None
    from launcher.data.checking import check

    return check(config, listings, starts_here=starts_here)
