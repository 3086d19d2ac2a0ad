"""The way from overrides to a validated config. Nova's and serverless's rules come in here."""

from collections.abc import Sequence
from pathlib import Path

from launcher.recipe.composer import Composer, validate_draft
from launcher.recipe.composition.catalog import Folders, config_folders
from launcher.recipe.composition.layers import Draft, Layer
from launcher.recipe.composition.overrides import Override
from launcher.recipe.defaults import serverless
from launcher.recipe.defaults.demo import demo_data_is_allowed
from launcher.recipe.defaults.evaluated_model import with_evaluated_model
from launcher.recipe.defaults.model_size import with_size_defaults
from launcher.recipe.defaults.starting_model import with_starting_model
from launcher.recipe.nova import compose as nova
from launcher.recipe.nova.config import NovaConfig
from launcher.recipe.schema import Config
from launcher.support.errors import Refusal

AnyConfig = Config | NovaConfig
Arguments = Sequence[str | Override]
nova_summaries = nova.summaries


def load(overrides: Arguments = (), *, config_dir: str | Path | None = None, check_files: bool = True) -> Config:
    """Compose and validate a config. With `check_files`, the inputs of a job for this machine must exist."""
    return validate_draft(draft_config(overrides, config_dir, open_model_only=True), Config, check_files=check_files)


def draft_config(
    arguments: Arguments, config_dir: str | Path | None, *, open_model_only: bool = False, with_demo: bool = True
) -> Draft:
    """Merge the layers and the overrides, and fill in the defaults. `finish` then resolves and validates the draft."""
    draft = Draft(config_folders(config_dir))
    composer = Composer(draft, nova.read_layer)
    overrides = composer.parse(arguments)
    layers = composer.collect_layers(overrides, with_demo=with_demo)
    if any(isinstance(layer, nova.NovaLayer) for layer in layers):
        if open_model_only:
            raise Refusal(
                "This is an Amazon Nova recipe, whose data and weights only AWS's images read: see docs/guides/nova.md."
            )
        return nova.compose(arguments, draft.folders)
    composer.merge(layers)
    serverless.drop_machine_settings(draft, layers)
    composer.apply(overrides)
    composer.expand_teacher_name()
    has_own_tuning = any("tuning" in layer.options | layer.kinds for layer in layers)
    draft.tree = with_starting_model(draft.tree, has_own_tuning=has_own_tuning)
    if with_demo and not demo_data_is_allowed(draft.tree, arguments):
        return draft_config(arguments, config_dir, with_demo=False)
    draft.tree = serverless.with_service_defaults(draft.tree)
    draft.tree = with_size_defaults(draft.tree)
    composer.complete_translation()
    draft.tree = with_evaluated_model(draft.tree)
    return draft


def finish(draft: Draft, *, check_files: bool = True) -> AnyConfig:
    if isinstance(draft, nova.NovaDraft):
        return nova.finish(draft)
    return validate_draft(draft, Config, check_files=check_files)


def recipe_layers(name: str, folders: Folders) -> list[Layer]:
    return Composer(Draft(folders), nova.read_layer).recipe_layers(name)
