"""The families of vision-language models whose pictures we can process, by the `model_type` of their config.json."""

import math
from collections.abc import Mapping
from typing import Any

from launcher.data.images.processor import ImageProcessor
from launcher.support.errors import Refusal


class Idefics3(ImageProcessor):
    """A picture becomes rows of square tiles and then one tile of the whole, each with `image_seq_len` tokens."""

    name = "SmolVLM (Idefics3)"
    image_token = "<image>"
    transformers_class = "idefics3.image_processing_pil_idefics3.Idefics3ImageProcessorPil"

    @property
    def _tile_tokens(self) -> int:
        return int(self.processor_config.get("image_seq_len", 169))  # The default of transformers' processor.

    def _limit_tokens(self, max_tokens: int) -> None:
        self._require_at_least(self._tile_tokens)
        tile = self.backend.max_image_size["longest_edge"]
        tiles_per_side = math.isqrt(max_tokens // self._tile_tokens - 1)
        if tiles_per_side < 2:
            self.backend.do_image_splitting = False
        longest_edge = min(self.backend.size.longest_edge, max(1, tiles_per_side) * tile)
        self.backend.size = type(self.backend.size)(longest_edge=longest_edge)

    def _placeholder(self, width: int, height: int) -> str:
        _, rows, columns = self.backend.get_number_of_image_patches(height, width, {})
        edge = "<fake_token_around_image>"
        features = self.image_token * self._tile_tokens
        text = ""
        for row in range(1, rows + 1):
            text += "".join(f"{edge}<row_{row}_col_{column}>{features}" for column in range(1, columns + 1)) + "\n"
        return (f"{text}\n" if rows else "") + f"{edge}<global-img>{features}{edge}"


class Qwen(ImageProcessor):
    """A picture keeps its shape, and each square of `merge_size` x `merge_size` patches becomes one token."""

    name = "Qwen 3.5"
    image_token = "<|image_pad|>"
    around = ("<|vision_start|>", "<|vision_end|>")
    transformers_class = "qwen2_vl.image_processing_pil_qwen2_vl.Qwen2VLImageProcessorPil"
    _MAX_ASPECT_RATIO = 200  # transformers refuses more.

    @property
    def _token_side(self) -> int:
        return int(self.backend.patch_size * self.backend.merge_size)

    def _limit_tokens(self, max_tokens: int) -> None:
        size = self.backend.size  # Despite their names, its edges are numbers of pixels.
        most = min(size.longest_edge, max_tokens * self._token_side**2)
        # A small picture is scaled up to the least, and then each side is rounded up.
        least = size.shortest_edge if most == size.longest_edge else min(size.shortest_edge, most // 4)
        self.backend.size = type(size)(shortest_edge=least, longest_edge=most)

    def _tokens(self, width: int, height: int) -> int:
        return int(self.backend.get_number_of_image_patches(height, width, {}) // self.backend.merge_size**2)

    def _fitted(self, width: int, height: int) -> tuple[int, int]:
        """Squeeze a strip so thin that transformers would refuse it, or would take more than `max_tokens` for it."""
        short, long = sorted((width, height))
        if long <= short * self._MAX_ASPECT_RATIO and self._tokens(width, height) <= (self.max_tokens or math.inf):
            return width, height
        long = self._token_side * min(self._MAX_ASPECT_RATIO, self.max_tokens or self._MAX_ASPECT_RATIO)
        return (long, self._token_side) if width > height else (self._token_side, long)

    def _placeholder(self, width: int, height: int) -> str:
        return self.image_token * self._tokens(width, height)


class Gemma4(ImageProcessor):
    """A picture keeps its shape, and is scaled to fill `max_soft_tokens`."""

    name = "Gemma 4"
    image_token = "<|image|>"
    transformers_class = "gemma4.image_processing_pil_gemma4.Gemma4ImageProcessorPil"
    _BUDGETS = (70, 140, 280, 560, 1120)  # The only ones that the model was trained with.

    def _limit_tokens(self, max_tokens: int) -> None:
        self._require_at_least(self._BUDGETS[0])
        budget = max(each for each in self._BUDGETS if each <= max_tokens)
        self.backend.max_soft_tokens = min(self.backend.max_soft_tokens, budget)

    def _placeholder(self, width: int, height: int) -> str:
        from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

        patch, pooling = self.backend.patch_size, self.backend.pooling_kernel_size
        max_patches = self.backend.max_soft_tokens * pooling**2
        size = get_aspect_ratio_preserving_size(height, width, patch, max_patches, pooling)
        return f"<|image>{self.image_token * (math.prod(size) // (patch * pooling) ** 2)}<image|>"


class Mllama(ImageProcessor):
    """A picture is one token, and the text after it sees its features through cross-attention."""

    name = "Llama 3.2 Vision"
    image_token = "<|image|>"
    transformers_class = "mllama.image_processing_pil_mllama.MllamaImageProcessorPil"

    def _limit_tokens(self, max_tokens: int) -> None:
        """One token is within any limit."""

    def _placeholder(self, width: int, height: int) -> str:
        return self.image_token


FAMILIES: dict[str, type[ImageProcessor]] = {
    "idefics3": Idefics3,
    "qwen3_5": Qwen,
    "qwen3_5_moe": Qwen,
    "gemma4": Gemma4,
    "mllama": Mllama,
}
_WHY_NOT = {"llama4": "transformers has no image processor for Llama 4 that works without torchvision"}


def family_of(model_config: Mapping[str, Any]) -> type[ImageProcessor] | None:
    """Return the family of the model with this config.json, or None if it cannot be given pictures."""
    return FAMILIES.get(model_config.get("model_type", "")) if model_config.get("vision_config") else None


def require_family(model_config: Mapping[str, Any], model_name: str) -> type[ImageProcessor]:
    if family := family_of(model_config):
        return family
    model_type = model_config.get("model_type") or "no model_type"
    problem = "has no vision tower"
    if model_config.get("vision_config"):
        problem = "is not supported with pictures" + (f": {_WHY_NOT[model_type]}" if model_type in _WHY_NOT else "")
    names = ", ".join(dict.fromkeys(each.name for each in FAMILIES.values()))
    raise Refusal(
        f"The data has pictures, and {model_name} ({model_type}) {problem}. Choose a model of one of these families: "
        f"{names}. To train on the text alone, name the pictures' column in recipes.data.ignore_columns."
    )
