"""`recipes.technique`: one class for each technique, with that technique's own keys."""

from typing import Annotated, Literal

from pydantic import Field

from launcher.recipe.schema.base import Section, ShippedOrInputPath


class Sft(Section):
    name: Literal["sft"]
    """Supervised fine-tuning on the assistant's turns."""


class Pretrain(Section):
    name: Literal["pretrain"]
    """Continued pretraining on raw text."""


class Script(Section):
    name: Literal["script"]
    """Run your own Python script in every worker, with torch.distributed's variables set."""
    entry_script: ShippedOrInputPath
    """The script, or `builtin:all_reduce` for a check of the network."""
    args: list[str] = Field(default_factory=list)
    """The script's arguments."""


Technique = Annotated[Sft | Pretrain | Script, Field(discriminator="name")]
