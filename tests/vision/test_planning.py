"""The planner's view of a job with pictures, against the model that the job builds."""

import pytest

from launcher.data.examples import DataProfile
from launcher.planning.estimation.workload import job_profile
from launcher.planning.model.weights import weights_of
from launcher.recipe.compose import load
from tests.vision.support import grid, runner_and_data

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "tuning", "train_vision"),
    grid(["lora", "none"], ["lora", "projector"], ["full", "all"], default=[("mllama", "lora", "projector")]),
)
def test_it_counts_the_weights_that_are_loaded_and_trained(job_for, name, tuning, train_vision):
    job = job_for(name, f"tuning={tuning}", f"recipes.tuning.train_vision={train_vision}")
    runner, examples = runner_and_data(job)
    profile = job_profile(load(job), DataProfile.of(examples))
    weights = dict(runner.model.network.named_parameters())
    trainable = sum(weight.numel() for weight in weights.values() if weight.requires_grad)
    frozen_vision = sum(weight.numel() for key, weight in weights.items() if runner.model.image_encoder.is_frozen(key))
    # It leaves out biases and norms, which are much of a tiny tower.
    assert weights_of(profile.shape, profile.tuning, 4).total.trainable == pytest.approx(trainable, rel=0.02)
    assert profile.shape.frozen_vision_parameters == pytest.approx(frozen_vision, rel=0.1)
