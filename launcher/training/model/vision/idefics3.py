"""SmolVLM and Idefics3. A picture's tiles are ordinary tokens to the text model."""

import torch

from launcher.training.model.vision.family import ProcessorOutput, VisionFamily


class Idefics3(VisionFamily):
    tower_name = "model.vision_model"
    projector_name = "model.connector"

    def encode(self, pixel_values: torch.Tensor, inputs: ProcessorOutput) -> torch.Tensor:
        # A picture's tiles all have one size. The processor pads only a batch of several pictures.
        return self.tower(pixel_values=pixel_values.flatten(0, -4)).last_hidden_state
