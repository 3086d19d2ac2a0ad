"""The part of `preflight` that reads the data: all of a small dataset, and a sample of a large one."""

import logging
from collections import deque
from dataclasses import replace
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from launcher.data.cache import is_intact
from launcher.data.dataset.splits import Split, SplitLoader
from launcher.data.evaluation import evaluation_warnings, load_saved_answers
from launcher.data.examples import DataProfile
from launcher.data.extra_data import extra_data_loader
from launcher.data.files.listing import Listing, OutOfReach
from launcher.data.files.records import is_larger_than
from launcher.data.files.sources import TRAINING_SPLITS
from launcher.data.held_out import config_of_holding_run
from launcher.data.prepare import evaluation_loaders, make_report
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.recipe.schema import Config

logger = logging.getLogger(__name__)

SAMPLE_BYTES = 2 * 2**20
MAX_BYTES_CHECKED_IN_FULL = 4 * SAMPLE_BYTES  # Such a dataset is also cached for the job.


def _check_records(loader: SplitLoader) -> None:
    reader = loader.sample_reader(MAX_BYTES_CHECKED_IN_FULL)
    deque(reader, maxlen=0)
    reader.require_valid(loader.name)
    reader.stats.log_notes(reader.files)


def _load_or_sample(loader: SplitLoader, tokenizer: TokenizerFiles, scratch: str) -> Split:
    if len(sources := loader.per_source()) > 1:
        return Split.concatenate([_load_or_sample(source, tokenizer, scratch) for source in sources])
    if is_larger_than(loader.listing.files, MAX_BYTES_CHECKED_IN_FULL) and not is_intact(loader.cache_entry(tokenizer)):
        return loader.load_sample(tokenizer, SAMPLE_BYTES, Path(mkdtemp(dir=scratch)))
    return loader.load(tokenizer)


def _tokenize(loaders: list[SplitLoader], scratch: str, *, starts_here: bool) -> list[Split]:
    """Tokenize each split or a sample of it. If the tokenizer is not accessible, check the records and return []."""
    try:
        tokenizer = TokenizerFiles.of(loaders[0].config)
        return [_load_or_sample(loader, tokenizer, scratch) for loader in loaders]
    except OutOfReach as error:
        if starts_here:
            raise
        for loader in loaders:
            for source in loader.per_source():
                _check_records(source)
        logger.warning("Records were checked, but not their lengths or masks; the job does that first. %s", error)
        return []


def _profile(split: Split, max_length: int) -> DataProfile:
    """Return a split's profile. That of a sample is scaled to all of the data."""
    profile = DataProfile.of(split.examples)
    if split.fraction_read == 1:
        return profile
    if images := profile.images:
        counts = ("count", "distinct", "tokens", "examples")
        images = replace(images, **{name: round(getattr(images, name) / split.fraction_read) for name in counts})
    return replace(
        profile,
        images=images,
        examples=round(profile.examples / split.fraction_read),
        tokens=round(profile.tokens / split.fraction_read),
        trained_tokens=round(profile.trained_tokens / split.fraction_read),
        longest=max_length * len(split.examples[0].sequences),
    )


def check_training_data(
    config: Config, listings: list[Listing], *, starts_here: bool, is_new_run: bool
) -> DataProfile | None:
    """Check the training and the validation data, and return the profile of the first."""
    named = zip(TRAINING_SPLITS, listings, strict=False)
    loaders = [SplitLoader.of(config, name, listing) for name, listing in named if listing.files]
    extra_loaders = [extra_data_loader(config, listing) for listing in listings[len(TRAINING_SPLITS) :]]
    with TemporaryDirectory() as scratch:
        if not (splits := _tokenize([*loaders, *extra_loaders], scratch, starts_here=starts_here)):
            return None
        report = make_report(splits[: len(loaders)], config)
        if is_new_run:
            report.require_nothing_left_out()
        if not starts_here:
            report.log()
        profile = _profile(report.train, config.recipes.data.max_length)
        if not profile.images and report.train.fraction_read == 1:
            config.recipes.tuning.require_no_vision(config.recipes.model)
        return replace(profile, val_has_images=bool(report.val and len(report.val.examples.image_table)))


def check_evaluation_data(config: Config, listing: Listing, *, starts_here: bool) -> DataProfile | None:
    """Check an evaluation's data. The profile is of its prompts, or of its full examples if it has only perplexity."""
    if config.recipes.evaluation.answers:
        return DataProfile(len(load_saved_answers(config)[0]), tokens=0, trained_tokens=0, longest=0)
    with TemporaryDirectory() as scratch:
        if not (splits := _tokenize(evaluation_loaders(config, listing), scratch, starts_here=starts_here)):
            return None
        if not starts_here:
            for warning in evaluation_warnings(splits):
                logger.warning("Evaluation: %s", warning)
        profile = _profile(splits[0], config.recipes.data.max_length)
    if config.recipes.evaluation.held_out_by and splits[0].name == "train":
        fraction = config_of_holding_run(config).recipes.data.val_fraction
        counts = {name: ceil(getattr(profile, name) * fraction) for name in ("examples", "tokens", "trained_tokens")}
        return replace(profile, **counts)
    return profile
