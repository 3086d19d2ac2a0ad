"""Generation from prompts with pictures on the simulated GPU, where Gemma 4's tower cannot run."""

import logging.handlers

import pytest
import torch

from launcher.training.generation.generator import GenerationRequest, SamplingParams
from launcher.training.generation.model_generator import ModelGenerator
from tests.cuda.harness import SimulatedGPUs
from tests.cuda.support import grid
from tests.cuda.test_generation import NEW_TOKENS, replays
from tests.cuda.trace import section
from tests.support.helpers import write_jsonl
from tests.training.vision_models import mixed_chats, save_vision_model
from tests.vision.support import runner_and_data

pytestmark = [pytest.mark.cuda, pytest.mark.slow]


def generate(job):
    """Generate twice, and return the warnings. The first time includes the check."""
    torch.backends.cudnn.enabled = False
    runner, data = runner_and_data(job, dtype="bfloat16")
    warnings = logging.handlers.BufferingHandler(100)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("launcher.training.generation").addHandler(warnings)
    generator = ModelGenerator(runner, (), 512, batch_size=4)
    prompts = (data[index].sequences[0] for index in (0, 1, 4, 6))
    requests = [GenerationRequest(tuple(each.ids.tolist()), NEW_TOKENS, 0, images=each.images) for each in prompts]
    for _ in range(2):
        with section("generation"), generator.generating():
            assert list(map(len, generator.generate(requests, SamplingParams(1.0)))) == [NEW_TOKENS] * 4
    return [record.getMessage() for record in warnings.buffer]


@pytest.mark.parametrize(("name",), grid([("qwen3_5",)], [("qwen3_5",), ("idefics3",), ("mllama",)]))
def test_steps_after_a_picture_are_replayed_unless_they_attend_to_it(tmp_path, tiny_job, name):
    job = [*tiny_job, "tuning=lora", f"recipes.model.name_or_path={save_vision_model(name, tmp_path / 'model')}"]
    job.append(f"recipes.data.train={write_jsonl(tmp_path / 'chats.jsonl', mixed_chats(tmp_path))}")
    gpus = SimulatedGPUs(tmp_path)
    assert gpus.call(generate, job) == []
    assert replays(gpus) == (0 if name == "mllama" else NEW_TOKENS - 2)
