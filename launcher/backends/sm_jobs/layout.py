"""Where a training job's files are, in S3 and in its container."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from launcher.backends.inputs import files_under, is_within, local_inputs
from launcher.backends.job import Job
from launcher.recipe.saved import changed
from launcher.recipe.schema import Config
from launcher.recipe.schema.cluster_sm_jobs import TrainingJobSettings
from launcher.support.s3 import is_s3

CHANNELS = "/opt/ml/input/data"
LOCAL_CHANNEL = "local"
FILE_SYSTEM_CHANNEL = "file_system"
_OUTPUTS = "/opt/ml/output/run"


def is_on_channel(path: str) -> bool:
    return is_within(path, CHANNELS)


def is_on_file_system(path: str) -> bool:
    return is_within(path, f"{CHANNELS}/{FILE_SYSTEM_CHANNEL}")


@dataclass(frozen=True)
class Layout:
    root: str  # The S3 prefix of the run, shared by all its submissions.
    live_outputs: str  # Where this submission keeps its metrics and state while it runs.
    synced_checkpoints: str  # What SageMaker itself keeps in /opt/ml/checkpoints, for a user's script.
    channels: dict[str, str]  # S3 prefixes by channel.
    uploads: dict[str, Path]  # Local files by the URI that they go to.
    job_side: Config


def layout_of(job: Job, settings: TrainingJobSettings, output_path: str, name: str) -> Layout:
    run, manager = job.config.recipes.run, job.config.recipes.exp_manager
    folder = re.sub(r"[^\w.-]+", "-", job.folder.path.name, flags=re.ASCII)
    if run.fresh_at:
        folder += f"-{hashlib.sha256(run.fresh_at.encode()).hexdigest()[:6]}"
    root = f"{output_path}/{folder}"
    kept = f"{settings.checkpoint_s3_uri.rstrip('/')}/{folder}" if settings.checkpoint_s3_uri else root

    channels: dict[str, str] = {}
    uploads: dict[str, Path] = {}
    for channel, source in settings.inputs.s3.items():
        channels[channel] = source if is_s3(source) else f"{root}/{name}/input/{channel}/"
        if not is_s3(source):
            base = Path(source) if Path(source).is_dir() else Path(source).parent
            uploads |= {f"{channels[channel]}{path.relative_to(base)}": path for path in files_under(Path(source))}
    paths = {}
    for found in local_inputs(job.config, job_sees=is_on_channel):
        prefix = channels[LOCAL_CHANNEL] = f"{root}/{name}/input/{LOCAL_CHANNEL}/"
        uploads |= {prefix + place: path for place, path in found.files().items()}
        paths[found.key] = found.value_in(f"{CHANNELS}/{LOCAL_CHANNEL}")

    # Hosts share no disk, and each job starts on empty ones.
    checkpoints = manager.checkpoint_dir or ""
    if not (is_s3(checkpoints) or is_on_file_system(checkpoints)):
        paths["recipes.exp_manager.checkpoint_dir"] = f"{kept}/checkpoints"
    if not is_on_file_system(manager.exp_dir or ""):
        paths["recipes.exp_manager.exp_dir"] = _OUTPUTS
    return Layout(root, f"{root}/{name}/live", f"{kept}/synced", channels, uploads, changed(job.config, paths))
