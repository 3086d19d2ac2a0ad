"""Says which degrees of context parallelism a job can use, and how attention's heads are divided among the ranks.

A degree divides the number of ranks, and is independent of the shard size: FSDP shards over the same ranks. A
micro-batch belongs to a whole group, so each rank holds `ceil(tokens / degree)` of its tokens, and a step's examples
are divided among `ranks / degree` groups. Generation does not use it: there, every rank has prompts of its own.
"""

import math
from dataclasses import dataclass

from launcher.planning.model.architectures import architecture_of
from launcher.planning.model.lookup import shape_for, stored_config
from launcher.planning.model.shape import Attention, CannotEstimate, ModelShape
from launcher.recipe.schema import Config
from launcher.recipe.schema.optimizations import Optimization
from launcher.recipe.teacher import teacher_config
from launcher.support.errors import Refusal

_NOT_PACKED = "it needs packed attention, which this architecture does not have"
_RECURRENT = "this model has recurrent layers, whose state cannot be divided among the GPUs"


@dataclass(frozen=True)
class HeadSplit:
    """How one attention layer's heads are divided among `degree` ranks, each of which attends over all tokens.

    KV heads are repeated until the degree divides them. If the query heads of a KV head do not divide evenly among
    its copies, heads of zeros are added: 28 query heads and 4 KV heads are 32 and 8 on 8 ranks.
    """

    heads: int
    kv_heads: int
    degree: int

    @property
    def kv_copies(self) -> int:
        return self.degree // math.gcd(self.degree, self.kv_heads)

    @property
    def group_size(self) -> int:
        """The query heads of each KV head."""
        return self.heads // self.kv_heads

    @property
    def padded_group_size(self) -> int:
        return math.ceil(self.group_size / self.kv_copies) * self.kv_copies

    @property
    def heads_per_rank(self) -> int:
        return self.kv_heads * self.padded_group_size // self.degree

    @property
    def kv_heads_per_rank(self) -> int:
        return self.kv_heads * self.kv_copies // self.degree


def model_obstacle(shape: ModelShape, degree: int) -> str | None:
    """Return why a model cannot run with this degree, which is above 1, or None if it can."""
    if shape.recurrent_kinds:
        return _RECURRENT
    if not shape.packs:
        return _NOT_PACKED
    if shape.has_dynamic_rope:
        return "this model's RoPE frequencies depend on the length of the input, of which each GPU sees only a part"
    for layer in (each for block in shape.block_counts for each in block.sublayers if isinstance(each, Attention)):
        split = HeadSplit(layer.heads, layer.kv_heads, degree)
        if split.kv_copies > split.group_size:
            return f"{layer.heads} attention heads with {layer.kv_heads} KV heads cannot be divided among {degree} GPUs"
    return None


def _architecture_obstacle(config: Config) -> str | None:
    """Judge a model that the planner has no shape for. If its config.json is not at hand, the job itself does."""
    stored = stored_config(config)
    text_config = stored.get("text_config") or stored
    if not (text_config and isinstance(text_config, dict)):
        return None
    architecture = architecture_of(text_config)
    if architecture.recurrent:
        return _RECURRENT
    return None if architecture.packs else _NOT_PACKED


def _teacher_obstacle(teacher: Config, degree: int) -> str | None:
    try:
        return model_obstacle(shape_for(teacher), degree)
    except CannotEstimate:
        return _architecture_obstacle(teacher)


def _obstacle(config: Config, shape: ModelShape | None, ranks: int, degree: int) -> str | None:
    if degree == 1:
        return None
    recipe = config.recipes
    if recipe.technique.job_kind != "train":
        return f"it applies to training, and not to technique={recipe.technique.name}"
    for needed in (Optimization.PACKING, Optimization.CONTEXT_PARALLEL):
        if needed in recipe.training.disabled_optimizations:
            return f"recipes.training.disabled_optimizations has {needed}"
    if reason := model_obstacle(shape, degree) if shape else _architecture_obstacle(config):
        return reason
    if (teacher := teacher_config(config)) and (reason := _teacher_obstacle(teacher, degree)):
        return f"for the teacher, {reason}"
    if ranks % degree:
        return f"it does not divide the {ranks} process(es) that train"
    return None


def usable_degrees(config: Config, shape: ModelShape | None, ranks: int) -> list[int]:
    """List the degrees that a job with this many training ranks can use, from 1 up."""
    return [degree for degree in range(1, ranks + 1) if not (ranks % degree or _obstacle(config, shape, ranks, degree))]


def context_parallel_problem(config: Config, shape: ModelShape | None, ranks: int, degree: int) -> str | None:
    """Return the message that refuses this degree, or None if the job can use it."""
    reason = _obstacle(config, shape, ranks, degree)
    if reason is None:
        return None
    others = usable_degrees(config, shape, ranks)
    fix = f"Choose one of {', '.join(map(str, others))}, or auto." if len(others) > 1 else "Remove the key."
    return f"recipes.trainer.context_parallel={degree} cannot be used: {reason}. {fix}"


def require_usable_degree(config: Config, ranks: int, degree: int) -> None:
    """Refuse a running job's degree. The launcher may not have seen its model or its ranks, or may have been forced."""
    if degree == 1:
        return
    try:
        shape = shape_for(config)
    except CannotEstimate:
        shape = None
    if problem := context_parallel_problem(config, shape, ranks, degree):
        raise Refusal(problem)
