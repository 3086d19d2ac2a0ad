"""The Kubernetes backend: check a job against its volumes and the cluster, and install its chart."""

import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from launcher.backends.images import check_image
from launcher.backends.inputs import LocalInput, is_within, local_inputs, warn_of_missing_inputs
from launcher.backends.job import Files, NativeJob, cluster_as, short_hash
from launcher.backends.k8s import chart
from launcher.backends.k8s.api import ApiFailure, JobApi
from launcher.backends.k8s.chart import K8sRequest
from launcher.backends.k8s.fetch import fetch_from_volume, kept_logs_dir
from launcher.backends.k8s.release import HelmBackend, connect, saved_log
from launcher.backends.k8s.restarts import check_restarts, restart_policy, uses_auto_resume
from launcher.backends.log_files import read_lines
from launcher.backends.protocol import Secrets, State, Status, Submitted, describe_failure
from launcher.recipe.saved import with_overrides
from launcher.recipe.schema import Config
from launcher.recipe.schema.base import absolute
from launcher.recipe.schema.clusters import K8s
from launcher.runs.diloco_store import DEFAULT_STORE
from launcher.runs.folder import JobRecord, RunFolder
from launcher.runs.job_details import JobDetails
from launcher.support.errors import Failure, Refusal
from launcher.support.image_names import FITTING_IMAGE, torch_version_of
from launcher.support.store import is_s3

logger = logging.getLogger(__name__)

_MAX_INPUT_BYTES = 512 * 1024  # They share one ConfigMap, in the cluster's own database.
_ADD_A_CLAIM = "Mount one with cluster.persistent_volume_claims.0.claimName=NAME and .0.mountPath=data."
_MAX_NAME_LENGTH = 40  # HyperPod's limit. It also leaves room for a pod's suffix within a DNS label.
_TOO_NEW_FOR_HYPERPOD = (2, 12)


@dataclass(frozen=True)
class K8sDetails(JobDetails):
    """Where the job is, and where it writes."""

    place: JobApi
    outputs: str
    on_volume: bool


def _is_mounted(cluster: K8s, path: str) -> bool:
    return any(is_within(path, mount) for mount in cluster.mount_paths)


def _output_folder(job: NativeJob, cluster: K8s) -> str:
    if exp_dir := job.config.recipes.exp_manager.exp_dir:
        return exp_dir
    if _is_mounted(cluster, str(job.folder.path)):
        return str(job.folder.path)
    claims = cluster.persistent_volume_claims
    return f"{claims[0].mountPath if claims else '/tmp'}/hyperlaunch/{job.folder.path.name}"


def _inputs_to_ship(job: NativeJob, cluster: K8s) -> list[LocalInput]:
    warn_of_missing_inputs(job, job_sees=partial(_is_mounted, cluster), mounts="a volume of the pods")
    _check_images(job, cluster)
    shipped = []
    bytes_left = _MAX_INPUT_BYTES
    for found in local_inputs(job.config, job_sees=partial(_is_mounted, cluster)):
        size = sum(path.stat().st_size for path in found.files().values())
        if size <= bytes_left:
            shipped.append(found)
            bytes_left -= size
        else:
            job.refuse_unless_dry_run(
                f"{found.key}: {found.path} is on no volume of the pods, and only {_MAX_INPUT_BYTES // 1024} KiB can "
                "be sent with the job. Copy it to a volume (data can go to S3) and give that path."
            )
    return shipped


def _check_images(job: NativeJob, cluster: K8s) -> None:
    """Refuse pictures outside the volumes, if their data file is on one. Those of a shipped file go with it."""
    is_mounted = partial(_is_mounted, cluster)
    for found in local_inputs(job.config, job_sees=lambda path: not is_mounted(path)):
        images = (
            absolute(str(image)) for file in found.files().values() for image in found.images.get(file, {}).values()
        )
        if outside := next((image for image in images if not is_mounted(image)), None):
            job.refuse_unless_dry_run(
                f"{found.key}: its picture {outside} is on no volume of the pods. Copy the pictures to a volume or to "
                "S3, and name that folder with recipes.data.image_folder."
            )


def _check_storage(job: NativeJob, cluster: K8s, outputs: str) -> None:
    """Refuse or warn of outputs and checkpoints that the pods could not share or keep."""
    recipe = job.config.recipes
    if not _is_mounted(cluster, outputs):
        job.warn(f"The job's outputs in {outputs} are on no volume and will vanish with the pod. {_ADD_A_CLAIM}")
        if restart_policy(cluster) == "OnFailure" and not cluster.use_hyperpod_pytorch_job:
            advice = "" if uses_auto_resume(cluster) else " cluster.restartPolicy=Never ends it at any fault."
            job.warn(
                "Without a volume, pods that the kubelet keeps evicting, as for a full disk, are replaced until "
                f"`hyperlaunch status` or `logs -f` ends the job.{advice}"
            )
    checkpoints = recipe.exp_manager.checkpoint_dir or outputs
    if is_s3(checkpoints) or _is_mounted(cluster, checkpoints) or recipe.technique.job_kind == "script":
        return
    if recipe.node_range[1] > 1 and (job.plan.choices.strategy != "ddp" or recipe.elastic_policy.is_elastic):
        job.refuse_unless_dry_run(
            f"The pods of a sharded or elastic job must share their checkpoints, and {checkpoints} is on no volume. "
            f"{_ADD_A_CLAIM} Or set recipes.exp_manager.checkpoint_dir=s3://BUCKET/PREFIX."
        )
    elif checkpoints != outputs:
        job.warn(f"The checkpoints in {checkpoints} are on no volume and will vanish with the pod.")


def _check_settings(job: NativeJob, cluster: K8s) -> None:
    # Helm and the API server read JSON as YAML, which changes or rejects these control characters.
    for section, texts in (("env_vars", job.env), ("cluster.annotations", cluster.annotations)):
        for name, text in texts.items():
            if found := re.search("[\x7f-\x9f]", text):
                raise Refusal(f"{section}.{name}: Helm cannot carry the control character {found[0]!a}. Remove it.")
    if cluster.use_hyperpod_pytorch_job and job.plan.assessment.machines.split.has_servers:
        raise Refusal(
            "HyperPod's operator restarts only the workers after a fault, so its jobs cannot start vLLM servers. Set "
            "cluster.use_hyperpod_pytorch_job=false, or recipes.technique.vllm=colocate."
        )
    if job.config.recipes.checkpointless.enabled and cluster.restartPolicy == "Never":
        job.warn("cluster.restartPolicy=Never replaces no pod, so the loss of a node ends the job.")
    image = job.config.container
    if image is None:
        job.refuse_unless_dry_run(f"container: pods need an image with Python and torch, such as {FITTING_IMAGE}.")
    elif cluster.use_hyperpod_pytorch_job and (torch_version_of(image) or (0, 0)) >= _TOO_NEW_FOR_HYPERPOD:
        job.warn(f"HyperPod's agent installs only beside torch below 2.12, so {image} must have it already.")


def _check_cluster(job: NativeJob, cluster: K8s, api: JobApi) -> NativeJob:
    if not api.has_crd():
        other = replace(api, hyperpod=not api.hyperpod)
        fix = f"It has {other.kind}: set cluster.use_hyperpod_pytorch_job={str(other.hyperpod).lower()}."
        raise Refusal(f"The cluster has no {api.kind}. {fix if other.has_crd() else 'Install its operator.'}")
    for name in dict.fromkeys(claim.claimName for claim in cluster.persistent_volume_claims):
        try:
            claim = api.core("read_namespaced_persistent_volume_claim", name)
        except ApiFailure:
            job = job.with_unchecked(f"the claim {name}, which this user may not read")
            continue
        if claim is None:
            raise Refusal(f"cluster.persistent_volume_claims: the namespace {api.namespace} has no claim {name}.")
        if job.config.recipes.node_range[1] > 1 and not any("Many" in mode for mode in claim["spec"]["accessModes"]):
            job.warn(f"The claim {name} attaches to one node only, so pods on other nodes will not start.")
    return job


def _kept_logs(folder: RunFolder, record: JobRecord) -> list[Path]:
    """Return the ends of the pods' logs, if the volume is mounted here or `fetch` has brought them."""
    name = kept_logs_dir(record.id)
    return sorted((folder.outputs().path / name).glob("*.log")) or sorted((folder.path / name).glob("*.log"))


class K8sBackend(HelmBackend[K8sRequest]):
    """Runs the job as a PyTorchJob or a HyperPodPyTorchJob."""

    def api_of(self, record: JobRecord) -> JobApi:
        return K8sDetails.of(record).place

    def adjust_config(self, config: Config) -> Config:
        if cluster_as(config, K8s).use_hyperpod_pytorch_job and config.recipes.checkpointless.enabled:
            logger.warning(
                "recipes.checkpointless.enabled has no effect: HyperPod's operator restarts every worker after a "
                "fault, from the last checkpoint. To keep them alive, set cluster.use_hyperpod_pytorch_job=false."
            )
            return with_overrides(config, {"recipes.checkpointless.enabled": False})
        return config

    def diloco_store(self, job: NativeJob) -> str:
        recipe = job.config.recipes
        cluster = cluster_as(job.config, K8s)
        # `fresh` sets the run folder aside, but not what is on a volume.
        suffix = f"-{short_hash(recipe.run.fresh_at)}" if recipe.run.fresh_at else ""
        store = recipe.diloco.store or f"{_output_folder(job, cluster)}/{DEFAULT_STORE}{suffix}"
        if not _is_mounted(cluster, store):
            fix = "Set recipes.diloco.store=s3://BUCKET/PREFIX, or mount one."
            job.refuse_unless_dry_run(f"DiLoCo's replicas share {store}, which is on no volume. {fix}")
        return store

    def preflight(self, job: NativeJob) -> K8sRequest:
        cluster = cluster_as(job.config, K8s)
        job = check_image(job)
        outputs = _output_folder(job, cluster)
        shipped = _inputs_to_ship(job, cluster)
        _check_storage(job, cluster, outputs)
        _check_settings(job, cluster)
        on_volume = _is_mounted(cluster, outputs)
        check_restarts(job, cluster, counts_on_volume=on_volume, max_nodes=job.config.recipes.node_range[1])
        name = job.service_name(_MAX_NAME_LENGTH)
        api = JobApi(name, cluster.namespace, cluster.kube_context, hyperpod=cluster.use_hyperpod_pytorch_job)
        if job.config.dry_run:
            job = job.with_unchecked("that the cluster has the operator, namespace, claims and nodes")
        else:
            api = connect(job, api, _MAX_NAME_LENGTH)
            job = _check_cluster(job, cluster, api)
        return K8sRequest(job, cluster, api, outputs, on_volume, shipped)

    def render(self, request: K8sRequest) -> Files:
        return chart.render(request)

    def submit(self, request: K8sRequest, secrets: Secrets) -> Submitted:
        self.install(request.job, request.api, secrets)
        return Submitted(request.api.name, K8sDetails(request.api, request.outputs, request.on_volume))

    def status(self, folder: RunFolder, record: JobRecord) -> Status:
        """Return the status. A failed job's pods may be gone, so its error comes from failure.json if that is here."""
        status = super().status(folder, record)
        if status.state is not State.FAILED or saved_log(folder, record).exists():
            return status
        outputs = folder.outputs()
        failure = outputs.failure()
        if failure and outputs.failure_file.stat().st_mtime >= record.submitted_timestamp:
            return status if failure.get("lost_peer") else replace(status, reason=describe_failure(failure))
        if K8sDetails.of(record).on_volume and not _kept_logs(folder, record):
            advice = f"its log is gone, and `hyperlaunch fetch {folder.path.name}` brings what it left on the volume"
            return replace(status, reason=f"{status.reason.rstrip('.')}; {advice}")
        return status

    def logs(self, folder: RunFolder, record: JobRecord, *, follow: bool) -> Iterator[str]:
        """Yield the job's log. If the operator has deleted a failed job's pods, yield what they left on the volume."""
        kept = _kept_logs(folder, record)
        is_lost = kept and self.status(folder, record).state is State.FAILED and not saved_log(folder, record).exists()
        yield from super().logs(folder, record, follow=follow)
        for path in kept if is_lost else ():
            prefix = f"[{path.stem}] " if len(kept) > 1 else ""
            yield from (prefix + line for line in read_lines({path: 0}))

    def fetch(self, folder: RunFolder, record: JobRecord) -> None:
        details = K8sDetails.of(record)
        if not details.on_volume:
            raise Failure(f"The job wrote to {details.outputs}, which is on no volume, so it cannot be read.")
        fetch_from_volume(details.place, folder, details.outputs)
