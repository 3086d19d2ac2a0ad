"""Pictures in a chat template's text, and in its tokens.

A turn's markers go to the template as image parts, and its text comes back with the markers where it put them. That
text is tokenized with one image token for each, which then becomes the picture's placeholder tokens.
"""

import re
from array import array
from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from launcher.data.examples import ImageSpan
from launcher.data.files.limits import BadRecord
from launcher.data.files.listing import OutOfReach
from launcher.data.files.remote import describe_hub_error
from launcher.data.formats.messages import Tool, Turn
from launcher.data.images.families import family_of, require_family
from launcher.data.images.markers import IMAGE_TAG, MARKER, digests_in, image_marker
from launcher.data.images.processor import PROCESSOR_FILES, ImageProcessor
from launcher.data.model.config import model_config
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.support.errors import Refusal

_LITERAL = "\ufdd2"  # While a template renders, it stands for an image token that is only a user's text.
Render = Callable[[list[Any], list[Tool] | None], str]


class MaskedIds(NamedTuple):
    """One sequence, in types that pass cheaply between processes."""

    ids: "array[int]"
    loss_mask: bytes
    images: tuple[ImageSpan, ...] = ()

    def truncate(self, length: int) -> "MaskedIds":
        """Keep at most `length` tokens, and end at a label. A picture has none, so it is kept or cut off whole."""
        end = self.loss_mask.rfind(1, 0, length) + 1
        return MaskedIds(self.ids[:end], self.loss_mask[:end], tuple(each for each in self.images if each.stop <= end))


def _fetch_processor_files(files: TokenizerFiles) -> None:
    """Download the processor's files to the tokenizer's, if those are from the Hub. Only pictures need them."""
    problem = "Save the model's processor into its folder"
    if files.folder.parent.name == "snapshots" and str(files.folder) != files.name:
        from huggingface_hub import hf_hub_download

        for name in PROCESSOR_FILES:
            try:
                hf_hub_download(files.name, name, revision=files.folder.name, token=files.hub_token)
            except Exception as error:  # Most models have only one of the two.
                problem = f"From the hub: {describe_hub_error(error)}"
    if not any((files.folder / name).is_file() for name in PROCESSOR_FILES):
        raise OutOfReach(f"The data has pictures, and {files.name} has no {PROCESSOR_FILES[0]}. {problem}.")


@lru_cache(maxsize=4)
def load_image_processor(files: TokenizerFiles) -> ImageProcessor:
    """Return the model's image processor, within `data.image_max_tokens`. A model that takes no pictures is refused."""
    family = require_family(model_config(files.folder), files.name)
    _fetch_processor_files(files)
    try:
        return family(files.folder, files.load().ids, files.image_max_tokens)
    except OSError as error:
        raise OutOfReach(f"Cannot load the image processor of {files.name}: {error}") from error


def has_images(turns: list[Turn]) -> bool:
    return any(digests_in(turn["content"]) for turn in turns)


def _replaced(value: Any, old: str, new: str) -> Any:
    if isinstance(value, dict):
        return {key: _replaced(item, old, new) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, old, new) for item in value]
    return value.replace(old, new) if isinstance(value, str) else value


def _as_parts(turn: Turn) -> dict[str, Any]:
    """Rewrite a turn with pictures as transformers' processors take it."""
    pieces = MARKER.split(turn["content"])  # Texts, with a digest between each two.
    parts = [{"type": "image"} if at % 2 else {"type": "text", "text": text} for at, text in enumerate(pieces) if text]
    return {**turn, "content": parts} if len(pieces) > 1 else dict(turn)


class ImageTokens:
    """Puts one model's image tokens into texts and sequences. Its processor is loaded for the first picture."""

    def __init__(self, files: TokenizerFiles) -> None:
        self._files = files
        self._family = family_of(model_config(files.folder))
        self.token = self._family.image_token if self._family else None
        self._pattern = re.compile(f"{MARKER.pattern}|{re.escape(self.token)}") if self.token else MARKER

    @property
    def processor(self) -> ImageProcessor:
        return load_image_processor(self._files)

    def render(self, render: Render, turns: list[Turn], tools: list[Tool] | None, *, as_parts: bool) -> str | None:
        """Render turns that have pictures. None if the template left one out. Without `as_parts`, it sees only text."""
        token = self.processor.image_token
        digests = [digest for turn in turns for digest in digests_in(turn["content"])]
        shown: list[Any] = _replaced(turns, token, _LITERAL)
        if as_parts:
            shown = list(map(_as_parts, shown))
        else:
            shown = [
                turn | {"content": MARKER.sub(token.join(self.processor.around), turn["content"])} for turn in shown
            ]
        first, *rest = render(shown, _replaced(tools, token, _LITERAL)).split(token)
        if len(rest) != len(digests):
            return None
        text = first + "".join(image_marker(digest) + after for digest, after in zip(digests, rest, strict=True))
        return text.replace(_LITERAL, token)

    def concern(self, text: str) -> bool:
        """Tell whether a rendered text needs `expand`. One with no picture keeps the tokenizer's own tokens.

        The exception is an image token spelled `<image>`, which ordinary text has too.
        """
        return bool(digests_in(text)) or (self.token == IMAGE_TAG and IMAGE_TAG in text)

    def with_tokens(self, text: str) -> str:
        """Return the text to tokenize, which has the image token in the place of each marker."""
        return MARKER.sub(lambda _: self.processor.image_token, text)

    def moved(self, text: str, spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
        """Return where spans of a text are in `with_tokens(text)`."""
        markers = list(MARKER.finditer(text))
        ends = [marker.end() for marker in markers]
        shortening = len(markers[0][0]) - len(self.processor.image_token) if markers else 0  # By each marker.

        def move(position: int) -> int:
            return position - shortening * bisect_right(ends, position)

        return [(move(start), move(end)) for start, end in spans]

    def expand(self, text: str, sequence: MaskedIds) -> MaskedIds:
        """Replace each image token in the tokens of `with_tokens(text)`, or of its start.

        That of a picture becomes its placeholders, which are never labels. That of a user's text is spelled out.
        """
        tokenizer = self._files.load()
        token = self.token or self.processor.image_token
        token_id = tokenizer.backend.token_to_id(token)
        places = [at for at, each in enumerate(sequence.ids) if each == token_id]
        ids = array("i")
        loss_mask = bytearray()
        images = []
        position = 0
        for place, found in zip(places, self._pattern.finditer(text), strict=False):
            ids += sequence.ids[position:place]
            loss_mask += sequence.loss_mask[position:place]
            if digest := found[1]:
                inserted = self._placeholders(digest)
                images.append(ImageSpan(digest, len(ids), len(ids) + len(inserted)))
            else:
                inserted = tokenizer.continuing_ids(token[:1]) + tokenizer.continuing_ids(token[1:])
            ids.extend(inserted)
            loss_mask += (b"\0" if digest else sequence.loss_mask[place : place + 1]) * len(inserted)
            position = place + 1
        return MaskedIds(ids + sequence.ids[position:], bytes(loss_mask) + sequence.loss_mask[position:], tuple(images))

    def _placeholders(self, digest: str) -> list[int]:
        processor = self.processor
        try:
            return processor.token_ids(digest)
        except (BadRecord, Refusal):
            raise
        except (ArithmeticError, ValueError) as error:
            raise BadRecord(f"the image processor of {processor.name} cannot take a picture: {error}") from error
