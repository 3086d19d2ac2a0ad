"""The keys of every technique that samples completions from the model that it trains."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from launcher.recipe.schema.base import RUNTIME_ONLY, Auto
from launcher.recipe.schema.techniques.base import RolloutProfile, TechniqueConfig
from launcher.recipe.schema.techniques.user_code import TRL

_VLLM = "vllm>=0.23,<0.37"  # As in the `vllm` extra.
DEFAULT_VLLM_MEMORY_SHARE = 0.3


class RolloutConfig(TechniqueConfig):
    """How completions are sampled, and by which generator."""

    max_new_tokens: PositiveInt = 512
    """The maximum completion length per turn. Prompt and completion together stay within `data.max_length`."""
    temperature: float = Field(default=1.0, gt=0)
    """The sampling temperature. It divides the logits in the loss too."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Nucleus sampling: sample from the likeliest tokens that make up this much probability."""
    top_k: NonNegativeInt = 0
    """Sample from this many of the likeliest tokens; 0 is all."""
    rollout_batch_size: Annotated[PositiveInt | Auto, RUNTIME_ONLY] = "auto"
    """Sequences that a rank generates at a time. `auto` is as many as fit in memory."""
    gather: Annotated[Literal["auto", "whole", "blocks"], RUNTIME_ONLY] = "auto"
    """How a sharded model generates: gathered whole, or block by block for every token. `auto` is whole if it fits."""
    vllm: Literal["none", "colocate", "server", "auto"] = "none"
    """Generate with vLLM, on the training GPUs or through a server. The samples then depend on the parallelism.
    `auto` lets the planner choose between `none` and `colocate`."""
    vllm_choice: Annotated[Literal["none", "colocate"] | None, RUNTIME_ONLY] = None
    """Filled in at launch under `vllm=auto`: the planner's choice. A run keeps it, unless a resume sets this key."""
    vllm_memory_share: Annotated[Annotated[float, Field(gt=0, lt=1)] | Auto, RUNTIME_ONLY] = DEFAULT_VLLM_MEMORY_SHARE
    """The fraction of each GPU's memory that a colocated vLLM holds (its `gpu_memory_utilization`). `auto` lets the
    planner choose, and is the default under `vllm=auto`."""
    vllm_tensor_parallel: Annotated[PositiveInt | Auto, RUNTIME_ONLY] = "auto"
    """GPUs of one node that share a copy of the model in vLLM. `auto` lets the planner choose."""
    vllm_sleep: Annotated[bool | Auto, RUNTIME_ONLY] = "auto"
    """Whether a colocated vLLM gives its memory back while the model trains. `auto` lets the planner choose."""
    vllm_server_gpus: Annotated[NonNegativeInt, RUNTIME_ONLY] = 0
    """With `vllm=server`, the job starts the servers itself, on this many GPUs of each node. The other GPUs train."""
    vllm_server_nodes: Annotated[NonNegativeInt, RUNTIME_ONLY] = 0
    """With `vllm=server`, the job starts the servers itself, on this many of its nodes. The other nodes train."""
    vllm_url: Annotated[str, RUNTIME_ONLY] = Field(default="http://127.0.0.1:8000", pattern=r"^https?://")
    """The URL of the vLLM server."""

    @model_validator(mode="before")
    @classmethod
    def _default_memory_share(cls, values: Any) -> Any:
        is_auto = isinstance(values, dict) and values.get("vllm") == "auto"
        return {"vllm_memory_share": "auto"} | values if is_auto else values

    def rollout_profile(self, group_size: int) -> RolloutProfile:
        return RolloutProfile(
            group_size=group_size,
            max_new_tokens=self.max_new_tokens,
            batch_size=None if self.rollout_batch_size == "auto" else self.rollout_batch_size,
            gather=self.gather,
            vllm=(self.vllm_choice or "auto") if self.vllm == "auto" else self.vllm,
            vllm_memory_share=None if self.vllm_memory_share == "auto" else self.vllm_memory_share,
            vllm_tensor_parallel=None if self.vllm_tensor_parallel == "auto" else self.vllm_tensor_parallel,
            vllm_sleep=None if self.vllm_sleep == "auto" else self.vllm_sleep,
            vllm_server_gpus=self.vllm_server_gpus,
            vllm_server_nodes=self.vllm_server_nodes,
        )

    def packages(self) -> list[str]:
        rollouts = self.compute_profile().rollouts
        return [TRL, _VLLM] if rollouts and rollouts.requires_vllm else []

    def _unused_vllm_keys(self) -> dict[str, str]:
        unused = {}
        if self.vllm != "auto":
            unused["vllm_choice"] = "vllm is not auto"
        if self.vllm in ("colocate", "server"):
            unused["gather"] = "vLLM generates"
        if self.vllm == "none":
            unused["vllm_tensor_parallel"] = "vllm is none"
        if self.vllm in ("none", "server"):
            unused["vllm_sleep"] = "vllm is not colocate or auto"
            if self.vllm_memory_share != "auto":  # `vllm=auto` leaves that value in a saved recipe.
                unused["vllm_memory_share"] = "vllm is not colocate or auto"
        if self.vllm != "server":
            unused |= dict.fromkeys(("vllm_url", "vllm_server_gpus", "vllm_server_nodes"), "vllm is not server")
        elif self.vllm_server_gpus or self.vllm_server_nodes:
            unused["vllm_url"] = "the job starts its own vLLM servers"
        else:
            unused["vllm_tensor_parallel"] = "the server at vllm_url has its own"
        return unused
