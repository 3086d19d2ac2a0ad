"""Downloads and checks a technique's teacher."""

from pathlib import Path

from launcher.data.teacher import require_compatible_teacher
from launcher.recipe.schema import Config
from launcher.recipe.teacher import naming_the_teacher, teacher_config
from launcher.training.model.source import ModelSource


def download_teacher(config: Config) -> Path | None:
    """Return the folder with the teacher's weights, or None if there is no teacher. Its tokenizer is checked first."""
    teacher = teacher_config(config)
    if teacher is None:
        return None
    require_compatible_teacher(config)
    with naming_the_teacher():
        return ModelSource(teacher).folder
