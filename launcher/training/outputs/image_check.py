"""The part of an export's check that covers a picture: its tokens, its pixels, and the logits that follow it."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from launcher.data.examples import TokenSequence
from launcher.data.formats.prompts import Prompt
from launcher.data.images.families import require_family
from launcher.data.images.markers import image_marker
from launcher.data.images.store import add_image
from launcher.data.tokenization.chat_template import ChatTemplate
from launcher.data.tokenization.images import ImageTokens, load_image_processor
from launcher.data.tokenization.rendering import render_prompt_with_images
from launcher.training.model.source import ModelSource
from launcher.training.model.vision.encoder import ImageEncoder

_SIZE = (900, 600)  # Large enough that a limit on its tokens matters.
_QUESTION = "What is in this picture?"


def _add_picture() -> str:
    colors = np.random.RandomState(0).randint(0, 256, (6, 9, 3), np.uint8)
    content = io.BytesIO()
    Image.fromarray(colors).resize(_SIZE, Image.Resampling.NEAREST).save(content, "PNG")
    return add_image(content.getvalue())


class ImageCheck:
    """One question about a drawn picture, tokenized as in training. The arguments are the trained model's."""

    def __init__(self, source: ModelSource, tokenizer: Any, variables: dict[str, Any], system: list[Any]) -> None:
        self._files = source.tokenizer_files()
        self._processor = load_image_processor(self._files)
        self._family = require_family(json.loads(source.config.to_json_string()), source.name)
        self._digest = _add_picture()
        turns: list[Any] = [*system, {"role": "user", "content": image_marker(self._digest) + _QUESTION}]
        template = ChatTemplate(self._files.load(), tokenizer.chat_template, ImageTokens(self._files))
        ids, images = render_prompt_with_images(Prompt(turns, [], {}, None, False, variables), template)
        self._sequence = TokenSequence(np.array(ids, np.int32), np.zeros(len(ids), np.bool_), images)

    def processor_problem(self, exported: Path, tokenizer: Any) -> str | None:
        """Say how the processor in `exported`, with this tokenizer, differs from training. None if it does not."""
        try:
            processor = self._family(exported, self._files.load().ids, None)
        except OSError:
            return "it has no image processor"
        parts = [{"type": "image"}, {"type": "text", "text": _QUESTION}]
        chat = [{"role": "user", "content": parts}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
        placeholders = processor.token_ids(self._digest)
        expanded = [each for token in ids for each in (placeholders if token == processor.image_token_id else [token])]
        if expanded != self._sequence.ids.tolist():
            return "a prompt with a picture has other tokens"
        expected, actual = (each.pixels(self._digest)["pixel_values"] for each in (self._processor, processor))
        return None if np.array_equal(expected, actual) else "its image processor gives other pixels"

    def logits(self, network: Any) -> torch.Tensor:
        """Return the logits of the text after the picture, from a transformers model in float32 on the CPU."""
        sequence = self._sequence
        encoder = ImageEncoder(network, lambda: self._files, "none", torch.float32, torch.device("cpu"))
        encoder.uses_cache = False
        length = len(sequence.ids)
        batch = encoder.batch([sequence], [np.arange(length)], (1, length))
        inputs = encoder.family.model_inputs(batch, packed=False)
        with encoder.family.with_features(batch, packed=False):
            output = network(input_ids=torch.from_numpy(sequence.ids).long()[None], use_cache=False, **inputs)
        return output.logits[0, sequence.images[0].stop :].clone()
