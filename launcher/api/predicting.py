"""Batch inference: add a run's answers to the records of a file."""

import json
import logging
from collections.abc import Callable
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import Any

from launcher.api.model_process import ModelProcess
from launcher.data.files.csv_reader import normalize_name
from launcher.data.files.writers import require_writable, write_records
from launcher.data.images.markers import MARKER
from launcher.data.images.sources import ImageSettings
from launcher.data.prediction_inputs import InputRow, list_inputs, read_inputs
from launcher.recipe.schema import Config
from launcher.runs.inference import Answer, ModelInput, Request, Sampling
from launcher.runs.progress import Progress, ProgressLine
from launcher.support.errors import Refusal

logger = logging.getLogger(__name__)

_COLUMN = "prediction"


def _model_inputs(rows: list[InputRow]) -> list[ModelInput]:
    """Return the prompts, the longest first: a batch then needs little padding, and a lack of memory shows early."""
    inputs = []
    for number, row in enumerate(rows):
        if isinstance(row.prompt, str):
            inputs.append(ModelInput(row.prompt, number))
        elif row.prompt:
            inputs.append(ModelInput(row.prompt.turns, number, row.prompt.tools, row.prompt.template_kwargs))
    pictures = {
        each.number: MARKER.findall(json.dumps(each.content, ensure_ascii=False, default=str)) for each in inputs
    }
    # A picture's questions stay together, so that they share its tokens.
    return sorted(
        inputs, key=lambda each: (-len(pictures[each.number]), pictures[each.number], -len(str(each.content)))
    )


def _free_column_name(rows: list[InputRow]) -> str:
    taken = {normalize_name(name) for row in rows for name in row.fields}
    if _COLUMN not in taken:
        return _COLUMN
    name = next(name for number in count(2) if (name := f"{_COLUMN}_{number}") not in taken)
    logger.warning("The input has a column named %s, so the answers are in %s.", _COLUMN, name)
    return name


def _report_problems(rows: list[InputRow], answers: list[Answer]) -> None:
    failed = [(row.origin, answer.problem) for row, answer in zip(rows, answers, strict=True) if answer.problem]
    if len(failed) == len(rows):
        raise Refusal("No record can be answered. The first is {}: {}.".format(*failed[0]))
    if failed:
        logger.warning("%d record(s) have no prediction. The first is %s: %s.", len(failed), *failed[0])
    if truncated := sum(answer.truncated for answer in answers):
        logger.warning("%d answer(s) were cut off. To avoid that, raise --max-new-tokens.", truncated)


def predict(
    config: Config,
    load_model: Callable[[], ModelProcess],
    source: str,
    output: Path,
    *,
    column: str | None,
    images: ImageSettings | None,
    data_summary: dict[str, Any],
    sampling: Sampling,
    batch_size: int,
    on_progress: Callable[[ProgressLine], None] | None,
) -> None:
    """Write each record of `source` with its answer. All that can be checked is, before the model is loaded."""
    if batch_size < 1:
        raise Refusal(f"batch_size must be at least 1, not {batch_size}.")
    files = list_inputs(config, source).files
    if output.exists() and any(output.samefile(file.fetch()) for file in files):
        raise Refusal(f"{output} is the input, and would be overwritten. Name another file.")
    require_writable(output)
    rows = read_inputs(config, files, column, data_summary, images)
    name = _free_column_name(rows)
    inputs = _model_inputs(rows)
    answers = [Answer(problem="its prompt is empty")] * len(rows)
    with closing(load_model()) as model:
        progress = Progress("Predicting", len(inputs), on_progress or (lambda line: logger.info("%s", line)))
        for start in range(0, len(inputs), batch_size):
            batch = inputs[start : start + batch_size]
            for given, answer in zip(batch, model.answer(Request(batch, sampling)), strict=True):
                answers[given.number] = answer
            progress.update(start + len(batch))
    _report_problems(rows, answers)
    texts = (None if answer.problem else answer.text for answer in answers)
    write_records(output, [row.fields | {name: text} for row, text in zip(rows, texts, strict=True)])
