"""Llama 4. A picture's tiles are ordinary tokens to the text model."""

import torch

from launcher.training.model.vision.family import ProcessorOutput, VisionFamily


class Llama4(VisionFamily):
    tower_name = "vision_model"
    projector_name = "multi_modal_projector"

    def encode(self, inputs: ProcessorOutput) -> torch.Tensor:
        return self.tower(inputs["pixel_values"], return_dict=True).last_hidden_state
