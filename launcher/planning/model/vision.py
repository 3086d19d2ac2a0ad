"""The shape of a model's vision tower and projector, from its config.json. The defaults are transformers' own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

from launcher.planning.model.blocks import HfConfig
from launcher.planning.model.shape import CannotEstimate, ModelShape
from launcher.recipe.schema.model import TrainVision

_UNCOUNTED_SHARE = 0.01  # The most that biases and norms add to a tower's parameters.


@dataclass(frozen=True, kw_only=True)
class VisionShape:
    """The sizes that decide a tower's memory and FLOPs."""

    layers: int
    hidden_size: int
    intermediate_size: int
    gated: bool = False  # Its layers are like Gemma's own, with a gated MLP and seven norms.
    other_parameters: int  # Of the tower, outside its layers.
    projector_parameters: int
    projector_width: int  # Its input for each patch.
    patches_per_token: int
    tile_patches: int | None = None  # The patches that attend to each other, if not all those of a picture.
    has_dense_mask: bool = False  # Its attention gets a mask of patches x patches.
    has_cross_attention: bool = False  # A picture is one token, and the text model gets a row for each patch.

    @property
    def layer_parameters(self) -> int:
        """Those of one layer's matrices. Its biases and norms are a thousandth of that."""
        return self.hidden_size * (4 * self.hidden_size + (3 if self.gated else 2) * self.intermediate_size)

    @property
    def tower_parameters(self) -> int:
        return self.layers * self.layer_parameters + self.other_parameters

    def trainable_parameters(self, train_vision: TrainVision) -> int:
        projector = self.projector_parameters
        return {"none": 0, "projector": projector, "all": projector + self.tower_parameters}[train_vision]


def _idefics3(cfg: HfConfig, text_width: int) -> VisionShape:
    vision = cfg["vision_config"]
    hidden, patch = vision.get("hidden_size", 1152), vision.get("patch_size", 32)
    tile_patches = (vision.get("image_size", 224) // patch) ** 2
    patches_per_token = cfg.get("scale_factor", 2) ** 2
    return VisionShape(
        layers=vision.get("num_hidden_layers", 12),
        hidden_size=hidden,
        intermediate_size=vision.get("intermediate_size", 3072),
        other_parameters=(3 * patch**2 + tile_patches) * hidden,
        projector_parameters=patches_per_token * hidden * text_width,
        projector_width=hidden,
        patches_per_token=patches_per_token,
        tile_patches=tile_patches,
    )


def _qwen3_5(cfg: HfConfig, text_width: int) -> VisionShape:
    vision = cfg["vision_config"]
    hidden = vision.get("hidden_size", 1152)
    patch_values = 3 * vision.get("temporal_patch_size", 2) * vision.get("patch_size", 16) ** 2
    patches_per_token = vision.get("spatial_merge_size", 2) ** 2
    merged = patches_per_token * hidden
    return VisionShape(
        layers=vision.get("depth", 27),
        hidden_size=hidden,
        intermediate_size=vision.get("intermediate_size", 4304),
        other_parameters=(patch_values + vision.get("num_position_embeddings", 2304)) * hidden,
        projector_parameters=merged * (merged + text_width),
        projector_width=hidden,
        patches_per_token=patches_per_token,
    )


def _gemma4(cfg: HfConfig, text_width: int) -> VisionShape:
    vision = cfg["vision_config"]
    hidden = vision.get("hidden_size", 768)
    patches_per_token = vision.get("pooling_kernel_size", 3) ** 2
    return VisionShape(
        layers=vision.get("num_hidden_layers", 16),
        hidden_size=hidden,
        intermediate_size=vision.get("intermediate_size", 3072),
        gated=True,
        other_parameters=(3 * vision.get("patch_size", 16) ** 2 + 2 * vision.get("position_embedding_size", 10240))
        * hidden,
        projector_parameters=hidden * text_width,
        projector_width=hidden // patches_per_token,
        patches_per_token=patches_per_token,
        has_dense_mask=True,
    )


def _mllama(cfg: HfConfig, text_width: int) -> VisionShape:
    vision = cfg["vision_config"]
    hidden, patch = vision.get("hidden_size", 1280), vision.get("patch_size", 14)
    tiles = vision.get("max_num_tiles", 4)
    patches = (vision.get("image_size", 448) // patch) ** 2 + 1
    layouts = 1 + len(vision.get("supported_aspect_ratios") or range(8))
    output = vision.get("vision_output_dim", 7680)
    return VisionShape(
        layers=vision.get("num_hidden_layers", 32) + vision.get("num_global_layers", 8),
        hidden_size=hidden,
        intermediate_size=vision.get("intermediate_size", 5120),
        other_parameters=(3 * patch**2 + patches + layouts * tiles * (patches + 2)) * hidden,
        projector_parameters=output * text_width,
        projector_width=output,
        patches_per_token=tiles * patches,
        has_dense_mask=True,
        has_cross_attention=True,
    )


VISION_BUILDERS: Mapping[str, Callable[[HfConfig, int], VisionShape]] = {
    "gemma4": _gemma4,
    "idefics3": _idefics3,
    "mllama": _mllama,
    "qwen3_5": _qwen3_5,
    "qwen3_5_moe": _qwen3_5,
}


def vision_shape_of(cfg: HfConfig, text_width: int) -> VisionShape:
    """Build a tower's shape from the content of a config.json. Raises CannotEstimate."""
    if cfg.get("model_type") not in VISION_BUILDERS or not cfg.get("vision_config"):
        raise CannotEstimate("it has no formula for its vision tower")
    try:
        return VISION_BUILDERS[cfg["model_type"]](cfg, text_width)
    except (TypeError, AttributeError, ZeroDivisionError) as error:
        raise CannotEstimate(f"the vision_config in its config.json is not as expected ({error})") from error


@lru_cache(maxsize=16)
def with_vision(
    shape: ModelShape, vision: VisionShape, train_vision: TrainVision, cross_attention_layers: tuple[int, ...]
) -> ModelShape:
    """Add the weights that a job with pictures loads. A cross-attention layer has the size of an ordinary one."""
    trainable = vision.trainable_parameters(train_vision)
    parameters = vision.trainable_parameters("all")
    added_blocks = shape.blocks[:1] * len(cross_attention_layers)
    loaded = parameters + sum(block.parameters for block in added_blocks)
    unused = shape.unused_parameters - loaded
    return replace(
        shape,
        blocks=shape.blocks + added_blocks,
        layer_numbers=shape.layer_numbers + cross_attention_layers,
        trainable_vision_parameters=trainable,
        frozen_vision_parameters=parameters - trainable,
        unused_parameters=unused if unused > loaded * _UNCOUNTED_SHARE else 0,
    )
