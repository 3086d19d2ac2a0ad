"""Creates the vLLM generator that a job's plan asks for."""

import os

from launcher.recipe.schema.techniques.rollouts import RolloutConfig
from launcher.training.generation.generator import Generator
from launcher.training.generation.vllm.colocated import ColocatedGenerator
from launcher.training.generation.vllm.own_servers import OwnServersGenerator
from launcher.training.generation.vllm.server import ServerGenerator
from launcher.training.model_runner import ModelRunner


def create_generator(runner: ModelRunner, settings: RolloutConfig, stop_ids: list[int], max_length: int) -> Generator:
    """Start vLLM in this worker, or connect to its servers. All ranks call it together."""
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if runner.plan.vllm == "colocate":
        return ColocatedGenerator(runner, settings, stop_ids, max_length)
    if settings.vllm_server_gpus or settings.vllm_server_nodes:
        return OwnServersGenerator(runner, settings, stop_ids, max_length)
    return ServerGenerator(runner, settings, stop_ids)
