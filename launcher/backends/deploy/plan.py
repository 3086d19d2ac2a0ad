"""Work out what a deployment would create and cost. Nothing here creates anything."""

import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from launcher.backends.deploy.bedrock import BedrockImport
from launcher.backends.deploy.endpoint import Endpoint
from launcher.backends.deploy.options import DeployOptions, TargetName
from launcher.backends.deploy.record import OWNER_TAG, DeploymentRecord
from launcher.backends.deploy.storage import needs_bucket
from launcher.backends.deploy.target import DeployRequest, Requests, Target
from launcher.backends.deploy.trained_model import TrainedModel, model_config_of, training_account, uploaded_by_job
from launcher.backends.sm_jobs.account import UNKNOWN_ACCOUNT, configured_region
from launcher.backends.sm_jobs.aws import client
from launcher.data.model.s3 import MODEL_CONFIG
from launcher.recipe.schema.clusters.sm_jobs import TrainingJobSettings
from launcher.runs.folder import RunFolder
from launcher.support.errors import Refusal
from launcher.support.store import S3Store

TARGETS: dict[TargetName, Target] = {"sagemaker": Endpoint(), "bedrock": BedrockImport()}
_MAX_PREFIX_LENGTH = 54  # With a hyphen and 8 random characters, a name has the 63 that both services allow.
_MAX_TAGS = 50


@dataclass(frozen=True)
class DeploymentPlan:
    """What a deployment creates and costs. Printing it gives the summary that `hyperlaunch deploy` shows."""

    request: DeployRequest
    model: TrainedModel
    uploads_model: bool  # False if the service reads the files that the training job left on S3.
    requests: Requests
    warnings: tuple[str, ...]

    @property
    def instance_type(self) -> str | None:
        return self.request.serving.instance_type

    @property
    def usd_per_hour(self) -> float | None:
        return self.request.serving.usd_per_hour

    @property
    def step(self) -> int | None:
        """The training step of the weights. None until a remote job's outputs are fetched."""
        return self.model.step

    @property
    def export_dtype(self) -> str | None:
        """The dtype to merge an adapter in. It is the served one, so that the export measures what rounding loses."""
        return self.request.options.served_dtype if self.model.config.recipes.tuning.uses_adapters else None

    def __str__(self) -> str:
        request = self.request
        record = request.record
        origin = "merged and uploaded to" if self.uploads_model else "read from"
        rows = {
            "Creates": f"the {TARGETS[record.target].kind} {record.name} in {record.region}, account {record.account}",
            "Model": f"{self.model}, {origin} {record.model_uri}"
            + (", in a new bucket" if record.makes_bucket else ""),
            "Role": request.role,
            "Image": request.image,
            "VPC": request.vpc and f"the training job's: {', '.join(request.vpc[0])}",
            "Hardware": request.serving.hardware,
            "Cost": request.serving.cost,
        }
        lines = [f"{label:<9} {text}" for label, text in rows.items() if text]
        return "\n".join([*lines, *(f"{'Warning':<9} {warning}" for warning in self.warnings)])

    def to_json(self) -> dict[str, Any]:
        record = self.request.record
        return {
            **{key: getattr(record, key) for key in ("target", "name", "region", "model_uri")},
            "step": self.step,
            "instance_type": self.instance_type,
            "usd_per_hour": self.usd_per_hour,
            "cost": self.request.serving.cost,
            "warnings": list(self.warnings),
            "requests": self.requests,
        }


def _new_id(run_name: str) -> str:
    words = re.sub(r"[^a-z0-9]+", "-", run_name.lower())[:_MAX_PREFIX_LENGTH].strip("-")
    return f"{words or 'run'}-{uuid.uuid4().hex[:8]}"


def _role(options: DeployOptions, training: TrainingJobSettings, session: Any, warnings: list[str]) -> str:
    role = options.role or (training.role if options.target == "sagemaker" else None)
    if not role:
        problem = f"--role: give a role that {options.target}.amazonaws.com may assume, and that can read the model."
        if session:
            raise Refusal(problem)
        warnings.append(f"A deployment would be refused. {problem}")
        return "<role>"
    if role.startswith("arn:") or not session:
        return role
    return str(client(session, "iam").get_role(RoleName=role.rpartition("/")[2])["Role"]["Arn"])


def _model_warnings(model: TrainedModel, options: DeployOptions) -> Iterator[str]:
    if model.is_checkpoint and model.step is None:
        yield "The run has not finished, and whether it has a checkpoint is not checked before `hyperlaunch fetch`."
    if model.config.recipes.tuning.uses_adapters and (model.dtype, options.served_dtype) == ("float32", "bfloat16"):
        yield (
            "The run trained in float32, and serving it in bfloat16 can round away much of a small adapter. "
            "--vllm dtype=float16 or dtype=float32 keeps more."
        )


def plan_deployment(
    folder: RunFolder, model: TrainedModel, options: DeployOptions, session: Any = None
) -> DeploymentPlan:
    """Plan a deployment. Without a boto3 session, each value that AWS would give is a <placeholder>."""
    config = model.config
    target = TARGETS[options.target]
    training = training_account(folder, config)
    region = session.region_name if session else options.region or training.region or configured_region()
    serving = target.plan(config, model_config_of(folder, config), options, region)
    warnings = [*serving.warnings, *_model_warnings(model, options)]
    if folder.outputs().has_images():
        warnings.append(
            "The model is deployed with its vision tower and its processor, but the instance is sized for text, and "
            "no request with a picture is tried. Send one before you rely on it."
        )
    role = _role(options, training, session, warnings)
    account = client(session, "sts").get_caller_identity()["Account"] if session else UNKNOWN_ACCOUNT
    in_job_region = region == training.region  # A bucket and a VPC belong to one region.

    identifier = _new_id(folder.path.name)
    in_place = None if options.output_path else uploaded_by_job(folder, config, region)
    if in_place and session and not S3Store(in_place, client(session, "s3")).objects(MODEL_CONFIG):
        in_place = None  # The merge was refused, or the files have been deleted since.
    output_path = options.output_path or (training.output_path if in_job_region else None)
    root = (output_path or f"s3://sagemaker-{region}-{account}/hyperlaunch").rstrip("/")
    model_uri = in_place or f"{root}/deployments/{identifier}/"
    makes_bucket = bool(session and not in_place and needs_bucket(session, root, account, is_default=not output_path))
    name = options.name or identifier
    record = DeploymentRecord(options.target, identifier, name, account, region, model_uri, makes_bucket=makes_bucket)

    tags = training.tags | {OWNER_TAG: identifier}
    if len(tags) > _MAX_TAGS:
        warnings.append(f"The run's tags are left out: with our own, they are more than the {_MAX_TAGS} allowed.")
        tags = {OWNER_TAG: identifier}
    vpc = (training.subnets, training.security_group_ids) if training.subnets and in_job_region else None
    if training.subnets and not vpc:
        warnings.append(f"The training job's VPC is in {training.region}, so the deployment is outside it.")
    request = DeployRequest(record, options, serving, role, options.image, tags, vpc)
    if session:
        request = target.preflight(session, request)
    return DeploymentPlan(request, model, not in_place, target.render(request), tuple(warnings))
