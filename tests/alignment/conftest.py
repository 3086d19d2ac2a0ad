from functools import cache

import pytest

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
