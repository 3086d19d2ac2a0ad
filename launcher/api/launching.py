"""From a validated config to a submitted job."""

import logging
import platform
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from launcher import __version__
from launcher.api.run import Run
from launcher.backends import backend_named
from launcher.backends.job import Job
from launcher.backends.protocol import State
from launcher.data.reach import check_before_launch, fingerprint
from launcher.planning.plan import plan_for_launch
from launcher.recipe.identity import identity, require_same_identity, run_name
from launcher.recipe.saved import changed, saved_text
from launcher.recipe.schema import Config
from launcher.recipe.secrets import plain_variables, resolve_secrets, secret_references
from launcher.runs.folder import JobRecord, RunFolder
from launcher.runs.outputs import unused_name
from launcher.support.errors import Refusal
from launcher.support.files import atomic_folder, write_atomically, write_json

logger = logging.getLogger(__name__)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def _named(config: Config, run_identity: dict[str, Any], swept: Sequence[str]) -> Config:
    name = run_name(config.recipes, run_identity, swept)
    values = {"recipes.run.name": name}
    if swept and (exp_dir := config.recipes.exp_manager.exp_dir):
        values["recipes.exp_manager.exp_dir"] = str(Path(exp_dir) / name)
    return changed(config, values)


def _write_run_folder(job: Job, files: dict[str, str]) -> None:
    folder = job.folder
    try:
        if job.config.fresh and folder.job_file.exists():
            logger.info("The earlier run is now %s", folder.path.rename(unused_name(folder.path)))
        folder.logs_dir.mkdir(parents=True, exist_ok=True)
        write_atomically(folder.recipe_file, saved_text(job.config))
        write_json(folder.plan_file, job.plan.to_json())
        with atomic_folder(folder.launch_dir) as scratch:
            for name, text in files.items():
                write_atomically(scratch / name, text)
    except OSError as error:
        raise Refusal(f"Cannot write {folder.path}: {error.strerror}. Check base_results_dir.") from error


def launch(config: Config, *, swept: Sequence[str] = ()) -> Run:
    """Start a run, continue an unfinished one, or leave a finished or running one alone.

    `swept` holds the overrides that tell this run from the others of a sweep.
    """
    run_identity = identity(config.recipes, fingerprint(config))
    config = _named(config, run_identity, swept)
    folder = RunFolder.of(config)
    if earlier := folder.record():
        if not config.fresh:
            require_same_identity(earlier.identity, run_identity, f"The run {folder.path}", "recipes.run.name")
        if config.dry_run:
            logger.warning("%s was submitted before; a dry run leaves it as it is.", folder.path)
            return Run(folder)
        state = Run(folder).status().state
        if config.fresh and state.is_active:
            raise Refusal(f"{folder.path} is {state}. Cancel it before you start again with fresh=true.")
        if not config.fresh and (state.is_active or state is State.FINISHED):
            return Run(folder)
        config = changed(config, {"recipes.run.fresh_at": folder.config().recipes.run.fresh_at})
    if config.fresh:
        config = changed(config, {"recipes.run.fresh_at": _now()})

    backend = backend_named(config.cluster.type)
    secrets = {} if config.dry_run else resolve_secrets(config)
    plan = plan_for_launch(config, check_before_launch(config))
    job = backend.preflight(Job(config, plan, plain_variables(config), tuple(secret_references(config))))
    _write_run_folder(job, backend.render(job))
    if config.dry_run:
        return Run(folder)
    submitted = backend.submit(job, secrets)
    versions = {"hyperlaunch": __version__, "python": platform.python_version()}
    folder.write_record(JobRecord(config.cluster.type, submitted.id, _now(), versions, run_identity, submitted.details))
    return Run(folder, submitted_now=True)
