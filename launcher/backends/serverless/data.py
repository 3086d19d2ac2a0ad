"""Convert data in any format that we read to the JSON Lines that the service reads."""

import json
from dataclasses import replace
from typing import Any

from launcher.data.files.limits import BadRecord
from launcher.data.files.sources import list_files, sources_of
from launcher.data.formats.conversations import Conversation
from launcher.data.formats.items import TextChunk
from launcher.data.formats.messages import without_loss_masks
from launcher.data.formats.prompts import Prompt
from launcher.data.formats.reader import DataReader
from launcher.data.formats.settings import ReadSettings
from launcher.data.formats.token_ids import TokenizedRecord
from launcher.recipe.schema import Config
from launcher.recipe.schema.data import is_pattern
from launcher.support.errors import Refusal
from launcher.support.store import is_s3

_PASSED_TO_REWARDS = ("data_source", "ability", "extra_info")


def usable_s3_uri(config: Config, split: str) -> str | None:
    """Return the split's URI if the service can read it as it is: one S3 location, and no change to its records."""
    data = config.recipes.data
    sources = sources_of(config, split)
    changes_records = data.limit or data.system_prompt or data.encoding or data.columns.model_dump(exclude_none=True)
    if len(sources) != 1 or changes_records:
        return None
    return sources[0] if is_s3(sources[0]) and not is_pattern(sources[0]) else None


def _service_record(item: Conversation | Prompt, technique: str) -> dict[str, Any]:
    record: dict[str, Any] = {"tools": item.tools} if item.tools else {}
    if isinstance(item, Prompt):
        truth = "" if item.ground_truth is None else item.ground_truth
        text = truth if isinstance(truth, str) else json.dumps(truth, ensure_ascii=False, default=str)
        reward = {"style": "llmj" if technique == "rlaif" else "rule", "ground_truth": text}
        kept = {name: value for name, value in item.columns.items() if name in _PASSED_TO_REWARDS}
        return {"data_source": "customized", **kept, "prompt": item.turns, "reward_model": reward, **record}
    if item.rejected is not None:
        return {"chosen": without_loss_masks(item.turns), "rejected": without_loss_masks(item.rejected), **record}
    return {"messages": without_loss_masks(item.turns), **record}


def _with_bare_number(prompt: Prompt) -> Prompt:
    """Cut a GSM8K answer down to its number. The service's reward compares the whole text."""
    if not isinstance(prompt.ground_truth, str) or "####" not in prompt.ground_truth:
        return prompt
    number = prompt.ground_truth.rpartition("####")[2].strip().replace(",", "")
    return replace(prompt, ground_truth=number)


def _refuse_image(*_: object) -> str:
    raise BadRecord("pictures are not supported with cluster=serverless. Use cluster=sm_jobs")


def convert_split(config: Config, split: str, *, preset_reward: str | None) -> str:
    files = list_files(config, split).files
    technique = config.recipes.technique.name
    lines = []
    reader = DataReader(files, ReadSettings.of(config, split, len(files)), add_image=_refuse_image)
    for origin, item in reader:
        if isinstance(item, TextChunk | TokenizedRecord):
            raise Refusal(f"{origin.describe(files)}: the service trains on conversations, not on raw text or tokens.")
        if item.template_kwargs:
            raise Refusal(f"{origin.describe(files)}: the service takes no chat_template_kwargs. Remove them.")
        if isinstance(item, Prompt) and preset_reward:
            item = _with_bare_number(item)
        elif technique == "sft" and without_loss_masks(item.turns) != item.turns:
            reader.stats.note("The service has no way to leave an assistant's turn untrained", origin)
        lines.append(json.dumps(_service_record(item, technique), ensure_ascii=False, default=str) + "\n")
    reader.stats.require_no_problems()
    reader.stats.require_nothing_left_out(files)
    if not lines:
        raise Refusal(f"recipes.data.{split}: {files[0].name} has no records.")
    reader.stats.log_notes(files)
    return "".join(lines)
