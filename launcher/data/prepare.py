"""From a config to tokenised examples."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from launcher.data.chat import load_chat_format
from launcher.data.examples import Example, ExampleSet, Tokens
from launcher.recipe.schema import Config
from launcher.support.shipped import COLLECTION


class _Listed(list[Example]):
    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.array([len(example.sequences[0].ids) for example in self], dtype=np.int64)

    @property
    def trained_counts(self) -> NDArray[np.int64]:
        return np.array([example.sequences[0].trained.sum() for example in self], dtype=np.int64)


@dataclass(frozen=True)
class PreparedData:
    train: ExampleSet
    val: ExampleSet | None


def _turns(value: Any, role: str) -> Any:
    return [{"role": role, "content": value}] if isinstance(value, str) else value


def _read(source: Any, tokenizer: Any, limit: int | None) -> _Listed:
    path = COLLECTION / "data" / "demo.jsonl" if source == "builtin:demo" else Path(source)
    examples = _Listed()
    for number, line in enumerate(path.read_text().splitlines()[:limit], 1):
        record = json.loads(line)
        turns = record.get("messages") or _turns(record["prompt"], "user") + _turns(record["completion"], "assistant")
        spans = []
        for index, turn in enumerate(turns):
            if turn["role"] == "assistant":
                prompt = tokenizer.apply_chat_template(turns[:index], tokenize=False, add_generation_prompt=True)
                text = tokenizer.apply_chat_template(turns[: index + 1], tokenize=False).rstrip()
                spans.append((len(prompt), len(text)))
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        trained = [any(start < last <= end for start, end in spans) for _, last in encoded["offset_mapping"]]
        tokens = Tokens(np.array(encoded["input_ids"], dtype=np.int32), np.array(trained))
        examples.append(Example((tokens,), f"{path}, line {number}"))
    return examples


def prepare(config: Config) -> PreparedData:
    data, tokenizer = config.recipes.data, load_chat_format(config).tokenizer
    train = _read(data.train, tokenizer, data.limit)
    if data.val_fraction:
        order = np.random.default_rng(config.recipes.run.seed).permutation(len(train))
        held = max(1, round(data.val_fraction * len(train)))
        return PreparedData(*(_Listed(train[i] for i in sorted(part)) for part in (order[held:], order[:held])))
    return PreparedData(train, _read(data.val, tokenizer, None) if data.val else None)
