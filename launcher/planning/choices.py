"""The one place where each `auto` becomes a value."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from launcher.planning.hardware import Instance
from launcher.recipe.schema import Config

if TYPE_CHECKING:
    from launcher.data.examples import DataProfile


@dataclass(frozen=True)
class Choices:
    """How a job lays its work out. None of it changes the result, but for the rounding of `dtype`."""

    strategy: Literal["ddp", "fsdp", "hsdp"]
    shard_size: int  # Processes that share one copy of the model: 1 under ddp, all of them under fsdp.
    dtype: Literal["bfloat16", "float32"]
    micro_batch_tokens: int
    activation_checkpointing: bool
    cpu_offload: bool
    logit_chunk_tokens: int  # Labels whose logits exist at one time.
    predicted_peak_memory_gib: float | None = None


def devices_per_node(config: Config, node: Instance) -> int:
    devices = config.recipes.trainer.devices
    return max(node.gpu_count, 1) if devices == "auto" else devices


def choose(config: Config, node: Instance, nodes: int, devices: int, data: "DataProfile | None") -> Choices:
    """The user's own choices, and a safe value for the rest."""
    recipe, on_gpu = config.recipes, node.gpu_count > 0
    training, trainer = recipe.training, recipe.trainer
    offload = training.cpu_offload is True
    strategy = ("fsdp" if offload else "ddp") if trainer.strategy == "auto" else trainer.strategy
    group = devices if trainer.shard_size == "auto" else trainer.shard_size
    checkpointing = training.activation_checkpointing
    return Choices(
        strategy=strategy,
        shard_size={"ddp": 1, "fsdp": nodes * devices, "hsdp": group}[strategy],
        dtype=("bfloat16" if on_gpu else "float32") if recipe.model.dtype == "auto" else recipe.model.dtype,
        micro_batch_tokens=(4096 if on_gpu else 1024)
        if training.micro_batch_tokens == "auto"
        else training.micro_batch_tokens,
        activation_checkpointing=on_gpu if checkpointing == "auto" else checkpointing,
        cpu_offload=offload,
        logit_chunk_tokens=1024 if on_gpu else 256,
    )
