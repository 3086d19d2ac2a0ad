"""Check that a teacher can teach the student: it is a full model, and each token id means the same to both."""

import logging
from pathlib import Path

from launcher.data.files.listing import OutOfReach
from launcher.data.formats.messages import Turn
from launcher.data.model.adapter import system_prompt_of, template_kwargs_of
from launcher.data.model.config import context_window, model_config, position_limit, text_config
from launcher.data.model.rope_scaling import rope_settings
from launcher.data.tokenization.chat_template import TemplateError, load_template
from launcher.data.tokenization.images import load_image_processor
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.recipe.schema import Config
from launcher.recipe.schema.base import exists
from launcher.recipe.schema.model import ADAPTER_CONFIG
from launcher.recipe.schema.techniques.base import TEACHER_KEY
from launcher.recipe.teacher import naming_the_teacher, teacher_config
from launcher.support.errors import Refusal

logger = logging.getLogger(__name__)


def _require_full_model(name: str) -> None:
    if not exists(name) or model_config(Path(name)):
        return
    if (Path(name) / ADAPTER_CONFIG).exists():
        raise Refusal(f"{TEACHER_KEY}: {name} holds only an adapter. Name its run's folder, or merge it first.")
    raise Refusal(f"{TEACHER_KEY}: {name} has no config.json. Name a model's folder, a run or a Hub id.")


def _require_same_tokens(student: TokenizerFiles, teacher: TokenizerFiles) -> None:
    """Compare the tokenizers. Both have `model.special_tokens` by now, and the embeddings' spare rows do not count."""
    ours, theirs = (files.load().backend.get_vocab() for files in (student, teacher))
    if ours == theirs:
        return
    differing = sorted({*ours.items()} ^ {*theirs.items()}, key=lambda entry: (entry[1], entry[0]))
    token = differing[0][0]
    fix = "Choose a teacher of the student's family, or train with technique=sft on answers that this one generates."
    if ours.items() <= theirs.items() or theirs.items() <= ours.items():
        fix = "One only has more tokens. List those in recipes.model.special_tokens, in the order of their ids."
    raise Refusal(
        f"{TEACHER_KEY}: {teacher.name} has another tokenizer than {student.name}. They have {len(theirs):,} and "
        f"{len(ours):,} tokens, and the first that differs, {token!r}, has the ids {theirs.get(token, 'none')} and "
        f"{ours.get(token, 'none')}. {fix}"
    )


def require_compatible_teacher(config: Config) -> None:
    """Refuse a teacher that cannot score the student's tokens. Raises OutOfReach if either is not accessible."""
    teacher = teacher_config(config)
    assert teacher
    _require_full_model(teacher.recipes.model.name_or_path)
    with naming_the_teacher():
        files = TokenizerFiles.of(teacher)
    _require_same_tokens(TokenizerFiles.of(config), files)
    if (limit := position_limit(text_config(files.folder))) and config.recipes.data.max_length > limit:
        raise Refusal(f"{TEACHER_KEY}: {files.name} has only {limit:,} positions. Add recipes.data.max_length={limit}.")
    quantization = model_config(files.folder).get("quantization_config") or {}
    if quantization.get("quant_method") == "bitsandbytes":
        raise Refusal(
            f"{TEACHER_KEY}: {files.name} was saved by bitsandbytes, and cannot be loaded. Name the unquantized model, "
            f"and add {TEACHER_KEY}_load_in_4bit=true."
        )
    if teacher.recipes.tuning.method == "qlora" and quantization:
        raise Refusal(f"{TEACHER_KEY}: {files.name} is quantized already. Remove {TEACHER_KEY}_load_in_4bit.")


def require_same_image_processor(config: Config) -> None:
    """Refuse a teacher for which a picture would need other placeholder tokens than the student's."""
    teacher = teacher_config(config)
    assert teacher
    with naming_the_teacher():
        files = TokenizerFiles.of(teacher)
        theirs = load_image_processor(files)
    if theirs.key != load_image_processor(TokenizerFiles.of(config)).key:
        raise Refusal(
            f"{TEACHER_KEY}: the data has pictures, and {files.name} has another image processor than the student. "
            "Choose a teacher of the student's family, or train with technique=sft on answers that this one generates."
        )


def _check_context_window(teacher: Config, files: TokenizerFiles) -> None:
    """Refuse RoPE scaling that the teacher cannot have, and warn if examples may be longer than its context window."""
    settings = text_config(files.folder)
    window = context_window(settings | rope_settings(teacher, settings))
    max_length = teacher.recipes.data.max_length
    if window and max_length > window:
        logger.warning(
            "max_length=%d is past the context window of the teacher, %s tokens. recipes.data.max_length=%d stays "
            "within it, and recipes.model.rope_scaling=auto extends it.",
            max_length,
            f"{window:,}",
            window,
        )


def _warn_of_another_prompt(config: Config, teacher_files: TokenizerFiles) -> None:
    """Warn if the teacher's own chat template, which has the system prompt of its run, would prompt it otherwise."""
    turns: list[Turn] = [{"role": "user", "content": "Hello"}]
    if system_prompt := system_prompt_of(config):
        turns.insert(0, {"role": "system", "content": system_prompt})
    try:
        templates = [load_template(files) for files in (TokenizerFiles.of(config), teacher_files)]
        given, own = (each.render(turns, prompt=True, kwargs=template_kwargs_of(config)) for each in templates)
    except (Refusal, TemplateError):  # The teacher's template is never used, so it does not have to work.
        return
    if given != own and not templates[1].is_default:
        logger.warning(
            "The teacher is prompted as the student is, with %.200r, where its own chat template gives %.200r. If it "
            "needs that, set recipes.data.system_prompt or recipes.model.chat_template to the teacher's.",
            given,
            own,
        )


def check_teacher(config: Config, *, has_images: bool, starts_here: bool) -> None:
    """Check the teacher before a launch. If a tokenizer is not accessible, a job elsewhere is left to check it."""
    try:
        require_compatible_teacher(config)
        teacher = teacher_config(config)
        assert teacher
        files = TokenizerFiles.of(teacher)
        _check_context_window(teacher, files)
        _warn_of_another_prompt(config, files)
        if has_images:
            require_same_image_processor(config)
    except OutOfReach as error:
        if starts_here:
            raise
        logger.warning("The teacher's tokenizer was not compared with the student's; the job does that. %s", error)
