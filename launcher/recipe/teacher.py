"""The config of a job's frozen second model. With it, all that loads, checks or sizes a model serves that one too."""

from collections.abc import Iterator
from contextlib import contextmanager

from launcher.recipe.schema import Config, Recipe
from launcher.recipe.schema.model import Model, Tuning
from launcher.recipe.schema.techniques.base import TEACHER_KEY
from launcher.support.errors import Refusal

_SAME_AS_THE_STUDENT = {"hf_access_token", "dtype", "chat_template", "special_tokens", "trust_remote_code"}


def _frozen_config(config: Config, model: Model, *, load_in_4bit: bool = False) -> Config:
    tuning = Tuning(method="qlora" if load_in_4bit else "lora")  # A frozen model gets no adapters from it.
    training = config.recipes.training.model_copy(update={"compile": False, "fp8": False, "router_aux_loss": False})
    recipe = config.recipes.model_copy(update={"model": model, "tuning": tuning, "training": training})
    return config.model_copy(update={"recipes": recipe})


def teacher_config(config: Config) -> Config | None:
    """Return a config whose model is the technique's teacher, or None if it has none."""
    teacher = config.recipes.technique.compute_profile().teacher
    if teacher is None:
        return None
    shared = config.recipes.model.model_dump(include=_SAME_AS_THE_STUDENT)
    if config.recipes.model.rope_scaling:  # Its context window may differ from the student's.
        shared["rope_scaling"] = "auto"
    model = Model(name_or_path=teacher.name_or_path, revision=teacher.revision, **shared)
    return _frozen_config(config, model, load_in_4bit=teacher.load_in_4bit)


def keeps_starting_model(recipe: Recipe) -> bool:
    """Tell whether the model as it started stays on the device."""
    return recipe.technique.compute_profile().reference in ("each_micro_batch", "validation")


def starting_copy_config(config: Config) -> Config | None:
    """Return the config of a frozen copy of the starting model, if the job needs one. With adapters it does not."""
    recipe = config.recipes
    needs_copy = keeps_starting_model(recipe) and not recipe.tuning.uses_adapters
    return _frozen_config(config, recipe.model) if needs_copy else None


@contextmanager
def naming_the_teacher() -> Iterator[None]:
    """Make a refusal in the block name the teacher's keys in place of the model's."""
    try:
        yield
    except Refusal as refusal:
        problems = (
            problem.replace("recipes.model.name_or_path", TEACHER_KEY).replace(
                "recipes.model.revision", f"{TEACHER_KEY}_revision"
            )
            for problem in refusal.problems
        )
        raise type(refusal)(*problems) from refusal
