"""From a config to tokenized datasets, which are the same on every node, and to the chat format that they have."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.dataset.mixing import mix
from launcher.data.dataset.report import DataReport
from launcher.data.dataset.splits import Split, SplitLoader
from launcher.data.examples import Dataset, image_table
from launcher.data.extra_data import load_extra_data
from launcher.data.files.listing import Listing
from launcher.data.files.sources import TRAINING_SPLITS, evaluated_splits, list_files, sources_of
from launcher.data.formats.settings import ReadSettings
from launcher.data.formats.stats import DataStats, NoteKind
from launcher.data.tokenization.chat_template import ChatTemplate, load_template
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.data.tokenization.tokenizer_export import add_tokens
from launcher.recipe.schema import Config
from launcher.recipe.schema.recipe import ResolvedEvaluation
from launcher.recipe.schema.techniques.user_code import PERPLEXITY
from launcher.support.errors import Refusal


@dataclass(frozen=True)
class PreparedData:
    """A job's training and validation datasets."""

    train: Dataset
    val: Dataset | None
    extra: Dataset | None = None  # The technique's `extra_data`.

    @property
    def has_images(self) -> bool:
        return any(len(image_table(each)) for each in (self.train, self.val, self.extra) if each is not None)


def prepare(config: Config, *, log_report: bool = False, is_new_run: bool = False) -> PreparedData:
    """Return the job's datasets. Each node calls it before any process group exists, since it may take long."""
    report = examine(config)
    if is_new_run:
        report.require_nothing_left_out()
    if log_report:
        report.log()
    extra = None
    if extra_data := config.recipes.technique.compute_profile().extra_data:
        extra = load_extra_data(config, list_files(config, extra_data.key), log_report=log_report)
    return PreparedData(report.train.examples, report.val.examples if report.val else None, extra)


def examine(config: Config) -> DataReport:
    """Tokenize all of the data unless the cache has it, refuse it if it is bad, and return the report on it."""
    loaders = _job_loaders(config)
    tokenizer = TokenizerFiles.of(config)
    return make_report([loader.load(tokenizer) for loader in loaders], config)


def _job_loaders(config: Config) -> list[SplitLoader]:
    """Return a loader for the training data, and one for the validation data if it has files of its own."""
    technique = config.recipes.technique
    if technique.data_kind == "none":
        raise Refusal(f"technique={technique.name} reads no data; its script does.")
    if technique.job_kind == "evaluate":
        if not (loaders := evaluation_loaders(config)):
            raise Refusal("This evaluation tokenizes no data of yours: it has only benchmarks, or given answers.")
        return loaders[:1]
    names = [name for name in TRAINING_SPLITS if sources_of(config, name)]
    return [SplitLoader.of(config, name, list_files(config, name)) for name in names]


def evaluation_loaders(config: Config, listing: Listing | None = None) -> list[SplitLoader]:
    """Return loaders of the evaluation's files: as prompts, and then as full examples, if a metric needs each."""
    evaluation = ResolvedEvaluation(config.recipes)
    if not evaluation.data_key or evaluation.settings.answers:
        return []
    split = evaluated_splits(config)[0]
    listing = listing or list_files(config, split)
    loaders = []
    for prompts, is_needed in ((True, evaluation.needs_answers), (False, PERPLEXITY in evaluation.metrics)):
        if is_needed:
            settings = ReadSettings.for_evaluation(config, split, len(listing.files), prompts=prompts)
            loaders.append(SplitLoader(config, split, listing, settings))
    return loaders


def _held_out_groups(train: Split, config: Config) -> NDArray[np.bool_]:
    """Draw the groups that `val_fraction` holds out. Each weighted source gives its own fraction, and keeps one."""
    counts = [int(source.examples.column("group")[-1]) + 1 for source in train.sources or [train]]
    if max(counts) < 2:
        raise Refusal("recipes.data.val_fraction: there is only one example, so none can be held out. Set it to 0.")
    # Unlike the newer generators, RandomState promises the same numbers in every numpy release. Each source starts
    # from the same seed, so a source that is listed twice holds out the same examples.
    is_val = []
    for count in counts:
        val_count = min(count - 1, max(1, round(config.recipes.data.val_fraction * count)))
        is_val.append(np.random.RandomState(config.recipes.run.seed).permutation(count) < val_count)
    return np.concatenate(is_val)


def make_report(splits: list[Split], config: Config) -> DataReport:
    """Return the report on a job's splits, after holding out `val_fraction` and then mixing by `weights`."""
    train = splits[0]
    val = splits[1] if len(splits) > 1 else None
    if not val and config.recipes.data.val_fraction and config.recipes.technique.job_kind != "evaluate":
        # A conversation stays on one side, however many examples it became.
        is_val = _held_out_groups(train, config)[train.examples.column("group")]
        val = Split("val", Listing(train.listing.files), train.examples.where(is_val), DataStats(), train.fraction_read)
        train = replace(train, examples=train.examples.where(~is_val))
    image_max_tokens = config.recipes.data.image_max_tokens
    if config.recipes.technique.job_kind != "train" or config.recipes.model.adapter:  # It may be an earlier run's.
        image_max_tokens = None
    if not train.sources:
        return DataReport(train, val, image_max_tokens=image_max_tokens)
    mixed, sources = mix(train, config)
    return DataReport(mixed, val, sources, before_mixing=train, image_max_tokens=image_max_tokens)


@dataclass(frozen=True)
class ChatFormat:
    """What inference needs to build the prompts that training saw, and to stop where training did."""

    tokenizer: Any  # A transformers tokenizer, with its `chat_template` set.
    stop_token_ids: list[int]  # Those that training puts at the end of an assistant turn, then EOS.


def _needs_extension(template: ChatTemplate, config: Config) -> bool:
    """Tell whether the data has tools or a system turn that the model's own template has no place for."""
    if template.extended == template.source:
        return False
    try:
        return any(note.kind == NoteKind.EXTENDED_TEMPLATE for note in examine(config).train.stats.notes)
    except Refusal:  # The data is not accessible. The extended template renders everything else the same.
        return True


def load_chat_format(config: Config, *, with_images: bool = False) -> ChatFormat:
    from transformers import AutoTokenizer

    files = TokenizerFiles.of(config)
    template = load_template(files)
    tokenizer = AutoTokenizer.from_pretrained(files.folder, trust_remote_code=files.trust_remote_code)
    add_tokens(tokenizer, files.tokens_to_add)
    is_extended = _needs_extension(template, config)
    tokenizer.chat_template = template.extended if is_extended else template.given
    if with_images:  # A processor takes only one template.
        tokenizer.chat_template = template.taking_parts(template.extended if is_extended else template.source)
    return ChatFormat(tokenizer, template.stop_token_ids)
