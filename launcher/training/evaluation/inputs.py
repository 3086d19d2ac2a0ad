"""Fetches an evaluation's data, models and benchmarks on each node, before any collective could time out."""

import logging

from launcher.data.evaluation import EvaluationData, load_saved_answers
from launcher.data.tokenization.images import load_image_processor
from launcher.data.tokenization.tokenizer import TokenizerFiles
from launcher.recipe.schema import Config
from launcher.recipe.schema.recipe import ResolvedEvaluation
from launcher.training.failures import Phase
from launcher.training.model.download import with_local_models
from launcher.training.model.source import ModelSource

logger = logging.getLogger(__name__)


def with_model(config: Config, name: str, adapter: str | None = None) -> Config:
    """Return the config with another model. The revision is dropped unless the name stays the same."""
    current = config.recipes.model
    unpinned = {} if name == current.name_or_path else {"revision": None, "pinned": None}
    model = current.model_copy(update={"name_or_path": name, "adapter": adapter, **unpinned})
    return config.model_copy(update={"recipes": config.recipes.model_copy(update={"model": model})})


def prepare_evaluation(config: Config, phase: Phase) -> None:
    phase.name = "finding the model to evaluate"
    config = with_local_models(config)
    resolved = ResolvedEvaluation(config.recipes)
    phase.name = "reading the data to evaluate on"
    if resolved.settings.answers:
        load_saved_answers(config)
        return
    if EvaluationData.of(config).has_images and resolved.base:
        load_image_processor(TokenizerFiles.of(with_model(config, resolved.base)))  # It refuses a base without a tower.
    if resolved.settings.benchmarks:
        phase.name = "loading the benchmarks"
        from launcher.training.evaluation.benchmarks import load_tasks

        load_tasks(tuple(resolved.settings.benchmarks), resolved.settings.benchmark_dir)
    phase.name = "fetching the model"
    for name in filter(None, (config.recipes.model.name_or_path, resolved.base)):
        logger.debug("Weights: %s", ModelSource(with_model(config, name)).weight_files)
