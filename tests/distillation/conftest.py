from functools import cache

import pytest

from tests.support import tiny
from tests.training.harness import train


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    """Wider and deeper than the student, and with a tied LM head."""
    settings = {"hidden_size": 48, "num_hidden_layers": 3, "tie_word_embeddings": True, "initializer_range": 0.2}
    return tiny.save_tiny_model(tmp_path_factory.mktemp("teacher"), **settings)


@pytest.fixture(scope="session")
def general_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "general.txt"
    path.write_text(" ".join(f"Sentence {number} is about something else." for number in range(40)))
    return path


@pytest.fixture(scope="session")
def jobs(tiny_job, teacher, general_text):
    """By name, jobs of six steps with validation, and with several micro-batches in each step."""
    training = ["epochs=2", "micro_batch_tokens=200", "val_at_start=true"]
    job = [*tiny_job, "recipes.data.val_fraction=0.25", *(f"recipes.training.{each}" for each in training)]
    distill = [*job, "technique=distill", f"recipes.technique.teacher={teacher}"]
    guard = [*job, "recipes.technique.kl_weight=2"]
    sampling = ["on_policy=true", "max_new_tokens=6", "group_size=2", "divergence=reverse_kl"]
    return {
        "sft": job,
        "distill": [*distill, "recipes.technique.cross_entropy_weight=0.5"],
        "on_policy": [*distill, *(f"recipes.technique.{each}" for each in sampling)],
        "guard": guard,
        "guard_on_text": [*guard, f"recipes.technique.kl_data={general_text}", "recipes.technique.kl_max_length=48"],
    }


@pytest.fixture(scope="session")
def alone(jobs, tmp_path_factory):
    """A job's run on one process, which the others are compared with."""
    return cache(lambda name, *extra: train(tmp_path_factory.mktemp(name) / "run", [*jobs[name], *extra]).succeeded())
