"""From a validated config to a submitted job."""

import fcntl
import logging
import platform
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from launcher import __version__
from launcher.api.run import Run
from launcher.backends import backend_for
from launcher.backends.hub_access import check_hub_access
from launcher.backends.job import Files, Job
from launcher.backends.protocol import Backend, State
from launcher.data.reach import check_before_launch, fingerprint
from launcher.planning.plan import plan_for_launch
from launcher.recipe.compose import load
from launcher.recipe.identity import FINGERPRINT, identity, require_same_identity, run_name
from launcher.recipe.saved import changed, saved_text
from launcher.recipe.schema import Config
from launcher.recipe.secrets import plain_variables, resolve_secrets, secret_references
from launcher.runs.folder import JobRecord, RunFolder
from launcher.runs.outputs import Outputs, unused_name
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


@contextmanager
def _writing(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refusal(f"Cannot write {folder.path}: {error.strerror}. Check base_results_dir.") from error


@contextmanager
def _launching_alone(folder: RunFolder) -> Iterator[None]:
    """Wait for any other launch into this folder."""
    with _writing(folder):
        folder.logs_dir.mkdir(parents=True, exist_ok=True)
        lock = (folder.path / ".launch.lock").open("a")
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
        except OSError as error:  # Such as Lustre without its flock option.
            logger.warning("%s cannot be locked (%s): launch it from one place at a time.", folder.path, error.strerror)
        yield


def _write_run_folder(job: Job, files: Files) -> None:
    folder = job.folder
    with _writing(folder):
        write_atomically(folder.recipe_file, saved_text(job.config))
        write_json(folder.plan_file, job.plan.to_json())
        with atomic_folder(folder.launch_dir) as scratch:
            for name, content in files.items():
                write_atomically(scratch / name, content)


def _require_own_exp_dir(config: Config, run_identity: dict[str, Any]) -> None:
    """The job would refuse another run's outputs too, but only after the queue."""
    outputs = Outputs.of(config)
    theirs = progress.identity if (progress := outputs.progress()) else None
    # A job sees data that the launcher may not, and a pod sees other paths: only like can be compared.
    comparable = (
        config.cluster.type in ("local", "slurm")
        and theirs
        and (FINGERPRINT in theirs) == (FINGERPRINT in run_identity)
    )
    if theirs and comparable:
        require_same_identity(theirs, run_identity, f"The run in {outputs.path}", "recipes.exp_manager.exp_dir")


def _checked_job(backend: Backend, config: Config, earlier: JobRecord | None) -> Job:
    unchecked = check_hub_access(config)
    data = check_before_launch(config, launching=True)
    if data is None and config.recipes.technique.name != "script":
        unchecked += ("the data, which the job checks first thing",)
    variables, secret_names = plain_variables(config), tuple(secret_references(config))
    job = Job(config, plan_for_launch(config, data), variables, secret_names, earlier, unchecked=unchecked)
    return backend.preflight(job)


def launch(config: Config, *, swept: Sequence[str] = ()) -> Run:
    """Start a run, continue an unfinished one, or leave a finished or running one alone.

    `swept` holds the overrides that tell this run from the others of a sweep.
    """
    backend = backend_for(config)
    config = backend.complete(changed(config, {"dry_run": True}) if config.launch_json else config)
    run_identity = identity(config.recipes, fingerprint(config))
    config = _named(config, run_identity, swept)
    folder = RunFolder.of(config)

    def require_same_run(record: JobRecord) -> None:
        require_same_identity(record.identity, run_identity, f"The run {folder.path}", "recipes.run.name")

    if earlier := folder.record():
        if not config.fresh:
            require_same_run(earlier)
        if config.dry_run:
            logger.warning("%s was submitted before; a dry run leaves it as it is.", folder.path)
            return Run(folder, dry=True)
        status = Run(folder).status()
        state = status.state
        if config.fresh and state.is_active:
            raise Refusal(f"{folder.path} is {state}. Cancel it before you start again with fresh=true.")
        if not config.fresh and not status.lacks_jobs and (state.is_active or state is State.FINISHED):
            return Run(folder)
        config = changed(config, {"recipes.run.fresh_at": folder.config().recipes.run.fresh_at})
    if config.fresh:
        config = changed(config, {"recipes.run.fresh_at": _now()})
    elif not earlier:
        _require_own_exp_dir(config, run_identity)

    secrets = {} if config.dry_run else resolve_secrets(config)
    job = _checked_job(backend, config, earlier)
    files = backend.render(job)
    if config.launch_json:
        from launcher.api.launch_json import LAUNCH_JSON, submission_text

        files[LAUNCH_JSON] = submission_text(job, files)

    # The checks take time and write nothing, so another launch may have come first in the meantime.
    if config.fresh and earlier:
        with _launching_alone(folder), _writing(folder):
            if folder.record() == earlier:
                logger.info("The earlier run is now %s", folder.path.rename(unused_name(folder.path)))
    with _launching_alone(folder):
        if (latest := folder.record()) and latest != earlier:
            require_same_run(latest)
            return Run(folder, dry=config.dry_run)
        _write_run_folder(job, files)
        if config.dry_run:
            return Run(folder, dry=True, unchecked=job.unchecked)
        now, submitted = _now(), backend.submit(job, secrets)
        versions = {"hyperlaunch": __version__, "python": platform.python_version()}
        record = JobRecord(config.cluster.type, submitted.id, now, versions, run_identity, submitted.details)
        folder.write_record(record)
    return Run(folder, submitted_now=True, unchecked=job.unchecked)


def resume(run: Run, overrides: Sequence[str] = (), *, config_dir: str | None = None) -> Run:
    """Launch a run's own recipe again. The overrides may change its layout, but not its result."""
    place = [f"base_results_dir={run.folder.path.parent}", f"recipes.run.name={run.name}"]
    return launch(load([f"recipes={run.folder.recipe_file}", *overrides, *place], config_dir=config_dir))
