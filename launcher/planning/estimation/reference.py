"""The memory and the time of a frozen model that runs on each micro-batch: a teacher, or the model as it started."""

from dataclasses import dataclass, replace

from launcher.planning.estimation.activations.block import block_memory
from launcher.planning.estimation.activations.trace import MicroBatchSpec
from launcher.planning.estimation.images import shape_with_images
from launcher.planning.estimation.kernels import GpuRates, PassCounts, forward_cost, training_flops
from launcher.planning.execution_plan import ExecutionPlan
from launcher.planning.model.lookup import shape_for
from launcher.planning.model.shape import CannotEstimate, ModelShape
from launcher.planning.model.weights import FLOAT32, TuningSpec, Weights, weights_of
from launcher.recipe.schema import Config
from launcher.recipe.teacher import keeps_starting_model, naming_the_teacher, starting_copy_config, teacher_config

# Training's formulas include a backward pass. What one more forward pass adds to them is a frozen model's work.
_WITH_FORWARD = PassCounts(forwards=1, matmul_backwards=0)
_WITHOUT_FORWARD = PassCounts(forwards=0, matmul_backwards=0)


@dataclass(frozen=True)
class ReferenceProfile:
    shape: ModelShape
    tuning: TuningSpec
    is_second_model: bool  # Otherwise it is the trained model itself, with a copy of the adapters' starting values.
    token_share: float  # Of a step's tokens, those that it runs on.

    def weights(self, plan: ExecutionPlan) -> Weights:
        return weights_of(self.shape, self.tuning, plan.compute_bytes, plan.shard_size)

    def offloaded_bytes(self, plan: ExecutionPlan) -> float:
        """Return what each rank keeps on the host."""
        total = self.weights(plan).total
        if not self.is_second_model:
            return total.trainable * FLOAT32 / plan.shard_size
        return total.stored_bytes / plan.shard_size if plan.cpu_offload else 0

    def resident_bytes(self, plan: ExecutionPlan, *, on_gpu: bool) -> float:
        """Return what stays on the device between micro-batches."""
        total = self.weights(plan).total
        if not self.is_second_model:
            return total.trainable * FLOAT32
        return total.unsharded_bytes + (0 if plan.cpu_offload and on_gpu else total.stored_bytes / plan.shard_size)

    def gathered_root_bytes(self, plan: ExecutionPlan) -> float:
        """Return the size of the embeddings and the LM head, if FSDP gathers them. They stay so until the loss."""
        return (
            self.weights(plan).root.gathered_bytes(plan.compute_bytes) if plan.sharded and self.is_second_model else 0
        )

    def gathered_block_bytes(self, plan: ExecutionPlan) -> float:
        return max(block.gathered_bytes(plan.compute_bytes) for block in self.weights(plan).blocks) * plan.sharded

    def forward_bytes(self, batch: MicroBatchSpec) -> float:
        """Return the activations at the peak of its forward pass."""
        batch = replace(batch, tuning=self.tuning, prequantized=self.shape.quantization is not None, fp8=False)
        in_block = max(block_memory(block, batch).no_grad_peak for block in self.shape.block_counts)
        return in_block + batch.tokens * self.shape.hidden_size * batch.compute_bytes

    def flops_per_token(self, length: float, label_share: float) -> float:
        cost = forward_cost(self.shape, self.tuning, length)
        blocks = training_flops(cost, _WITH_FORWARD) - training_flops(cost, _WITHOUT_FORWARD)
        return self.token_share * (blocks + 2 * self.shape.head_parameters * label_share)

    def gpu_seconds(self, gpu: GpuRates, length: float, label_share: float, tokens: float, micro_batches: int) -> float:
        cost = forward_cost(self.shape, self.tuning, length)
        per_token = gpu.seconds_per_token(cost, _WITH_FORWARD) - gpu.seconds_per_token(cost, _WITHOUT_FORWARD)
        per_token += gpu.matmul_seconds(2 * self.shape.head_parameters * label_share)
        return self.token_share * (tokens * per_token + micro_batches * gpu.traffic_seconds(cost.weight_elements))


def reference_profile(
    config: Config, tuning: TuningSpec, mean_length: float, *, has_images: bool = False
) -> ReferenceProfile | None:
    """Describe a training job's frozen model, if it has one. `tuning` is the job's own. Raises CannotEstimate."""
    profile = config.recipes.technique.compute_profile()
    token_share = 0.0 if profile.reference == "validation" else 1.0
    if extra := profile.extra_data:
        token_share = extra.pieces_per_example * min(extra.max_length, config.recipes.data.max_length) / mean_length
    frozen = teacher_config(config) or starting_copy_config(config)
    if frozen is None:
        if not keeps_starting_model(config.recipes):
            return None
        shape = shape_for(config)
        if has_images:
            shape = shape_with_images(config, shape, config.recipes.tuning.train_vision)
        return ReferenceProfile(shape, tuning, False, token_share)
    try:
        with naming_the_teacher():
            shape = shape_with_images(frozen, shape_for(frozen), "none") if has_images else shape_for(frozen)
    except CannotEstimate as reason:
        raise CannotEstimate(f"its teacher {frozen.recipes.model.name_or_path} is not known: {reason}") from reason
    no_adapters = TuningSpec(frozen.recipes.tuning.method, rank=1, dropout=False, targets=())
    return ReferenceProfile(shape, no_adapters, True, token_share)
