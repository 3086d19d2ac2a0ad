"""Render a Kubernetes job's Helm chart.

Kubernetes limits a Helm release, like any ConfigMap or Secret, to 1 MiB. So the code and the user's files go into as
many ConfigMaps as they need, which the pods mount as one folder. These are in a subchart's crds/: that is the only
place whose objects `helm install` creates without storing them in the release.
"""

import base64
import re
from dataclasses import dataclass
from typing import Any

import yaml

from launcher.backends.bundle import CODE_ARCHIVE, START_SCRIPT, job_files, source_files
from launcher.backends.inputs import LocalInput
from launcher.backends.job import Files, NativeJob, in_folder, json_text, short_hash
from launcher.backends.k8s.api import JOB_LABEL, JobApi
from launcher.backends.k8s.resources import (
    container_resources,
    container_security_context,
    device_requests,
    home_variables,
    host_requests,
    pod_security_context,
    shm_volume,
)
from launcher.backends.k8s.restarts import (
    FAIL_ON_ERROR,
    HEALTHY_NODES,
    QUEUE_LABEL,
    backoff_limit,
    job_annotations,
    restart_policy,
    uses_auto_resume,
)
from launcher.backends.k8s.status import STOPPED_STATUS
from launcher.backends.protocol import Request
from launcher.planning.hardware import instance_catalog
from launcher.recipe.saved import with_overrides
from launcher.recipe.schema.clusters import K8s
from launcher.support.folders import PRIVATE_DIR
from launcher.support.resources import TEMPLATES
from launcher.support.store import is_s3

CHART = "chart"
CONFIG_MAPS = f"{CHART}/charts/code/crds"
_JOB_FOLDER = "/opt/hyperlaunch"
_POD_SCRIPT = "k8s_pod.py"
_RESTARTS_FOLDER = "/opt/hyperlaunch-restarts"
_CODE_PART_BYTES = 1_000_000
_INSTANCE_LABEL = "node.kubernetes.io/instance-type"


@dataclass(frozen=True)
class K8sRequest(Request):
    job: NativeJob
    cluster: K8s
    api: JobApi
    outputs: str  # The folder that the pods write to.
    on_volume: bool  # That folder outlasts them.
    shipped: list[LocalInput]  # The small local files that are sent to them.

    @property
    def repeats_errors(self) -> bool:
        """Whether the kubelet restarts a container after an error, which then exits with it again."""
        return self.cluster.restartPolicy == "auto" and not self.api.hyperpod and not uses_auto_resume(self.cluster)


class _QuotingDumper(yaml.SafeDumper):
    """Quotes every string. Helm reads `y` and `1e3` as a boolean and a number, and PyYAML would not quote them."""


_QuotingDumper.add_representer(str, lambda _, text: yaml.ScalarNode("tag:yaml.org,2002:str", text, style='"'))


def chart_files(template: str, values: dict[str, Any], files: Files) -> Files:
    """Return a chart from templates/, with its values.yaml and files/."""
    chart: Files = {name: path.read_text() for name, path in sorted(source_files(CHART, TEMPLATES / template).items())}
    chart[f"{CHART}/values.yaml"] = yaml.dump(values, Dumper=_QuotingDumper, sort_keys=False, width=2**20)
    return chart | in_folder(f"{CHART}/files", files)


def env_entries(env: dict[str, str]) -> list[dict[str, Any]]:
    """Return a container's `env`. The values are escaped, as the kubelet expands `$(NAME)` and reads `$$` as `$`."""
    return [{"name": name, "value": re.sub(r"\$(?=[$(])", "$$", value)} for name, value in env.items()]


def job_labels(cluster: K8s, name: str) -> dict[str, str]:
    queue = {QUEUE_LABEL: cluster.queue_name} if cluster.queue_name else {}
    return {**cluster.custom_labels, **queue, JOB_LABEL: name}


def _node_affinity(cluster: K8s, instance: str | None) -> dict[str, Any]:
    selector = cluster.label_selector
    required = (HEALTHY_NODES if uses_auto_resume(cluster) else {}) | selector.required
    if instance:
        required.setdefault(_INSTANCE_LABEL, [instance, f"ml.{instance}"])  # EKS's spelling, and HyperPod's.

    def term(labels: dict[str, list[str]]) -> dict[str, Any]:
        return {"matchExpressions": [{"key": key, "operator": "In", "values": labels[key]} for key in labels]}

    affinity: dict[str, Any] = {}
    if required:
        affinity["requiredDuringSchedulingIgnoredDuringExecution"] = {"nodeSelectorTerms": [term(required)]}
    if selector.preferred:
        weights = selector.weights or [100] * len(selector.preferred)
        affinity["preferredDuringSchedulingIgnoredDuringExecution"] = [
            {"weight": weight, "preference": term({key: values})}
            for weight, (key, values) in zip(weights, selector.preferred.items(), strict=True)
        ]
    return affinity


def pod_fields(cluster: K8s, *, instance_type: str | None, gpus: int) -> dict[str, Any]:
    """Return the fields of a pod's spec that decide where and as whom it runs. `instance_type` has no `ml.`."""
    affinity = _node_affinity(cluster, instance_type)
    gpu_taint = [{"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}] if gpus else []
    fields = {
        "serviceAccountName": cluster.service_account_name,
        "priorityClassName": cluster.priority_class_name,
        "imagePullSecrets": [{"name": name} for name in cluster.image_pull_secrets],
        "affinity": affinity and {"nodeAffinity": affinity},
        "tolerations": gpu_taint + [toleration.model_dump(exclude_none=True) for toleration in cluster.tolerations],
        "hostNetwork": cluster.hostNetwork,
        "dnsPolicy": cluster.hostNetwork and "ClusterFirstWithHostNet",  # Else the first pod's name is not found.
    }
    return {name: value for name, value in fields.items() if value}


def _volumes(request: K8sRequest, shm: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    cluster = request.cluster
    mounts = [("shm", "/dev/shm", shm)]
    if cluster.security_context.readOnlyRootFilesystem:
        mounts.append(("tmp", "/tmp", {"emptyDir": {}}))
    if request.repeats_errors and not request.on_volume:
        mounts.append(("restarts", _RESTARTS_FOLDER, {"emptyDir": {}}))
    if cluster.use_hyperpod_pytorch_job:  # HyperPod's agent writes here.
        mounts.append(("agent-config", "/opt/ml/input/config", {"emptyDir": {}}))
    claims = [claim.claimName for claim in cluster.persistent_volume_claims]
    for claim in cluster.persistent_volume_claims:  # A claim that is mounted twice must be one volume.
        source = {"persistentVolumeClaim": {"claimName": claim.claimName}}
        mounts.append((f"claim-{claims.index(claim.claimName)}", claim.mountPath, source))
    for index, volume in enumerate(cluster.volumes):
        name = re.sub(r"[^a-z0-9]+", "-", f"host-{index}-{volume.volumeName or ''}".lower())[:63].rstrip("-")
        mounts.append((name, volume.mountPath, {"hostPath": {"path": volume.hostPath, "type": "Directory"}}))
    by_path = {path: (name, source) for name, path, source in mounts}  # The user's own volume replaces ours.
    return {
        "mounts": [{"name": name, "mountPath": path} for path, (name, _) in by_path.items()],
        "volumes": [{"name": name, **source} for name, source in dict(by_path.values()).items()],
    }


def _pods_see_progress(job: NativeJob) -> bool:
    """Return whether k8s_pod.py can tell a job that is often preempted from one that never gets anywhere."""
    recipe = job.config.recipes
    if recipe.technique.job_kind == "evaluate":  # It saves its finished batches with the checkpoints.
        return not is_s3(recipe.exp_manager.checkpoint_dir or "")
    return recipe.technique.job_kind == "train"


def _restart_settings(request: K8sRequest) -> dict[str, Any] | None:
    """Return the settings of k8s_pod.py, or None if the pods leave restarts to the operator."""
    replaces_pods = request.cluster.restartPolicy == "ExitCode" and not request.api.hyperpod
    if not (request.repeats_errors or (replaces_pods and request.on_volume)):
        return None
    folder = f"{request.outputs}/{PRIVATE_DIR}" if request.on_volume else _RESTARTS_FOLDER
    return {
        "folder": folder,
        "job": request.api.name,
        "limit": request.cluster.max_restarts,
        "counts_stops": _pods_see_progress(request.job),
    }


def _values(request: K8sRequest) -> dict[str, Any]:
    job = request.job
    cluster = request.cluster
    recipe = job.config.recipes
    min_nodes, max_nodes = recipe.node_range
    nodes = min(max(recipe.trainer.num_nodes, min_nodes), max_nodes)
    hyperpod_env = {"NNODES": str(nodes), "NPROC_PER_NODE": str(job.plan.devices)} if request.api.hyperpod else {}
    elastic = {"minNodes": min_nodes, "maxNodes": max_nodes, "maxRestarts": recipe.elastic_policy.max_restarts}
    has_master = not recipe.elastic_policy.is_elastic  # Only then do the workers get an init container.
    instance = job.plan.instance.name
    is_known_instance = job.config.instance_type and instance in instance_catalog()
    estimate = job.plan.assessment.estimate
    needed_gib = estimate.host_gib if estimate and estimate.offloaded_activations_gib else 0
    host = host_requests(job.plan.instance if is_known_instance else None, job.plan.devices, needed_gib)
    resources = container_resources(cluster, host | device_requests(job.gpus_per_node, job.efa_devices_per_node))
    security = cluster.security_context
    pod = pod_fields(cluster, instance_type=instance if is_known_instance else None, gpus=job.gpus_per_node)
    if pod_security := pod_security_context(security):
        pod["securityContext"] = pod_security
    return {
        "name": request.api.name,
        "namespace": cluster.namespace,
        "hyperpod": request.api.hyperpod,
        "nodes": nodes,
        "processes": job.plan.devices,
        "elastic": elastic if recipe.elastic_policy.is_elastic else {},
        "restartPolicy": restart_policy(cluster),
        "maxRestarts": cluster.max_restarts,
        "backoffLimit": backoff_limit(
            cluster, max_nodes, allows_for_init_containers=request.repeats_errors and has_master
        ),
        "countsRestarts": _restart_settings(request) is not None,
        "cleanPodPolicy": cluster.cleanPodPolicy or "",
        "labels": job_labels(cluster, request.api.name),
        "annotations": job_annotations(cluster) | ({FAIL_ON_ERROR: "true"} if request.repeats_errors else {}),
        "image": job.config.container or "<container>",
        "pullPolicy": cluster.pullPolicy,
        "jobFolder": _JOB_FOLDER,
        "command": ["python3", f"{_JOB_FOLDER}/{_POD_SCRIPT if _restart_settings(request) else START_SCRIPT}"],
        "env": env_entries(hyperpod_env | home_variables(security) | job.node_env),
        "secretVariables": list(job.secret_names),
        "resources": resources,
        "securityContext": container_security_context(security, uses_efa=job.efa_devices_per_node > 0),
        "pod": pod,
        **_volumes(request, shm_volume(cluster, resources)),
    }


def _split_into_config_maps(code: bytes, shipped: list[LocalInput]) -> list[dict[str, bytes]]:
    """Return each ConfigMap's files by their path in the pod. start.py joins the parts of the code again."""
    contents = [
        {f"{CODE_ARCHIVE}.{index:04}": code[start : start + _CODE_PART_BYTES]}
        for index, start in enumerate(range(0, len(code), _CODE_PART_BYTES))
    ]
    inputs = {f"inputs/{name}": path.read_bytes() for each in shipped for name, path in each.files().items()}
    return [*contents, inputs] if inputs else contents


def render(request: K8sRequest) -> Files:
    api = request.api
    pod_paths = {found.key: found.value_in(f"{_JOB_FOLDER}/inputs") for found in request.shipped}
    in_release = job_files(
        request.job,
        with_overrides(request.job.config, {**pod_paths, "recipes.exp_manager.exp_dir": request.outputs}),
        packages=("hyperpod-elastic-agent",) if api.hyperpod else (),
        arguments=["--supervisor", "hyperpodrun"] if api.hyperpod else [],
        reason_file="/dev/termination-log",
        stopped_status=STOPPED_STATUS,
        restarts=_restart_settings(request),
    )
    in_release[_POD_SCRIPT] = (TEMPLATES / "job" / _POD_SCRIPT).read_text()
    code = in_release.pop(CODE_ARCHIVE)
    assert isinstance(code, bytes)
    files: Files = {}
    sources = []
    for index, content in enumerate(_split_into_config_maps(code, request.shipped)):
        paths = {f"file-{number}": path for number, path in enumerate(content)}  # A key allows few characters.
        data = {key: base64.b64encode(content[path]).decode() for key, path in paths.items()}
        name = f"{api.name}-files-{short_hash(json_text(data), 8)}"  # Helm would keep an older one of the same name.
        manifest = {
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": name, "namespace": api.namespace, "labels": {JOB_LABEL: api.name}},
            "immutable": True,
            "binaryData": data,
        }
        files[f"{CONFIG_MAPS}/files-{index}.json"] = json_text(manifest)
        sources.append({"name": name, "items": [{"key": key, "path": path} for key, path in paths.items()]})
    values = _values(request) | {"files": list(in_release), "configMaps": sources}
    return files | chart_files("k8s/chart", values, in_release)
