"""An evaluation's data: prompts for the model to answer, full examples for perplexity, or answers saved earlier."""

import hashlib
import re
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from launcher.data.cache import stable_hash
from launcher.data.dataset.report import DataReport
from launcher.data.dataset.splits import Split
from launcher.data.examples import image_table
from launcher.data.files.sources import list_files
from launcher.data.formats.prompts import Prompt
from launcher.data.formats.reader import DataReader
from launcher.data.formats.settings import ReadSettings
from launcher.data.formats.stats import NoteKind
from launcher.data.formats.values import normalize_keys
from launcher.data.held_out import config_of_holding_run, held_out_part
from launcher.data.images.sources import ImageSource
from launcher.data.prepare import evaluation_loaders, examine
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.recipe.schema import Config
from launcher.recipe.schema.recipe import ResolvedEvaluation
from launcher.support.errors import Refusal

# Ours, that of SageMaker's inference_only task, and Bedrock's.
_ANSWER_COLUMNS = ("prediction", "inference", "modelresponses")
_IRRELEVANT_NOTES = (NoteKind.TRAINING_ONLY, NoteKind.UNUSED_COLUMNS, NoteKind.DETECTED, NoteKind.REFUSES_NEW_RUN)


def sample_indices(count: int, sample: int | None, seed: int) -> list[int]:
    """Draw `sample` of `count` indices, and sort them. A larger sample contains every smaller one."""
    return sorted(np.random.RandomState(seed).permutation(count)[:sample].tolist())


def evaluation_warnings(splits: list[Split]) -> list[str]:
    notes = (note for split in splits for note in replace(split, name="val").notes)  # These are not trained on.
    return list(dict.fromkeys(note.message for note in notes if note.kind not in _IRRELEVANT_NOTES))


@dataclass(frozen=True)
class EvaluationData:
    """An evaluation's tokenized data. A part that no metric needs is None."""

    prompts: Split | None
    full_examples: Split | None
    warnings: list[str]

    @property
    def has_images(self) -> bool:
        return any(len(image_table(split.examples)) for split in (self.prompts, self.full_examples) if split)

    @classmethod
    def of(cls, config: Config) -> "EvaluationData":
        follows_training = config.recipes.technique.job_kind != "evaluate"
        prompts = full_examples = None
        for loader in evaluation_loaders(config):
            split = loader.load(TokenizerFiles.of(config))
            if follows_training and loader.name == "train":
                split = held_out_part(loader, split, config)
            elif config.recipes.evaluation.held_out_by and loader.name == "train":
                split = held_out_part(loader, split, config_of_holding_run(config))
            if loader.settings.kind == "prompts":
                prompts = split
            else:
                full_examples = split
        warnings = evaluation_warnings([split for split in (prompts, full_examples) if split])
        if full_examples and follows_training:
            seen = DataReport(examine(config).train, full_examples).overlap(by_prompt=True)
            if seen:
                warnings.append(f"{seen:,} of the examples have a prompt that was trained on, which inflates scores.")
        return cls(prompts, full_examples, warnings)


class SavedAnswer(NamedTuple):
    """An answer that was generated earlier, here or elsewhere, for an evaluation that loads no model."""

    origin: str
    prompt: Prompt
    text: str


def _answer_text(columns: dict[str, Any], origin: str) -> str:
    fields = normalize_keys(columns)
    answer = next((fields[name] for name in _ANSWER_COLUMNS if fields.get(name) is not None), None)
    if isinstance(answer, list) and len(answer) == 1 and isinstance(answer[0], dict):
        answer = answer[0].get("response")
    if not isinstance(answer, str | int | float):
        raise Refusal(f"{origin}: the model's answer should be the text in a column named prediction.")
    return str(answer)


def _unread_image(source: ImageSource, _: object) -> str:
    """Stand for a picture's digest. Unless a judge sees them, the pictures of saved answers need not be here."""
    if isinstance(source, str) and re.fullmatch("[0-9a-f]{64}", name := PurePath(source).name):  # One in a cache.
        return name
    return hashlib.sha256(source if isinstance(source, bytes) else source.encode(errors="replace")).hexdigest()


def _read_answers(config: Config, split: str) -> list[SavedAnswer]:
    files = list_files(config, split).files
    judge = ResolvedEvaluation(config.recipes).judge
    settings = ReadSettings.for_evaluation(config, split, len(files), prompts=True)
    reader = DataReader(files, settings, add_image=None if judge and judge.send_images else _unread_image)
    answers = []
    for origin, prompt in reader:
        assert isinstance(prompt, Prompt)
        text = _answer_text(prompt.columns, origin.describe(files))
        if isinstance(original := prompt.columns.get("columns"), dict):  # Our predictions keep the record's here.
            prompt = replace(prompt, columns=original)
        answers.append(SavedAnswer(origin.describe(files), prompt, text))
    reader.require_valid(split)
    return answers


def load_saved_answers(config: Config) -> tuple[list[SavedAnswer], list[str] | None]:
    """Return the model's answers, and the base model's to the same prompts in the same order."""
    answers = _read_answers(config, "evaluation.answers")
    if not config.recipes.evaluation.base_answers:
        return answers, None
    by_prompt: dict[str, deque[str]] = defaultdict(deque)
    for answer in _read_answers(config, "evaluation.base_answers"):
        by_prompt[stable_hash(answer.prompt.turns)].append(answer.text)
    base_texts = []
    for answer in answers:
        if not (texts := by_prompt[stable_hash(answer.prompt.turns)]):
            raise Refusal(
                f"recipes.evaluation.base_answers has no answer to the prompt at {answer.origin}. "
                "Both files need the same prompts, in any order."
            )
        base_texts.append(texts.popleft())
    return answers, base_texts
