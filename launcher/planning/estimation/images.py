"""The memory and the FLOPs that pictures add to a job, besides the weights of the tower and the projector."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from launcher.planning.model.blocks import HfConfig
from launcher.planning.model.lookup import stored_config
from launcher.planning.model.shape import Attention, ModelShape
from launcher.planning.model.vision import VisionShape, vision_shape_of, with_vision
from launcher.planning.model.weights import FLOAT32
from launcher.recipe.schema import Config, Recipe
from launcher.recipe.schema.model import TrainVision

if TYPE_CHECKING:  # It imports numpy, which a plan without data does not need.
    from launcher.data.examples import DataProfile, ImageProfile


@dataclass(frozen=True)
class ImageWorkload:
    """A job's pictures, and the tower that encodes them. Sizes are in bytes."""

    tower: VisionShape
    train_vision: TrainVision
    token_share: float  # Of all tokens, those that are placeholders.
    mean_tokens: float  # Of a picture.
    max_tokens: int
    encoded_per_step: float  # The pictures that the tower runs on, on average. A frozen one sees each only once.
    cross_attention_layers: int = 0

    def _patches(self, tokens: float) -> float:
        """Return the patches in a micro-batch. It may have a larger share of pictures than the data as a whole."""
        return max(self.max_tokens, tokens * min(1.0, 2 * self.token_share)) * self.tower.patches_per_token

    def _saved_by_layer(self, compute_bytes: int) -> float:
        """Return what one of the tower's layers keeps for the backward pass, for each patch."""
        hidden, intermediate = self.tower.hidden_size, self.tower.intermediate_size
        if self.tower.gated:
            return hidden * (14 * FLOAT32 + 8 * compute_bytes) + 4 * intermediate * compute_bytes
        return hidden * (2 * FLOAT32 + 8 * compute_bytes) + 2 * intermediate * compute_bytes

    def saved(self, shape: ModelShape, tokens: float, compute_bytes: int, *, checkpointed: bool) -> float:
        """Return what a micro-batch's pictures hold from before the first block until after its backward pass."""
        tower = self.tower
        patches = self._patches(tokens)
        rows = patches if tower.has_cross_attention else patches / tower.patches_per_token
        size = rows * shape.hidden_size * compute_bytes * (1 if self.train_vision == "none" else 2)
        if self.cross_attention_layers:  # Each picture's keys and values, once for the text before it and once after.
            layer = next(each for each in shape.blocks[0].sublayers if isinstance(each, Attention))
            per_layer = rows * layer.kv_heads * layer.head_dim * (2 * FLOAT32 + 4 * compute_bytes)
            size += per_layer * (2 if checkpointed else self.cross_attention_layers + 1)
        if self.train_vision != "none":
            size += patches * tower.projector_width * (FLOAT32 + compute_bytes)
        if self.train_vision == "all":
            per_layer = tower.hidden_size * FLOAT32 if checkpointed else self._saved_by_layer(compute_bytes)
            size += patches * tower.layers * per_layer + tower.tower_parameters * compute_bytes
        return size

    def encoding(self, compute_bytes: int) -> float:
        """Return what the tower needs for a moment: in one layer, for the largest picture."""
        tower = self.tower
        patches = self.max_tokens * tower.patches_per_token
        size = patches * self._saved_by_layer(compute_bytes) * (2 if self.train_vision == "all" else 1)
        if tower.has_dense_mask:
            size += patches**2 * (1 + 2 * compute_bytes)
        if tower.has_cross_attention:  # It keeps the output of every layer.
            size += patches * tower.layers * tower.hidden_size * FLOAT32
        return size

    def flops_per_step(self, *, checkpointed: bool) -> float:
        tower = self.tower
        patches = self.mean_tokens * tower.patches_per_token
        attended = min(patches, tower.tile_patches or patches)
        forward = patches * tower.layers * (2 * tower.layer_parameters + 4 * attended * tower.hidden_size)
        passes = 3 + checkpointed if self.train_vision == "all" else 1
        return self.encoded_per_step * forward * passes


def examples_per_picture(recipe: Recipe, images: "ImageProfile") -> float:
    """Return how many examples of a step have the same picture, on average."""
    return min(recipe.training.resolved_image_group_size, images.count / images.distinct)


def shape_with_images(config: Config, shape: ModelShape, train_vision: TrainVision) -> ModelShape:
    """Add the weights that the config's model loads for pictures. Raises CannotEstimate."""
    stored = stored_config(config)
    tower = vision_shape_of(stored, shape.hidden_size)
    return with_vision(shape, tower, train_vision, _cross_attention_layers(stored))


def _cross_attention_layers(stored: HfConfig) -> tuple[int, ...]:
    return tuple((stored.get("text_config") or {}).get("cross_attention_layers") or ())


def image_workload(config: Config, data: "DataProfile", hidden_size: int, steps: int | None) -> ImageWorkload:
    """Describe the pictures of a training job. Raises CannotEstimate."""
    recipe = config.recipes
    images = data.images
    assert images
    stored = stored_config(config)
    in_step = images.count * min(1, recipe.training.global_batch_size / data.examples)
    encoded = in_step / examples_per_picture(recipe, images)
    if recipe.tuning.train_vision != "all" and steps:
        encoded = min(encoded, images.distinct / steps)
    return ImageWorkload(
        tower=vision_shape_of(stored, hidden_size),
        train_vision=recipe.tuning.train_vision,
        token_share=images.tokens / data.tokens,
        mean_tokens=images.tokens / images.count,
        max_tokens=images.max_tokens,
        encoded_per_step=encoded,
        cross_attention_layers=len(_cross_attention_layers(stored)),
    )
