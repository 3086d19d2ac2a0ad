"""`recipes.training`, `recipes.trainer`, `recipes.exp_manager` and `recipes.elastic_policy`."""

import math
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from launcher.recipe.schema.base import RUNTIME_ONLY, Auto, Section, absolute, as_list, folder_or_s3
from launcher.recipe.schema.best_step import validation_name
from launcher.recipe.schema.optimizations import Optimization
from launcher.recipe.schema.techniques.user_code import CallbackName, NamedFiles, code_files
from launcher.recipe.schema.tracking import Tracking

NEEDS_TORCHAO = "recipes.training.fp8 needs torchao. Install the fp8 extra: `pip install '.[fp8]'`."


class TrainingConfig(Section):
    """`recipes.training`: the hyperparameters, and the speed and memory options of a step."""

    global_batch_size: PositiveInt = 16
    """Examples per optimizer step, over all GPUs (the effective batch size). Gradient accumulation is automatic, so
    it need not be divisible by anything."""
    learning_rate: float = Field(default=2e-4, gt=0, le=1)
    """The peak learning rate."""
    epochs: float = Field(default=1.0, gt=0)
    """Passes over the data; a fraction is allowed."""
    max_steps: PositiveInt | None = None
    """Train for exactly this many optimizer steps, instead of `epochs`."""
    shuffle: bool = True
    """Reshuffle the examples for each epoch, by `run.seed`."""
    image_group_size: PositiveInt | Auto = "auto"
    """Shuffling keeps up to this many examples about one picture together, so that they share its tokens. `auto` is
    a quarter of `global_batch_size`, and at most 4. With 1, each example is shuffled by itself."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """The learning rate scheduler: how the rate decays after the warmup."""
    warmup_ratio: float = Field(default=0.03, ge=0, le=1)
    """The fraction of the steps over which the learning rate warms up."""
    warmup_steps: NonNegativeInt | None = None
    """The number of warmup steps, instead of `warmup_ratio`."""
    min_learning_rate_ratio: float = Field(default=0.1, ge=0, le=1)
    """The final learning rate, as a fraction of the peak."""
    optimizer: Literal["adamw", "adamw_8bit"] = "adamw"
    """`adamw_8bit` keeps the optimizer state in a quarter of the memory; its rounding depends on the parallelism."""
    adam_beta1: float = Field(default=0.9, ge=0, lt=1)
    """Decay of AdamW's first moment."""
    adam_beta2: float = Field(default=0.999, ge=0, lt=1)
    """Decay of AdamW's second moment."""
    adam_epsilon: float = Field(default=1e-8, gt=0)
    """Added to AdamW's denominator."""
    weight_decay: float = Field(default=0.0, ge=0, le=1)
    """Decoupled weight decay, on matrices only."""
    max_grad_norm: float = Field(default=1.0, ge=0)
    """Gradient clipping: the maximum global norm. 0 turns it off."""
    router_aux_loss: bool = False
    """Add an MoE model's load-balancing loss, at its own weight. The result then depends on the parallelism."""
    fp8: bool = False
    """Multiply the blocks' linear layers in FP8, through torchao. It needs an H100 or later, and changes the result."""
    micro_batch_tokens: Annotated[PositiveInt | Auto, RUNTIME_ONLY] = "auto"
    """The maximum tokens per micro-batch, which takes the place of a per-device batch size. Lower it to save VRAM.
    A longer example gets a micro-batch of its own."""
    activation_checkpointing: Annotated[bool | Auto, RUNTIME_ONLY] = "auto"
    """Gradient checkpointing: recompute layers in the backward pass, for less VRAM and more time. `auto` recomputes
    only as many layers as memory demands."""
    tiled_mlp: Annotated[bool | Auto, RUNTIME_ONLY] = "auto"
    """Compute each layer's MLP and norms a tile of tokens at a time, for less VRAM on long examples. `auto` is on only
    where memory demands it."""
    activation_offload: Annotated[bool | Auto, RUNTIME_ONLY] = "auto"
    """Keep the checkpointed layers' inputs in pinned host memory until the backward pass. It needs activation
    checkpointing. `auto` is on only where memory demands it."""
    share_prefixes: Annotated[bool, RUNTIME_ONLY] = True
    """Compute a prefix that the examples of a micro-batch share only once, wherever that is exact."""
    compile: Annotated[bool, RUNTIME_ONLY] = False
    """Run whole layers through `torch.compile`, in place of the fused kernels. It needs a C++ compiler, and adds to
    the start of every attempt."""
    self_check: Annotated[bool | Auto, RUNTIME_ONLY] = "auto"
    """Before the first step, compare the optimizations with plain transformers, and turn off any that
    disagrees. `auto` is on with CUDA."""
    disabled_optimizations: Annotated[list[str], BeforeValidator(as_list), RUNTIME_ONLY] = Field(default_factory=list)
    """Optimizations to leave out, by the self-check's names, such as `[flash_attention_3]`. The plan ignores this."""
    cpu_offload: Annotated[bool | Auto, RUNTIME_ONLY] = "auto"
    """Keep weights, gradients and optimizer state in host memory between uses, as ZeRO-Offload does. Implies FSDP."""
    val_steps: Annotated[PositiveInt | None, RUNTIME_ONLY] = None
    """Compute the validation loss every N steps. By default after each epoch; always at the end."""
    val_at_start: Annotated[bool, RUNTIME_ONLY] = True
    """Also validate before step 1. The result goes to the log, the report and state.json, not to metrics.jsonl."""
    early_stopping_patience: PositiveInt | None = None
    """Finish after this many validations in a row that do not improve `exp_manager.best_metric`."""
    early_stopping_threshold: float = Field(default=0.0, ge=0)
    """Only an improvement by more than this (`min_delta`) resets the patience."""
    callbacks: Annotated[list[CallbackName], BeforeValidator(as_list)] = Field(default_factory=list)
    """Your own hooks for the end of a step, a validation and a save, each `FILE.py:CLASS` or `FILE.py:FUNCTION`."""
    max_skipped_steps: Annotated[PositiveInt, RUNTIME_ONLY] = 3
    """Stop after this many steps in a row whose loss or gradient is not finite."""

    @field_validator("disabled_optimizations")
    @classmethod
    def _check_optimizations(cls, names: list[str]) -> list[str]:
        if unknown := [name for name in names if name not in list(Optimization)]:
            raise ValueError(f"there is no optimization {unknown[0]!r}: choose among {', '.join(Optimization)}")
        return names

    @property
    def resolved_image_group_size(self) -> int:
        return min(4, max(1, self.global_batch_size // 4)) if self.image_group_size == "auto" else self.image_group_size

    def steps_per_epoch(self, examples: int) -> int:
        return math.ceil(examples / self.global_batch_size)

    def total_steps(self, examples: int) -> int:
        """Return the number of optimizer steps in a run with this many training examples."""
        return self.max_steps or math.ceil(round(self.epochs * self.steps_per_epoch(examples), 6))

    def num_warmup_steps(self, total_steps: int) -> int:
        return round(self.warmup_ratio * total_steps) if self.warmup_steps is None else self.warmup_steps

    def packages(self) -> list[str]:
        """Return the requirements of the options that are turned on."""
        return ["torchao>=0.18,<0.19"] if self.fp8 else []

    def named_files(self) -> NamedFiles:
        """Return the files of the user's callbacks."""
        return code_files({f"callbacks.{i}": name for i, name in enumerate(self.callbacks)}, "recipes.training.")

    def unused_keys(self) -> dict[str, str]:
        unused = {}
        if self.early_stopping_patience is None:
            unused["early_stopping_threshold"] = "early_stopping_patience is not set"
        if self.warmup_steps is not None:
            unused["warmup_ratio"] = "warmup_steps replaces it"
        if self.schedule == "constant":
            unused["min_learning_rate_ratio"] = "the schedule is constant"
        if self.activation_checkpointing is False and self.activation_offload is True:
            unused["activation_offload"] = "activation_checkpointing is false"
        return unused


class TrainerConfig(Section):
    """`recipes.trainer`: the number of nodes and GPUs, and the parallelism."""

    num_nodes: PositiveInt = 1
    """The number of nodes (machines) in the job."""
    devices: PositiveInt | Auto = "auto"
    """Processes per node. `auto` is one per GPU, or one on a CPU."""
    strategy: Literal["auto", "ddp", "fsdp", "hsdp", "diloco"] = "auto"
    """Data parallelism. `ddp` replicates the model, `fsdp` shards it over all ranks (like DeepSpeed ZeRO-3), and
    `hsdp` shards it within groups. `diloco` runs separate jobs; unlike the others, it changes the result."""
    shard_size: PositiveInt | Auto = "auto"
    """Ranks per `hsdp` group. `auto` is one node."""
    context_parallel: PositiveInt | Auto = "auto"
    """Context (sequence) parallelism: the number of GPUs that divide each micro-batch's tokens, as in Ulysses."""
    context_parallel_fallback: bool = False
    """If the model or the GPUs rule out that number, warn and go on as with `auto`, instead of refusing the job. A
    number that comes from one of AWS's keys or from another trainer's file sets this."""
    timeout_minutes: float = Field(default=30.0, gt=0)
    """The distributed (NCCL) timeout: how long a rank waits for the others before the job fails. A launch raises
    the default if a micro-batch of long examples may take longer."""

    def unused_keys(self) -> dict[str, str]:
        return {} if self.strategy == "hsdp" else {"shard_size": "the strategy is not hsdp"}


class ExpManager(Tracking):
    """`recipes.exp_manager`: outputs, checkpoints and trackers."""

    exp_dir: str | None = None
    """The output directory, where the job writes metrics, checkpoints and the model. By default the run folder."""
    checkpoint_dir: str | None = None
    """A folder or `s3://` prefix for checkpoints, which every node must reach. By default `checkpoints/` in the
    output folder."""
    save_steps: NonNegativeInt = 0
    """Save a checkpoint every N steps; 0 turns this off."""
    save_minutes: float = Field(default=10.0, ge=0)
    """Save a checkpoint when this long has passed since the last; 0 turns this off."""
    keep_checkpoints: PositiveInt = 2
    """How many of the latest checkpoints are kept."""
    keep_best: bool | Auto = "auto"
    """Keep the checkpoint with the best `best_metric` too, and write `model/` from it (`load_best_model_at_end`).
    `auto` is on with early stopping."""
    best_metric: str | None = Field(default=None, min_length=1)
    """The validation metric for `keep_best` and early stopping. By default `val_loss`, or `val_reward` in RL."""
    greater_is_better: bool | Auto = "auto"
    """Whether a higher `best_metric` is better. `auto` goes by the metric's name."""
    merge: bool = False
    """Also write `merged/`: the base model with the LoRA adapters merged in."""
    show_sample: bool = False
    """At the end, print one prompt from the data as the model answers it before and after tuning."""

    @field_validator("best_metric")
    @classmethod
    def _check_best_metric(cls, value: str | None) -> str | None:
        return value and validation_name(value)

    @field_validator("exp_dir")
    @classmethod
    def _check_exp_dir(cls, value: str | None) -> str | None:
        if value and "://" in value:
            raise ValueError("must be a folder; to keep checkpoints on S3, set recipes.exp_manager.checkpoint_dir")
        return value and absolute(value)

    @field_validator("checkpoint_dir")
    @classmethod
    def _check_checkpoint_dir(cls, value: str | None) -> str | None:
        return value and folder_or_s3(value)


class ElasticPolicy(Section):
    """`recipes.elastic_policy`: training on a changing number of nodes."""

    is_elastic: bool = False
    """Let nodes join and leave while the job runs. The global batch and the learning rate stay as set."""
    min_nodes: PositiveInt = 1
    """The job waits while it has fewer nodes."""
    max_nodes: PositiveInt | None = None
    """The job takes no more nodes than this. By default `trainer.num_nodes`."""
    max_restarts: NonNegativeInt = 20
    """How often an elastic job restarts its workers after losing one."""

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.max_nodes is not None and self.max_nodes < self.min_nodes:
            raise ValueError(f"min_nodes ({self.min_nodes}) is above max_nodes ({self.max_nodes})")
        return self

    def unused_keys(self) -> dict[str, str]:
        keys = () if self.is_elastic else ("min_nodes", "max_nodes", "max_restarts")
        return dict.fromkeys(keys, "is_elastic is false")
