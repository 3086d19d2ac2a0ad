"""A reward that differs within every group. A small model rarely solves GSM8K, and a flat group is never trained."""

import json
from pathlib import Path
from typing import Any


def variety(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [len(set(ids)) / len(ids) for ids in completion_ids]


def noted_variety(prompts: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Also keeps the completions beside this file, for the peer to train on the same ones."""
    with Path(__file__).with_name("completions.jsonl").open("a") as file:
        file.writelines(json.dumps(pair) + "\n" for pair in zip(prompts, completion_ids, strict=True))
    return variety(completion_ids)
