"""The way through: load a recipe, plan it, launch it, and follow the run."""

from launcher.api.launching import launch, resume
from launcher.api.planning import plan
from launcher.api.run import Run
from launcher.recipe.compose import load

__all__ = ["Run", "launch", "load", "plan", "resume"]
