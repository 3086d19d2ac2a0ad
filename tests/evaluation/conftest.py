from functools import cache

import pytest

from tests.evaluation.support import KEY, NEW_TOKENS
from tests.support.helpers import write_jsonl
from tests.training.harness import train


@pytest.fixture(scope="session")
def records():
    """Sorted by their answer, and of uneven length."""
    answers = ["it is low"] * 13 + ["high"] * 8
    return [{"question": f"{n}" + "?" * (n * 5 % 9), "answer": a, "level": n % 3} for n, a in enumerate(answers)]


@pytest.fixture(scope="session")
def data_file(records, tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("evaluated") / "questions.jsonl", records)


@pytest.fixture(scope="session")
def short():
    return [f"{KEY}.max_new_tokens={NEW_TOKENS}", f"{KEY}.batch_size=4"]


@pytest.fixture(scope="session")
def training(tiny_model, data_file, short):
    """A job that learns enough to answer some of the questions, and evaluates at its end."""
    return [
        f"recipes.model.name_or_path={tiny_model}",
        f"recipes.data.train={data_file}",
        "recipes.training.global_batch_size=21",
        "recipes.training.learning_rate=2e-2",
        "recipes.training.max_steps=20",
        f"{KEY}.data={data_file}",
        *short,
    ]


@pytest.fixture(scope="session")
def tuned(training, tmp_path_factory):
    return cache(
        lambda method: train(tmp_path_factory.mktemp(method) / "run", [*training, f"tuning={method}"]).succeeded()
    )


@pytest.fixture(scope="session")
def of_the_run(tuned, short):
    return lambda method="lora": ["technique=evaluate", f"model={tuned(method).folder.path}", *short]
