"""Decides `technique.vllm=auto`, and finds the settings under which vLLM would not start."""

from collections.abc import Iterator
from importlib.util import find_spec

from launcher.planning.estimation.allocator import GIB
from launcher.planning.estimation.estimate import MAX_COMFORTABLE_LOAD, Estimate
from launcher.planning.estimation.vllm_memory import vllm_engine
from launcher.planning.estimation.workload import JobProfile
from launcher.planning.execution_plan import ExecutionPlan
from launcher.planning.machines import Machines
from launcher.planning.model.shape import ModelShape, splits_among
from launcher.planning.vllm_versions import unsupported_torch
from launcher.planning.vocabulary import vllm_vocabulary_problems
from launcher.recipe.schema import Config
from launcher.recipe.schema.recipe import recovers_in_memory
from launcher.recipe.schema.techniques.rollouts import RolloutConfig

_PREFIX = "recipes.technique."
# vLLM takes minutes to install and to start, and its samples depend on the parallelism. It has to be worth that.
_MIN_SPEEDUP = 1.2
_MIN_SAVED_SECONDS = 1800
_STEPS_IF_UNKNOWN = 100
VLLM_TAKES_NO_IMAGES = "only the built-in generator takes pictures"


def unsupported_model(shape: ModelShape) -> str | None:
    """Return why vLLM cannot generate with this model, or None if it can."""
    if not shape.vllm:
        return "vLLM does not have this architecture"
    if shape.frozen_vision_parameters or shape.trainable_vision_parameters:
        return VLLM_TAKES_NO_IMAGES
    if shape.quantization:
        return f"weights that came in {shape.quantization.method} cannot be sent to vLLM"
    return None


def chose_vllm_before_seeing_images(config: Config, shape: ModelShape) -> bool:
    """Tell whether `auto` became vLLM at a launch that could not read the data, and that data has pictures."""
    technique = config.recipes.technique
    is_auto = isinstance(technique, RolloutConfig) and technique.vllm == "auto"
    return is_auto and unsupported_model(shape) == VLLM_TAKES_NO_IMAGES


def vllm_obstacle(config: Config, job: JobProfile, machines: Machines) -> str | None:
    """Return why `auto` cannot use vLLM for this job, whatever its memory and speed. None if it can."""
    if not machines.on_gpu:
        return "the job has no GPU"
    if not machines.node.has_bf16_gpus:
        return f"the {machines.node.gpu} has no hardware for bfloat16"
    if reason := unsupported_model(job.shape):
        return reason
    if recovers_in_memory(config.recipes):
        return "checkpointless recovery cannot rebuild vLLM's process groups"
    if machines.free and not (find_spec("vllm") and find_spec("trl")):
        return "vLLM is not installed here"
    if reason := unsupported_torch(config):
        return reason
    if vllm_vocabulary_problems(config, tied=job.shape.tied):
        return "vLLM cannot take this run's untied LM head"
    return None


def vllm_problems(job: JobProfile, machines: Machines, plan: ExecutionPlan) -> Iterator[str]:
    """Yield the reasons why vLLM would not start with this model, or with the plan's settings for it."""
    size = plan.vllm_tensor_parallel
    if plan.vllm != "none" and (reason := unsupported_model(job.shape)):
        yield f"{_PREFIX}vllm: {reason}. Set it to none."
    if plan.vllm == "none" or (plan.vllm == "server" and not machines.split.has_servers):
        return
    if plan.vllm == "colocate" and machines.devices % size:
        yield (
            f"{_PREFIX}vllm_tensor_parallel={size} does not divide the {machines.devices} device(s) of a node. "
            "Choose a divisor, or auto."
        )
    elif not splits_among(job.shape, size):
        yield (
            f"{_PREFIX}vllm_tensor_parallel={size}: vLLM cannot divide this model's heads among {size} GPUs. "
            "Choose another number, or auto."
        )
    elif not (engine := vllm_engine(job, machines, plan)).holds_model:
        has = f"{_PREFIX}vllm_memory_share gives vLLM" if plan.vllm == "colocate" else "A vLLM server has"
        fix = f"Set {_PREFIX}vllm_memory_share=auto." if plan.vllm == "colocate" else "Give the servers more GPUs."
        yield (
            f"{has} {engine.memory / GIB:,.1f} GiB per GPU, but it needs {engine.min_memory / GIB:,.1f} GiB for the "
            f"model and one sequence, with a tensor-parallel size of {size}. {fix}"
        )


def reason_for_built_in(job: JobProfile, machines: Machines, built_in: Estimate, vllm: Estimate) -> str | None:
    """Compare the best plan of each engine. Return why the built-in generator wins, or None if vLLM does."""
    if problem := next(vllm_problems(job, machines, vllm.plan), None):
        return problem.removesuffix(".")
    if not vllm.fits:
        return "vLLM does not fit beside the trainer"
    if not built_in.fits or (built_in.generation and built_in.generation.by_blocks):
        return None
    if built_in.has_headroom and max(vllm.uncached_load, vllm.host_load) > MAX_COMFORTABLE_LOAD:
        return "vLLM would leave too little memory free"
    saved = (built_in.step_seconds - vllm.step_seconds) * (job.workload.steps or _STEPS_IF_UNKNOWN)
    if built_in.step_seconds < vllm.step_seconds * _MIN_SPEEDUP or saved < _MIN_SAVED_SECONDS:
        return "vLLM would save this job little time"
    return None
