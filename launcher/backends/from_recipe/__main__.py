"""The image's `train` command: write the files that `cluster=sm_jobs` would have uploaded, and run their start.py."""

import os
import signal
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

from launcher.backends.bundle import START_SCRIPT, job_files
from launcher.backends.from_recipe.host import ML, Host, job_region
from launcher.backends.from_recipe.job_config import load_job_config
from launcher.backends.job import JobSpec, NativeJob
from launcher.backends.run_identity import name_run
from launcher.backends.vllm_choice import with_planned_generator
from launcher.data.model.s3_inputs import with_local_adapter
from launcher.planning.plan import make_plan
from launcher.planning.timeout import with_planned_timeout
from launcher.recipe.secrets import plain_variables, resolve_secrets, secret_references
from launcher.runs.outputs import RELATIVE_OUTPUTS, OutputFolder
from launcher.support.errors import EXIT_REFUSED, EXIT_STOPPED, Refusal
from launcher.support.files import write_atomically
from launcher.support.logs import log_to, redact, register_environment_secrets
from launcher.support.resources import TEMPLATES

_HOST_SCRIPT = "sagemaker_host.py"
_SCRATCH = Path(tempfile.gettempdir(), "hyperlaunch")  # SageMaker has /tmp on the large disk.
_FAILURE_FILE = ML / "output/failure"
_RESULTS = ML / "output/data"  # SageMaker uploads it as output.tar.gz.
_TENSORBOARD = ML / "output/tensorboard"  # The SDK's default for TensorBoardOutputConfig.


def _job_spec(host: Host) -> NativeJob:
    run = name_run(load_job_config(host, _SCRATCH), inputs={}, swept=())
    config = run.config
    os.environ.update(plain_variables(config) | resolve_secrets(config))
    plan = make_plan(with_local_adapter(config), data=None)
    config = with_planned_generator(config, plan)
    config = with_planned_timeout(config, plan.assessment)
    return JobSpec(config, plan, run.folder, plain_variables(config), tuple(secret_references(config)))


def _link_tensorboard(job: NativeJob) -> None:
    """Put the events where TensorBoardOutputConfig looks. Through the link, they are among the results too."""
    link = OutputFolder.of(job.config).tensorboard_dir
    if job.config.recipes.exp_manager.tensorboard is True and link.is_relative_to(_SCRATCH) and not link.exists():
        for folder in (_TENSORBOARD, link.parent):
            folder.mkdir(parents=True, exist_ok=True)
        link.symlink_to(_TENSORBOARD)


def _start() -> NoReturn:
    host = Host.read(ML)
    if region := job_region():
        os.environ["AWS_DEFAULT_REGION"] = region
    os.environ.setdefault("HF_HOME", str(_SCRATCH / "huggingface"))
    os.environ.setdefault("HYPERLAUNCH_CACHE_DIR", str(_SCRATCH / "cache"))
    os.environ.setdefault("XDG_CACHE_HOME", str(_SCRATCH / "other-caches"))
    job = _job_spec(host)
    host_settings = {
        "region": region,
        "secret": None,
        "live": str(_RESULTS),
        "live_files": [path.name for path in RELATIVE_OUTPUTS.fetched_files()],
        "live_folders": [path.name for path in RELATIVE_OUTPUTS.log_folders()],
        "package_record": None,
    }
    files = job_files(job, job.config, reason_file=str(_FAILURE_FILE), sagemaker=host_settings)
    files[_HOST_SCRIPT] = (TEMPLATES / "job" / _HOST_SCRIPT).read_text()
    for name, content in files.items():
        write_atomically(_SCRATCH / "job" / name, content)
    if host.is_first:
        write_atomically(_RESULTS / "recipe.yaml", files["recipe.yaml"])
    _link_tensorboard(job)
    sys.stdout.flush()
    os.execve(sys.executable, [sys.executable, str(_SCRATCH / "job" / START_SCRIPT)], {**job.node_env, **os.environ})


def main() -> int:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(EXIT_STOPPED))  # A container's first process has no default.
    register_environment_secrets()
    log_to(sys.stdout)
    try:
        _start()
    except Refusal as refusal:
        write_atomically(_FAILURE_FILE, redact(str(refusal)))
        sys.stderr.writelines(f"error: {redact(problem)}\n" for problem in refusal.problems)
        return EXIT_REFUSED
    except Exception as error:
        write_atomically(_FAILURE_FILE, redact(f"{type(error).__name__} while reading the recipe: {error}"))
        raise


if __name__ == "__main__":
    sys.exit(main())
