"""Load a technique's `extra_data`: general text that each step reads beside its training examples."""

import logging
from dataclasses import replace

from launcher.data.dataset.splits import Split, SplitLoader
from launcher.data.examples import Dataset
from launcher.data.files.listing import Listing, split_key
from launcher.data.formats.settings import ReadSettings
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.recipe.schema import Config
from launcher.recipe.schema.data import Columns
from launcher.support.errors import Refusal

logger = logging.getLogger(__name__)


def extra_data_loader(config: Config, listing: Listing) -> SplitLoader:
    """Return a loader that reads the files as `technique=pretrain` would, with none of the training data's settings."""
    extra_data = config.recipes.technique.compute_profile().extra_data
    assert extra_data
    settings = replace(
        ReadSettings.of(config, extra_data.key, len(listing.files)),
        kind="text",
        columns=Columns(),
        ignore_columns=(),
        system_prompt=None,
        encoding=None,
        max_length=min(extra_data.max_length, config.recipes.data.max_length),
    )
    return SplitLoader(config, extra_data.key, listing, settings)


def require_two_pieces(split: Split) -> None:
    if len(split.examples) < 2:
        raise Refusal(f"{split_key(split.name)} is too short to hold out a part for validation. Give more text.")


def load_extra_data(config: Config, listing: Listing, *, log_report: bool) -> Dataset:
    split = extra_data_loader(config, listing).load(TokenizerFiles.of(config))
    require_two_pieces(split)
    if log_report:
        key = split_key(split.name)
        logger.info("%s: %s pieces, %s tokens", key, f"{len(split.examples):,}", f"{split.examples.lengths.sum():,}")
        for note in split.notes:
            logger.info("%s: %s", key, note.message)
    return split.examples
