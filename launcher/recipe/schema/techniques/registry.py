"""The table of techniques. It has no fallback: a name that is missing here is an error.

To add a technique, write a `TechniqueConfig` subclass and a `Technique` subclass, and add one line to `TECHNIQUES`.
docs/contributing.md has an example. Classes are named as text, because importing the second one imports torch.
`technique=NAME` then works. A file in recipes_collection/technique/ is needed only to set defaults, or for plain Hydra.
"""

from dataclasses import dataclass
from functools import cache
from pkgutil import resolve_name

from launcher.recipe.schema.techniques.base import JobKind, TechniqueConfig

_CONFIGS = "launcher.recipe.schema.techniques"
_TRAINING = "launcher.training.techniques"


@dataclass(frozen=True)
class Registration:
    """Where a technique's two classes are."""

    config: str  # `MODULE:CLASS` of the TechniqueConfig.
    runtime: str | None = None  # `MODULE:CLASS` of the Technique. Only a technique that trains has one.


TECHNIQUES = {
    "sft": Registration(f"{_CONFIGS}.sft:SftConfig", f"{_TRAINING}.sft:Sft"),
    "pretrain": Registration(f"{_CONFIGS}.sft:PretrainConfig", f"{_TRAINING}.sft:Sft"),
    "dpo": Registration(f"{_CONFIGS}.dpo:DpoConfig", f"{_TRAINING}.dpo:Dpo"),
    "rlvr": Registration(f"{_CONFIGS}.grpo:RlvrConfig", f"{_TRAINING}.grpo:Grpo"),
    "rlaif": Registration(f"{_CONFIGS}.grpo:RlaifConfig", f"{_TRAINING}.grpo:Grpo"),
    "mtrl": Registration(f"{_CONFIGS}.grpo:MtrlConfig", f"{_TRAINING}.grpo:Grpo"),
    "distill": Registration(f"{_CONFIGS}.distill:DistillConfig", f"{_TRAINING}.distill:Distill"),
    "evaluate": Registration(f"{_CONFIGS}.other_jobs:EvaluateConfig"),
    "script": Registration(f"{_CONFIGS}.other_jobs:ScriptConfig"),
}
TECHNIQUE_ALIASES = {"grpo": "rlvr"}  # Composition replaces these, so they name no run and are never saved.


@cache
def config_class(name: str) -> type[TechniqueConfig]:
    """Import a technique's config class, and check that it agrees with its line in `TECHNIQUES`."""
    registration = TECHNIQUES[name]
    found = resolve_name(registration.config)
    if not (isinstance(found, type) and issubclass(found, TechniqueConfig)):
        raise TypeError(f"technique={name} is registered with {registration.config}, which is no TechniqueConfig.")
    if found.technique_name() != name:
        raise TypeError(f"technique={name} is registered with {found.__name__}, which needs `name: Literal[{name!r}]`.")
    if found.job_kind == "train" and registration.runtime is None:
        raise TypeError(f"technique={name} trains, so its registration must name a Technique class.")
    if found.job_kind != "train" and registration.runtime is not None:
        raise TypeError(f"technique={name} has job_kind {found.job_kind!r}, so {registration.runtime} would never run.")
    return found


def find_config_class(name: object) -> type[TechniqueConfig] | None:
    """Return the config class for a name that has not been validated yet. None if there is no such technique."""
    return config_class(name) if isinstance(name, str) and name in TECHNIQUES else None


def job_kind_of(name: object) -> JobKind | None:
    found = find_config_class(name)
    return found.job_kind if found else None
