"""A model's image processor: the tokens that stand for a picture, and the pixels that its vision tower takes."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from launcher.data.cache import stable_hash
from launcher.data.images.store import image_size, load_image
from launcher.support.errors import Refusal
from launcher.support.files import read_json

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


class ImageProcessor(ABC):
    """One family's use of transformers' PIL image processor, which needs neither torch nor torchvision.

    To add a family, subclass this in `families.py`, and add it to `FAMILIES` there.
    """

    name: ClassVar[str]
    image_token: ClassVar[str]  # The chat template writes it once for each picture. The features take its places.
    around: ClassVar[tuple[str, str]] = ("", "")  # What the model's own chat template writes before and after it.
    transformers_class: ClassVar[str]  # Under `transformers.models`.

    def __init__(self, folder: Path, tokenize: Callable[[str], list[int]], max_tokens: int | None) -> None:
        """`folder` has the model's processor files, and `max_tokens` is `data.image_max_tokens`."""
        if len(ids := tokenize(self.image_token)) != 1:
            raise Refusal(f"The tokenizer lacks {self.image_token}, which {self.name} needs. Use the model's own.")
        self.image_token_id = ids[0]
        self.max_tokens = max_tokens
        self.processor_config = read_json(folder / "processor_config.json") or {}
        module, _, class_name = self.transformers_class.rpartition(".")
        self.backend: Any = getattr(import_module(f"transformers.models.{module}"), class_name).from_pretrained(folder)
        if max_tokens:
            self._limit_tokens(max_tokens)
        self._tokenize = lru_cache(maxsize=1024)(tokenize)

    @abstractmethod
    def _limit_tokens(self, max_tokens: int) -> None:
        """Change the settings of `backend`, so that an exported processor gives the same tokens as training did."""

    @abstractmethod
    def _placeholder(self, width: int, height: int) -> str:
        """Return the text that the family's processor puts in the place of `image_token`."""

    def _fitted(self, width: int, height: int) -> tuple[int, int]:
        """Return the size to give a picture before `backend` sees it."""
        return width, height

    def _require_at_least(self, min_tokens: int) -> None:
        if self.max_tokens and self.max_tokens < min_tokens:
            raise Refusal(
                f"recipes.data.image_max_tokens={self.max_tokens}: {self.name} needs at least {min_tokens} tokens "
                f"for a picture. Set it to {min_tokens} or more."
            )

    @property
    def key(self) -> str:
        """A hash of all that decides a picture's tokens and pixels, for the keys of caches."""
        return stable_hash(self.name, self.backend.to_json_string(), self.processor_config, self.max_tokens)

    def token_ids(self, digest: str) -> list[int]:
        """Return the tokens of a picture's `ImageSpan`: `image_token_id` for each feature, and any that mark tiles."""
        return list(self._tokenize(self._placeholder(*self._fitted(*image_size(digest)))))

    def pixels(self, digest: str) -> dict[str, NDArray[Any]]:
        """Return transformers' output for a batch of this one picture: `pixel_values`, and the family's own keys."""
        image = load_image(digest)
        if (size := self._fitted(*image.size)) != image.size:
            image = image.resize(size)
        return {name: np.asarray(value) for name, value in self.backend([[image]], return_tensors="np").items()}
