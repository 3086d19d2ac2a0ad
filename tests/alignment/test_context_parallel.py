"""DPO and GRPO on ranks that divide each micro-batch's tokens give the run of one process."""

import pytest

from tests.alignment.records import pairs
from tests.alignment.support import assert_same_run, mine
from tests.support.helpers import write_jsonl
from tests.training.harness import train
from tests.training.marks import full

pytestmark = pytest.mark.slow


def train_divided(path, overrides, degree, strategy, processes):
    parallelism = [f"recipes.trainer.context_parallel={degree}", f"recipes.trainer.strategy={strategy}"]
    run = train(path, [*overrides, *parallelism], processes).succeeded()
    assert f"context parallelism over {degree} ranks" in run.log
    return run


@pytest.fixture(scope="module")
def dpo(tiny, tmp_path_factory):
    return [
        *tiny,
        "technique=dpo",
        f"recipes.data.train={write_jsonl(tmp_path_factory.mktemp('pairs') / 'pairs.jsonl', pairs(20))}",
        "recipes.data.val_fraction=0.25",
        "recipes.technique.sft_weight=0.1",
        "recipes.training.learning_rate=2e-3",
        "recipes.training.global_batch_size=5",
        "recipes.training.micro_batch_tokens=250",
        "recipes.training.max_steps=3",
    ]


@pytest.mark.parametrize(
    ("tuning", "degree", "strategy", "processes"),
    [("lora", 2, "ddp", 2), full("full", 4, "fsdp", 4), full("full", 2, "fsdp", 4), full("lora", 4, "ddp", 4)],
)
def test_dpo(dpo, finished, tmp_path, tuning, degree, strategy, processes):
    overrides = [*dpo, f"tuning={tuning}"]
    run = train_divided(tmp_path / "run", overrides, degree, strategy, processes)
    assert_same_run(run, finished(*overrides), "margin", "accuracy", "chosen_reward", "val_margin")


@pytest.mark.parametrize(
    ("tuning", "degree", "strategy", "processes"),
    [("full", 2, "fsdp", 2), full("lora", 4, "ddp", 4), full("lora", 2, "fsdp", 4), full("full", 4, "fsdp", 4)],
)
def test_grpo(grpo, finished, tmp_path, tuning, degree, strategy, processes):
    settings = {
        "rewards": f"[{mine('letters')},{mine('token_sum')}]",
        "beta": 0.1,
        "temperature": 0.8,
        "updates_per_step": 2,
        "importance_correction": "sequence_truncate",
    }
    technique = ["technique=rlvr", *(f"recipes.technique.{key}={value}" for key, value in settings.items())]
    overrides = [*grpo, *technique, f"tuning={tuning}", "recipes.training.max_steps=2"]
    run = train_divided(tmp_path / "run", overrides, degree, strategy, processes)
    assert_same_run(run, finished(*overrides), "reward", "kl", "clipped", "importance_weight")
