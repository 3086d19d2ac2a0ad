"""Gemma 4. In the larger models, a picture's tokens all see each other in the layers with a sliding window.

transformers makes the per-layer inputs of a placeholder from the pad token and its features, once those are embedded.
"""

from typing import Any

import torch

from launcher.training.model.attention import AttentionFunction
from launcher.training.model.vision.family import (
    ImageBatch,
    ProcessorOutput,
    VisionFamily,
    image_token_types,
    to_device,
)
from launcher.training.model.vision.grouped_attention import GroupedAttention


class Gemma4(VisionFamily):
    tower_name = "model.vision_tower"
    projector_name = "model.embed_vision"

    def encode(self, pixel_values: torch.Tensor, inputs: ProcessorOutput) -> torch.Tensor:
        positions = to_device(inputs["image_position_ids"], pixel_values.device)
        return self.tower(pixel_values, pixel_position_ids=positions).last_hidden_state

    def model_inputs(self, batch: ImageBatch, *, packed: bool) -> dict[str, Any]:
        if packed or not batch.has_images:
            return {}
        return {"mm_token_type_ids": to_device(image_token_types(batch), batch.features.device)}

    def packed_attention(self, attend: AttentionFunction, batch: ImageBatch) -> AttentionFunction:
        config = self.network.config.get_text_config()
        if config.use_bidirectional_attention != "vision" or not batch.has_images:
            return attend
        queries, keys = {}, {}  # By a picture's first token, so that one in a shared prefix is there once.
        for token_indices, images in batch.sequences:
            for image in images:
                start, stop = image.tokens[0], image.tokens[-1] + 1
                queries[token_indices[start]] = token_indices[start:stop]
                keys[token_indices[start]] = token_indices[max(0, start - config.sliding_window + 1) : stop]
        pictures = GroupedAttention(list(queries.values()), list(keys.values()), batch.features.device)

        def attend_within_pictures(layer: Any, *tensors: torch.Tensor, **options: Any) -> torch.Tensor:
            output = attend(layer, *tensors, **options)
            if not (window := options["window"]):
                return output
            return pictures.overwrite(output, tensors, window, scale=options["scale"], dropout_p=options["dropout_p"])

        return attend_within_pictures
