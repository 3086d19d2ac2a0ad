"""Pictures for the self-check's samples. They are drawn small, since the data's own can have thousands of tokens."""

import io
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from launcher.data.examples import Example, ImageSpan, TokenSequence
from launcher.data.images.processor import ImageProcessor
from launcher.data.images.store import add_image
from launcher.data.prefixes import TokenIds

_SIZES = (96, 160), (160, 64)  # Not square, so that height and width cannot be confused.
_TOKENS_BEFORE = 8


def without_images(sequence: TokenSequence) -> TokenIds:
    """Return the tokens of a sequence's text."""
    is_text = np.ones(len(sequence.ids), np.bool_)
    for span in sequence.images:
        is_text[span.start : span.stop] = False
    return sequence.ids[is_text]


def _draw_image(number: int) -> str:
    """Put a picture of random colours into the store, and return its digest."""
    from PIL import Image

    colours = np.random.RandomState(number).randint(256, size=(4, 4, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(colours).resize(_SIZES[number]).save(file, "PNG")
    return add_image(file.getvalue())


def _with_image(example: Example, digest: str, processor: ImageProcessor) -> Example:
    text = example.sequences[0]
    start = min(_TOKENS_BEFORE, len(text.ids) - 1)
    tokens = processor.token_ids(digest)
    ids = np.insert(text.ids, start, tokens)
    loss_mask = np.insert(text.loss_mask, start, [False] * len(tokens))
    return replace(
        example, sequences=(TokenSequence(ids, loss_mask, (ImageSpan(digest, start, start + len(tokens)),)),)
    )


def with_images(examples: Sequence[Example], processor: ImageProcessor) -> list[Example]:
    """Put one picture into the first two examples, which share a prefix, and another into the third."""
    first, second = _draw_image(0), _draw_image(1)
    pictured = zip(examples, (first, first, second), strict=False)
    return [*(_with_image(example, digest, processor) for example, digest in pictured), *examples[3:]]
