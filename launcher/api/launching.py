"""Plan and launch a validated config: name the run, check its data, and hand the job to its backend."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from launcher.api.folder_checks import require_own_exp_dir
from launcher.api.loading import Overrides, as_overrides, load
from launcher.api.run import Run
from launcher.api.run_models import with_written_models, without_unwritten_models
from launcher.api.submitting import submit_once
from launcher.backends.hub import check_hub_access
from launcher.backends.job import JobSpec, ManagedPlan, NamedRun
from launcher.backends.protocol import Backend, Request, Secrets
from launcher.backends.registry import backend_for
from launcher.backends.run_identity import Fingerprints, require_inputs_of_run, with_pinned_inputs
from launcher.backends.submission import timestamp
from launcher.backends.vllm_choice import (
    name_run_or_continue_uncorrected,
    with_earlier_rollouts,
    with_planned_generator,
)
from launcher.data.fingerprints import input_fingerprints, local_model_folder
from launcher.data.lookups import remember_lookups
from launcher.data.model.s3_inputs import check_s3_models, with_local_adapter
from launcher.data.preflight import check_before_launch
from launcher.planning.plan import Plan, make_plan, plan_for_launch
from launcher.planning.timeout import with_planned_timeout
from launcher.recipe.compose import AnyConfig
from launcher.recipe.saved import with_overrides
from launcher.recipe.schema import Config
from launcher.recipe.secrets import has_own_secret, plain_variables, resolve_secrets, secret_references
from launcher.runs.folder import JobRecord


@remember_lookups()
def plan(config: AnyConfig) -> Plan | ManagedPlan:
    """Estimate whether the job fits, and its time and cost. Without data, every example counts as `max_length`."""
    if trainer := backend_for(config).managed_trainer:
        return trainer.plan(config)
    assert isinstance(config, Config)
    config = without_unwritten_models(config)
    check_s3_models(config, launching=False)
    config = with_local_adapter(config)
    has_data = config.recipes.data.train or config.recipes.technique.job_kind == "evaluate"
    return make_plan(config, check_before_launch(config) if has_data else None)


@remember_lookups()
def launch(config: AnyConfig, *, swept: Sequence[str] = ()) -> Run:
    """Start a run, continue an unfinished one, or leave a finished or running one alone. It does not wait.

    `swept` holds the overrides that tell this run from the others of a sweep.
    """
    if config.launch_json:
        config = config.model_copy(update={"dry_run": True})
    backend = backend_for(config)
    if backend.managed_trainer:
        run = backend.managed_trainer.name_run(config, swept)
        return submit_once(run, backend, partial(_preflight_managed, backend, run))
    assert isinstance(config, Config)
    config = backend.adjust_config(with_written_models(config))
    inputs = input_fingerprints(config, local_model_folder(config))
    run = name_run_or_continue_uncorrected(config, inputs, swept)
    if not config.fresh:
        require_inputs_of_run(run, inputs)
    return submit_once(run, backend, partial(_preflight, backend, run, inputs))


def resume(run: Run, overrides: Overrides = (), *, config_dir: str | None = None) -> Run:
    """Launch a run's own recipe again. The overrides may change its hardware and parallelism, but not its result."""
    location = [f"base_results_dir={run.folder.path.parent}", f"recipes.run.name={run.name}"]
    arguments = [f"recipes={run.folder.recipe_file}", *as_overrides(overrides), *location]
    return launch(load(arguments, config_dir=config_dir))


def _preflight(
    backend: Backend[Any], run: NamedRun[Config], inputs: Fingerprints, earlier: JobRecord | None
) -> tuple[Request, Secrets]:
    """Check the model and the data of a job that runs our trainer, plan it, and pass it through preflight."""
    config = run.config
    if config.fresh:
        config = with_overrides(config, {"recipes.run.fresh_at": timestamp()})
    elif earlier:
        saved = run.folder.config()
        config = with_overrides(config, {"recipes.run.fresh_at": saved.recipes.run.fresh_at})
        config = with_earlier_rollouts(config, saved)
    else:
        require_own_exp_dir(config, run.identity)
    secrets = {} if config.dry_run or has_own_secret(config) else resolve_secrets(config)
    unchecked = check_s3_models(config, launching=not config.dry_run)
    config = with_pinned_inputs(config, inputs, continues=earlier is not None and not config.fresh)
    checked = with_local_adapter(config)
    unchecked += check_hub_access(checked)
    is_new_run = (config.fresh or not earlier) and not config.recipes.run.extends.checkpoint
    data = check_before_launch(checked, launching=True, is_new_run=is_new_run)
    if data is None and config.recipes.technique.data_kind != "none":
        unchecked += ("the data, which the job checks first thing",)
    secret_names = tuple(secret_references(config))
    job_plan = plan_for_launch(checked, data)
    config = with_planned_generator(config, job_plan)
    config = with_planned_timeout(config, job_plan.assessment)
    job = JobSpec(config, job_plan, run.folder, plain_variables(config), secret_names, earlier, unchecked)
    return backend.preflight(job), secrets


def _preflight_managed(backend: Backend[Any], run: NamedRun[Any], earlier: JobRecord | None) -> tuple[Request, Secrets]:
    """Pass a job for one of AWS's trainers through preflight. Its only secrets are those in `env_vars`."""
    assert backend.managed_trainer
    config = run.config
    env = plain_variables(config)
    secret_names = tuple(sorted(config.env_vars.keys() - env.keys()))
    job = JobSpec(config, backend.managed_trainer.plan(config), run.folder, env, secret_names, earlier)
    request = backend.preflight(job)
    values = resolve_secrets(config) if secret_names and not config.dry_run else {}
    return request, {name: value for name, value in values.items() if name in secret_names}
