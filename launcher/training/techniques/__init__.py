"""Each technique gives the one loop its examples and its objective."""

from launcher.recipe.schema.technique import Dpo
from launcher.training.techniques.preference import Preference
from launcher.training.techniques.protocol import Parts, Technique
from launcher.training.techniques.supervised import Supervised


def technique_for(parts: Parts) -> Technique:
    settings = parts.config.recipes.technique
    if isinstance(settings, Dpo):
        return Preference(parts, settings)
    return Supervised(parts)
