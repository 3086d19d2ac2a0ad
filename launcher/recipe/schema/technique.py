"""`recipes.technique`: one class for each technique, with that technique's own keys."""

from typing import Annotated, Literal

from pydantic import Field

from launcher.recipe.schema.base import ShippedOrInputPath
from launcher.recipe.schema.technique_base import TechniqueSection
from launcher.recipe.schema.technique_rl import Mtrl, Rlaif, Rlvr


class Sft(TechniqueSection):
    name: Literal["sft"]
    """Supervised fine-tuning on the assistant's turns."""


class Pretrain(TechniqueSection):
    name: Literal["pretrain"]
    """Continued pretraining on raw text."""


class Dpo(TechniqueSection):
    name: Literal["dpo"]
    """Direct preference optimisation on pairs of a chosen and a rejected answer."""
    beta: float = Field(default=0.1, gt=0)
    """The higher, the closer the model stays to the one that it started as."""
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """`ipo` pulls the margin per token towards 1 / (2 beta), where `sigmoid` pushes it up without limit."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=0.5)
    """The share of the pairs that are taken to be labelled the wrong way round."""
    sft_weight: float = Field(default=0.0, ge=0)
    """Weight of an added SFT loss on the chosen answers."""

    def unused_keys(self) -> dict[str, str]:
        return {"label_smoothing": "the ipo loss has none"} if self.loss == "ipo" else {}


class Evaluate(TechniqueSection):
    name: Literal["evaluate"]
    """Score a model, and train nothing. Its keys are under `recipes.evaluation`."""


class Script(TechniqueSection):
    name: Literal["script"]
    """Run your own Python script in every worker, with torch.distributed's variables set."""
    entry_script: ShippedOrInputPath
    """The script, or `builtin:all_reduce` for a check of the network."""
    args: list[str] = Field(default_factory=list)
    """The script's arguments."""


Technique = Annotated[Sft | Pretrain | Dpo | Rlvr | Rlaif | Mtrl | Evaluate | Script, Field(discriminator="name")]
