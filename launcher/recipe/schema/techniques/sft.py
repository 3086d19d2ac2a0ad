"""`recipes.technique` for supervised fine-tuning and continued pretraining."""

from typing import Literal

from pydantic import Field

from launcher.recipe.schema.data import Source
from launcher.recipe.schema.techniques.base import ComputeProfile, ExtraData, TechniqueConfig


class SftConfig(TechniqueConfig):
    """`technique=sft`. Its keys are those of the guard against forgetting."""

    job_kind = "train"
    data_kind = "chat"

    name: Literal["sft"]
    """Supervised fine-tuning (SFT), with the loss on the assistant's turns only."""
    kl_weight: float | None = Field(default=None, ge=0)
    """Weight of a KL divergence to the model as it started, against catastrophic forgetting. If it is given, even as
    0, validation reports `val_kl`."""
    kl_data: Source | list[Source] | None = None
    """General text on which the KL divergence is computed, given like `data.train`. By default, the training data."""
    kl_data_ratio: float = Field(default=0.25, gt=0, le=64)
    """Pieces of `kl_data` in a step, for each of its training examples."""
    kl_max_length: int = Field(default=256, ge=2)
    """The length in tokens of the pieces that `kl_data` is cut into."""

    def compute_profile(self) -> ComputeProfile:
        if self.kl_weight is None:
            return ComputeProfile()
        general_text = ExtraData("technique.kl_data", self.kl_max_length, self.kl_data_ratio if self.kl_weight else 0)
        return ComputeProfile(
            reference="each_micro_batch" if self.kl_weight else "validation",
            extra_data=general_text if self.kl_data else None,
        )

    def validation_metrics(self) -> list[str]:
        return ["val_loss"] if self.kl_weight is None else ["val_loss", "val_kl"]

    def unused_keys(self) -> dict[str, str]:
        if self.kl_weight is None:
            return dict.fromkeys(("kl_data", "kl_data_ratio", "kl_max_length"), "technique.kl_weight is not given")
        if not self.kl_data:
            return dict.fromkeys(("kl_data_ratio", "kl_max_length"), "technique.kl_data is not given")
        return {} if self.kl_weight else {"kl_data_ratio": "with kl_weight=0, only validation reads kl_data"}


class PretrainConfig(TechniqueConfig):
    """`technique=pretrain`, which has no keys of its own."""

    job_kind = "train"
    data_kind = "text"

    name: Literal["pretrain"]
    """Continued pretraining on raw text."""

    def compute_profile(self) -> ComputeProfile:
        return ComputeProfile()
