"""What the tests of training on pictures share."""

from dataclasses import replace

import numpy as np
import pytest

from launcher.data.prepare import prepare
from launcher.planning.execution_plan import ExecutionPlan
from launcher.recipe.compose import load
from launcher.training.model.source import ModelSource
from tests.training.plain import runner_for
from tests.training.vision_models import MODELS

FSDP = "recipes.trainer.strategy=fsdp"
PLAN = ExecutionPlan("ddp", 1, "float32", 4096, False, cpu_offload=False, logit_chunk_tokens=16, share_prefixes=True)


def cases(*all_cases, default):
    return [
        each if each in default else pytest.param(*np.atleast_1d(each).tolist(), marks=pytest.mark.full)
        for each in all_cases
    ]


def grid(*more, default):
    return cases(*((name, *each) for name in MODELS for each in more), default=default)


def runner_and_data(job, **plan):
    config = load(job)
    return runner_for(config, replace(PLAN, **plan), source=ModelSource(config, with_images=True)), prepare(
        config
    ).train
