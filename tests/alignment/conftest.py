from functools import cache

import pytest

from tests.alignment.records import questions
from tests.support.helpers import write_jsonl
from tests.training.harness import train


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """The run of one process with these overrides, made once."""
    return cache(lambda *overrides: train(tmp_path_factory.mktemp("finished") / "run", overrides).succeeded())


@pytest.fixture(scope="session")
def tiny(tiny_model):
    return [
        f"recipes.model.name_or_path={tiny_model}",
        "recipes.model.dtype=float32",
        "recipes.training.schedule=constant",
        "recipes.training.warmup_steps=0",
    ]


@pytest.fixture(scope="session")
def grpo(tiny, tmp_path_factory):
    """All that a short run needs but for the technique and its reward."""
    return [
        *tiny,
        f"recipes.data.train={write_jsonl(tmp_path_factory.mktemp('prompts') / 'prompts.jsonl', questions(12))}",
        "recipes.technique.max_new_tokens=8",
        "recipes.technique.group_size=4",
        "recipes.training.global_batch_size=3",
        "recipes.training.learning_rate=2e-3",
        "recipes.training.micro_batch_tokens=150",
    ]
