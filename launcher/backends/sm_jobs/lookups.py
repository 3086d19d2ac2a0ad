"""What a training job needs from the account: a region, a role, a bucket and an image."""

from dataclasses import dataclass
from typing import Any

from launcher.backends.bundle import oldest_torch
from launcher.backends.job import Job
from launcher.backends.sm_jobs.aws import client, error_code
from launcher.recipe.schema.cluster_sm_jobs import TrainingJobSettings
from launcher.support.errors import Refusal

_IMAGE_TABLE = "pytorch-amzn2023"  # The SDK's table of AWS's images with torch 2.11 and later.
_NO_SUCH_IMAGE = ("ImageNotFoundException", "RepositoryNotFoundException")


@dataclass(frozen=True)
class Account:
    region: str
    role: str
    output_path: str
    image: str


def placeholders(job: Job, settings: TrainingJobSettings) -> Account:
    """For a dry run: what the user gave, and a mark for each value that a launch would look up."""
    return Account(
        region=settings.region or "<region>",
        role=settings.role or "<role>",
        output_path=(settings.output_path or "s3://<default-bucket>/hyperlaunch").rstrip("/"),
        image=job.config.container or "<image>",
    )


def _role(session: Any, given: str | None) -> str:
    from sagemaker.core.helper.iam_role_resolver import RoleValidationError
    from sagemaker.core.helper.session_helper import Session
    from sagemaker.train.defaults import TrainDefaults

    try:
        return str(TrainDefaults.get_role(role=given, sagemaker_session=Session(session)))
    except (RoleValidationError, ValueError) as error:
        raise Refusal(
            f"cluster.sm_jobs_config.role: give the ARN of an execution role for SageMaker. {error}"
        ) from error


def _image(session: Any, job: Job) -> str:
    """The oldest of AWS's images that fits, as it asks least of the GPU driver. Not every listed tag exists."""
    from botocore.exceptions import ClientError
    from sagemaker.core import image_uris

    versions = image_uris.config_for_framework(_IMAGE_TABLE)["training"]["versions"]
    in_order = sorted((tuple(map(int, version.split(".")[:2])), version) for version in versions)
    processor, registry, region = "gpu" if job.gpus else "cpu", client(session, "ecr"), session.region_name
    for version in (version for numbers, version in in_order if numbers >= oldest_torch()):
        if region not in versions[version]["registries"]:
            continue
        instance = "ml.g5.xlarge" if processor == "gpu" else "ml.m5.xlarge"  # The SDK asks only whether it has a GPU.
        uri = str(image_uris.retrieve(_IMAGE_TABLE, region, version, instance_type=instance, image_scope="training"))
        host, _, name = uri.partition("/")
        repository, _, tag = name.partition(":")
        try:
            registry.describe_images(
                registryId=host.split(".")[0], repositoryName=repository, imageIds=[{"imageTag": tag}]
            )
        except ClientError as error:
            if error_code(error) in _NO_SUCH_IMAGE:
                continue
            raise Refusal(
                f"container: cannot ask AWS's registry for an image ({error}). Set container={uri}."
            ) from error
        return uri
    raise Refusal(f"container: AWS's registry in {region} has no PyTorch image that is new enough. Set container.")


def look_up(session: Any, job: Job, settings: TrainingJobSettings) -> Account:
    role, output_path = _role(session, settings.role), settings.output_path
    if output_path is None:
        account = client(session, "sts").get_caller_identity()["Account"]
        output_path = f"s3://sagemaker-{session.region_name}-{account}/hyperlaunch"
    return Account(session.region_name, role, output_path.rstrip("/"), job.config.container or _image(session, job))
