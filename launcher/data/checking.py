"""The check before launch, for data within reach: all of a small set, and a sample of a large one."""

import logging
from collections import deque
from pathlib import Path
from tempfile import TemporaryDirectory

from launcher.data.examples import DataProfile
from launcher.data.prepare import report_on
from launcher.data.report import DataReport
from launcher.data.sources import Listing, OutOfReach
from launcher.data.splits import Split, SplitSource
from launcher.data.tokenizer import TokenizerFiles
from launcher.recipe.schema import Config
from launcher.support.errors import Refusal

logger = logging.getLogger(__name__)

SAMPLE_BYTES = 2 * 2**20
_CHECKED_WHOLE_SAMPLES = 4  # A set of up to this many times a sample's size is tokenised whole, and cached.


def _check_records(source: SplitSource) -> None:
    reader = source.sampler(SAMPLE_BYTES * _CHECKED_WHOLE_SAMPLES)
    deque(reader, maxlen=0)
    reader.findings.require_no_problems()
    if not reader.findings.records:
        raise Refusal(f"recipes.data.{source.name}: {reader.files[0].name} has no records.")
    for note in reader.findings.described_notes(reader.files):
        logger.warning("%s", note)


def _whole_or_sample(source: SplitSource, tokenizer: TokenizerFiles, scratch: Path) -> Split:
    if source.listing.size_bytes <= SAMPLE_BYTES * _CHECKED_WHOLE_SAMPLES or source.cache_entry(tokenizer).is_dir():
        return source.whole(tokenizer)
    scratch.mkdir()
    return source.sample(tokenizer, SAMPLE_BYTES, scratch)


def _profile(report: DataReport, max_length: int) -> DataProfile:
    seen, share = DataProfile.of(report.train.examples), report.train.share_read
    if share == 1:
        return seen
    examples, tokens, trained = (round(count / share) for count in (seen.examples, seen.tokens, seen.trained_tokens))
    return DataProfile(examples, tokens, trained, max_length * len(report.train.examples[0].sequences))


def check(config: Config, listings: list[Listing], *, starts_here: bool) -> DataProfile | None:
    names = ("train", "val")
    sources = [SplitSource.of(config, name, part) for name, part in zip(names, listings, strict=True) if part.files]
    try:
        tokenizer = TokenizerFiles.of(config)
        with TemporaryDirectory() as scratch:
            splits = [_whole_or_sample(source, tokenizer, Path(scratch) / source.name) for source in sources]
            report = report_on(splits, config)
            if not starts_here:
                report.log()
            return _profile(report, config.recipes.data.max_length)
    except OutOfReach as why:
        if starts_here:
            raise
        for source in sources:
            _check_records(source)
        logger.warning("Records were checked, but not their lengths or masks; the job does that first. %s", why)
        return None
