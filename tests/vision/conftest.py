from functools import cache

import pytest

from tests.support.helpers import write_jsonl
from tests.training.vision_models import mixed_chats, save_vision_model


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda name: save_vision_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def data_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    return write_jsonl(folder / "chats.jsonl", mixed_chats(folder))


@pytest.fixture
def job_for(tiny_job, folder_of, data_file):
    every_example = [f"recipes.data.train={data_file}", "recipes.training.global_batch_size=16"]
    settings = [*every_example, "recipes.training.max_steps=2", "recipes.data.val_fraction=0"]
    return lambda name, *more: [*tiny_job, *settings, f"recipes.model.name_or_path={folder_of(name)}", *more]
