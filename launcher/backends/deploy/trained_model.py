"""What a deployment needs to know of a run: whether it has a model, its config.json, and where it is on S3."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from launcher.backends.protocol import State
from launcher.backends.registry import backend_of, run_status
from launcher.backends.sm_jobs.aws import require_packages
from launcher.backends.sm_jobs.backend import SmJobsDetails
from launcher.data.files.remote import explain_s3_errors
from launcher.data.model.config import model_config
from launcher.data.model.rope_scaling import rope_settings
from launcher.planning.model.lookup import stored_config
from launcher.recipe.earlier_run import complete_steps, preferred_steps
from launcher.recipe.schema.clusters.sm_jobs import SmJobs, TrainingJobSettings
from launcher.recipe.schema.config import Config
from launcher.runs.folder import RunFolder
from launcher.runs.outputs import RunState
from launcher.support.errors import Refusal, refusing_os_errors
from launcher.support.files import read_json
from launcher.support.store import is_s3


@dataclass(frozen=True)
class TrainedModel:
    """The weights that a run is deployed from: its finished model, or a checkpoint."""

    config: Config
    is_checkpoint: bool
    step: int | None = None  # None until a remote job's outputs are fetched.
    dtype: str | None = None  # Of the training.

    def __str__(self) -> str:
        if self.step is None:
            return "the best or the latest checkpoint" if self.is_checkpoint else "the finished model"
        return f"the {'checkpoint' if self.is_checkpoint else 'finished model'} of step {self.step}"


def _saved_steps(location: str) -> list[int]:
    if is_s3(location):
        require_packages("boto3")
    with explain_s3_errors(location) if is_s3(location) else refusing_os_errors(f"Cannot read {location}"):
        return complete_steps(location)


def deployable_model(folder: RunFolder) -> TrainedModel:
    """Find the weights that `export` will take, or refuse a run that has none to serve."""
    name = folder.path.name
    record = folder.record()
    if record and backend_of(record).managed_trainer:
        raise Refusal(f"{name} was trained by one of AWS's trainers. Deploy its model from the SageMaker console.")
    config = folder.config()
    if config.recipes.technique.job_kind != "train":
        raise Refusal(f"{name} is a run of technique={config.recipes.technique.name}. Deploy a training run.")
    state = State.FINISHED if folder.outputs().has_model() else run_status(folder).state
    if state.is_active or state is State.NOT_SUBMITTED:
        raise Refusal(f"{name} is {state}, so it has no model yet. Deploy it once it has ended.")

    outputs = folder.outputs()
    run_state = outputs.read_state() or RunState("running")
    is_remote = record is not None and not backend_of(record).shares_disks
    if outputs.has_model() or (is_remote and state is State.FINISHED):
        step = run_state.step_of_model if run_state.state == "finished" else None
        return TrainedModel(config, is_checkpoint=False, step=step, dtype=run_state.dtype)
    if is_remote and run_state.state == "running":  # Its last state.json has not been fetched.
        return TrainedModel(config, is_checkpoint=True, dtype=run_state.dtype)
    location = outputs.checkpoints_location()
    best_step = run_state.best.step if run_state.best else None
    steps = preferred_steps(_saved_steps(location), best_step, config.recipes.exp_manager.keep_best)
    if not steps:
        raise Refusal(
            f"{name} is {state} and has no model, and this machine finds no checkpoint in {location}. "
            "`hyperlaunch resume` runs it until it has a model."
        )
    return TrainedModel(config, is_checkpoint=True, step=steps[0], dtype=run_state.dtype)


def model_config_of(folder: RunFolder, config: Config) -> dict[str, Any]:
    """Return the config.json of the run's full model if that is here, or else of its base with any RoPE scaling."""
    outputs = folder.outputs()
    for model in (outputs.model_dir, outputs.merged_dir):
        if settings := model_config(model):
            return settings
    with suppress(Refusal):  # The base may be gone, and a full model on S3 does not need it.
        settings = dict(stored_config(config))
        text = settings.get("text_config") or settings
        scaled = text | rope_settings(config, text)
        return settings | {"text_config": scaled} if settings.get("text_config") else scaled
    return {}


def uploaded_by_job(folder: RunFolder, config: Config, region: str) -> str | None:
    """Return the S3 prefix at which a SageMaker job in this region was to leave a full model as plain files."""
    if not (details := SmJobsDetails.find(folder.record())):
        return None
    recipe = config.recipes
    if details.region != region or not details.model.endswith("/") or run_status(folder).state is not State.FINISHED:
        return None
    if not recipe.tuning.uses_adapters:
        return details.model
    return f"{details.model}merged/" if recipe.exp_manager.merge else None


def training_account(folder: RunFolder, config: Config) -> TrainingJobSettings:
    """Return a SageMaker run's settings, with the role and region that its job got. Any other run has the defaults."""
    if not isinstance(config.cluster, SmJobs):
        return TrainingJobSettings()
    settings = config.cluster.sm_jobs_config
    details = SmJobsDetails.find(folder.record())
    role = (read_json(folder.launch_dir / "request.json") or {}).get("RoleArn")
    region = details.region if details else settings.region
    return settings.model_copy(update={"role": role or settings.role, "region": region})
