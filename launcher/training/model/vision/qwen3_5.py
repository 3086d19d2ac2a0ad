"""Qwen 3.5, with multimodal RoPE: each token has a position in time, in height and in width."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers.vision_utils import get_vision_interpolation_indices_and_weights, get_vision_position_ids

from launcher.training.batching.micro_batch import on_device
from launcher.training.model.vision.family import (
    ImageBatch,
    PlacedImage,
    ProcessorOutput,
    VisionFamily,
    image_token_types,
    to_device,
)


class Qwen3_5(VisionFamily):
    tower_name = "model.visual"
    projector_name = "model.visual.merger"

    def encode(self, pixel_values: torch.Tensor, inputs: ProcessorOutput) -> torch.Tensor:
        # With the grid on the device, each of the tower's layers would wait for the GPU to read it back.
        tower, grid = self.tower, inputs["image_grid_thw"]
        indices, weights = get_vision_interpolation_indices_and_weights(
            grid,
            num_grid_per_side=tower.num_grid_per_side,
            mode=tower.interpolation_mode,
            align_corners=tower.interpolation_align_corners,
            spatial_merge_size=tower.spatial_merge_size,
        )
        positions = get_vision_position_ids(grid, tower.spatial_merge_size)
        on_host = {"interp_indices": indices, "interp_weights": weights, "position_ids": positions}
        precomputed = {name: to_device(tensor, pixel_values.device) for name, tensor in on_host.items()}
        return tower(pixel_values, grid_thw=grid, **precomputed).last_hidden_state

    def grid(self, inputs: ProcessorOutput) -> tuple[int, ...]:
        """Return the picture's frames, rows and columns of patches."""
        return tuple(inputs["image_grid_thw"][0].tolist())

    def positions(self, length: int, images: Sequence[PlacedImage]) -> np.ndarray:
        """Return (3, tokens). The text after a picture goes on from the picture's highest position."""
        merge = self.network.config.vision_config.spatial_merge_size
        positions = np.tile(np.arange(length), (3, 1))
        for image in images:
            frames, height, width = image.grid
            first = positions[0, image.tokens[0]]
            within = np.indices((frames, height // merge, width // merge)).reshape(3, -1)
            positions[:, image.tokens] = first + within
            positions[:, image.tokens[-1] + 1 :] -= len(image.tokens) - within.max() - 1
        return positions

    def model_inputs(self, batch: ImageBatch, *, packed: bool) -> dict[str, Any]:
        if not batch.has_images:
            return {}
        if not packed:  # transformers' own positions, which the self-check then compares ours with.
            grids = torch.tensor([image.grid for sequence in batch.sequences for image in sequence.images])
            types = image_token_types(batch)
            position_ids, _ = self.network.model.get_rope_index(types, types, grids)  # Of the ids, it reads the shape.
            return {"position_ids": to_device(position_ids, batch.features.device)}
        positions = np.zeros((3, batch.shape[1]), np.int64)
        for sequence in batch.sequences:
            positions[:, sequence.token_indices] = self.positions(len(sequence.token_indices), sequence.images)
        return {"position_ids": on_device(positions[:, None], batch.features.device)}
