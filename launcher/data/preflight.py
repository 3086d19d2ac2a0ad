"""The data check before a launch. If the data is not accessible from this machine, nothing heavy is imported."""

import logging
from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING

from launcher.data.files.listing import Listing, OutOfReach
from launcher.data.files.sources import evaluated_splits, fetch_splits, job_splits
from launcher.data.image_inputs import check_images
from launcher.recipe.schema import Config
from launcher.recipe.schema.recipe import ResolvedEvaluation
from launcher.support.errors import Refusal

if TYPE_CHECKING:
    from launcher.data.examples import DataProfile

logger = logging.getLogger(__name__)


def _fetch_if_accessible(config: Config, splits: Sequence[str], *, starts_here: bool) -> list[Listing]:
    try:
        listings = fetch_splits(config, splits) if splits else []
        check_images(config, splits, listings)
        return listings
    except OutOfReach as error:
        if starts_here:
            raise
        logger.info("The data was not checked. %s", error)
        return []


def _check_teacher(config: Config, data: "DataProfile | None", *, starts_here: bool) -> None:
    if config.recipes.technique.compute_profile().teacher:
        from launcher.data.teacher import check_teacher

        check_teacher(config, has_images=bool(data and data.images), starts_here=starts_here)


def check_before_launch(config: Config, *, launching: bool = False, is_new_run: bool = False) -> "DataProfile | None":
    """Refuse bad data, and return its profile. None if it or the tokenizer is not accessible: the job then checks.

    With `launching`, a job is about to start. If it runs on this machine, an inaccessible input is refused, and the
    report is left for the job to log. Only a new run is refused for a field that is left out: a saved one must resume.
    """
    evaluation = ResolvedEvaluation(config.recipes)
    starts_here = launching and config.cluster.type == "local" and not config.dry_run
    if starts_here and evaluation and evaluation.settings.benchmarks and not find_spec("lm_eval"):
        raise Refusal("recipes.evaluation.benchmarks needs lm-evaluation-harness: `pip install '.[eval]'`.")
    listings = _fetch_if_accessible(config, job_splits(config), starts_here=starts_here)
    if not listings:
        if launching and not config.dry_run:
            _check_teacher(config, None, starts_here=starts_here)
        return None
    from launcher.data.checking import check_evaluation_data, check_training_data

    if evaluation.is_standalone:
        return check_evaluation_data(config, listings[0], starts_here=starts_here)
    profile = check_training_data(config, listings, starts_here=starts_here, is_new_run=is_new_run)
    _check_teacher(config, profile, starts_here=starts_here)
    if evaluated := _fetch_if_accessible(config, evaluated_splits(config), starts_here=starts_here):
        check_evaluation_data(config, evaluated[0], starts_here=starts_here)
    return profile
