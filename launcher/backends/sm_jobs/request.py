"""The CreateTrainingJob request, but for what the SDK adds: the time in its name, and the code's channels."""

from typing import Any

from launcher.backends.job import Job
from launcher.backends.sm_jobs.layout import FILE_SYSTEM_CHANNEL, Layout
from launcher.backends.sm_jobs.lookups import Account
from launcher.recipe.schema.cluster_sm_jobs import TrainingJobSettings

# A model would fill the container's own small disk.
_DEFAULT_VARIABLES = {"HF_HOME": "/tmp/huggingface"}
# These draw the job's charts in the console, from the lines of launcher/runs/step_line.py.
_METRICS = {"loss": r"\| loss ([-0-9.]+)", "val_loss": r"\| val_loss ([-0-9.]+)"}


def _channels(settings: TrainingJobSettings, layout: Layout) -> list[dict[str, Any]]:
    sources: dict[str, Any] = {
        name: {"S3DataSource": {"S3DataType": "S3Prefix", "S3Uri": uri, "S3DataDistributionType": "FullyReplicated"}}
        for name, uri in layout.channels.items()
    }
    if (system := settings.inputs.file_system).id:
        sources[FILE_SYSTEM_CHANNEL] = {
            "FileSystemDataSource": {
                "FileSystemId": system.id,
                "FileSystemAccessMode": system.access_mode,
                "FileSystemType": system.type,
                "DirectoryPath": system.directory_path,
            }
        }
    return [{"ChannelName": name, "DataSource": source} for name, source in sources.items()]


def request_for(job: Job, settings: TrainingJobSettings, account: Account, layout: Layout, name: str) -> dict[str, Any]:
    request: dict[str, Any] = {
        "TrainingJobName": name,
        "RoleArn": account.role,
        "AlgorithmSpecification": {
            "TrainingImage": account.image,
            "TrainingInputMode": "File",
            "MetricDefinitions": [{"Name": metric, "Regex": regex} for metric, regex in _METRICS.items()],
        },
        "ResourceConfig": {
            "InstanceType": f"ml.{job.plan.instance.name}",
            "InstanceCount": job.plan.nodes,
            "VolumeSizeInGB": settings.volume_size,
        },
        "StoppingCondition": {"MaxRuntimeInSeconds": settings.max_run},
        "InputDataConfig": _channels(settings, layout),
        "OutputDataConfig": {"S3OutputPath": layout.root, "CompressionType": "GZIP"},
        "Environment": _DEFAULT_VARIABLES | job.variables,
        "Tags": [{"Key": key, "Value": value} for key, value in settings.tags.items()],
    }
    if settings.keep_alive_period_in_seconds:
        request["ResourceConfig"]["KeepAlivePeriodInSeconds"] = settings.keep_alive_period_in_seconds
    if settings.subnets:
        request["VpcConfig"] = {"SecurityGroupIds": settings.security_group_ids, "Subnets": settings.subnets}
    if settings.use_spot_instances:
        request["EnableManagedSpotTraining"] = True
        request["StoppingCondition"]["MaxWaitTimeInSeconds"] = settings.spot_wait_seconds
    if settings.use_spot_instances or settings.checkpoint_s3_uri:
        request["CheckpointConfig"] = {"S3Uri": layout.synced_checkpoints, "LocalPath": "/opt/ml/checkpoints"}
    if (board := settings.tensorboard_config).output_path:
        request["TensorBoardOutputConfig"] = {"S3OutputPath": board.output_path, "LocalPath": board.container_logs_path}
    return request
