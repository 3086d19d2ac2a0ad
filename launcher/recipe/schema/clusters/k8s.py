"""`cluster` under `cluster=k8s`. The keys in camel case are spelled as Kubernetes and the AWS launcher spell them."""

import posixpath
import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, field_validator, model_validator

from launcher.recipe.schema.base import as_list
from launcher.recipe.schema.clusters.remote import ClusterSection, Remote, matching

_WORD = r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?"
_DOMAIN = r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?"
_LABEL_RULE = "up to 63 letters, digits, '-', '_' and '.', with a letter or digit at each end"

Name = Annotated[str, AfterValidator(matching(_DOMAIN, "a Kubernetes name: lower-case letters, digits, '-' and '.'"))]
LabelKey = Annotated[
    str, AfterValidator(matching(rf"(?a)({_DOMAIN}/)?{_WORD}", f"{_LABEL_RULE}, after an optional DOMAIN/"))
]
_check_label_value = matching(rf"(?a)({_WORD})?", f"{_LABEL_RULE}; free text goes in cluster.annotations")
LabelValue = Annotated[str, AfterValidator(_check_label_value)]
LabelValues = Annotated[list[LabelValue], BeforeValidator(as_list), Field(min_length=1)]


def _check_mount_path(path: str) -> str:
    path = posixpath.normpath("/" + path.lstrip("/"))
    if path == "/":
        raise ValueError("must be a folder below /")
    return path


MountPath = Annotated[str, AfterValidator(_check_mount_path)]

_UNITS = {"": 1, "m": 1e-3} | {unit: 1000**power for power, unit in enumerate("kMGTP", 1)}
_UNITS |= {f"{unit}i": 1024**power for power, unit in enumerate("KMGTP", 1)}
_QUANTITY = rf"([0-9]*\.?[0-9]+(?:e[0-9]+$)?)({'|'.join(_UNITS)})"
_check_quantity = matching(_QUANTITY, "a Kubernetes quantity, such as 8, 500m or 64Gi")


def quantity_value(quantity: str) -> float:
    """Return the number that a Kubernetes quantity stands for, such as 0.5 for `500m`."""
    found = re.fullmatch(_QUANTITY, quantity)
    assert found
    return float(found[1]) * _UNITS[found[2]]


def _check_bytes(quantity: str) -> str:
    if 0 < quantity_value(_check_quantity(quantity)) < 2**20:
        raise ValueError(f"{quantity} is less than 1 MiB. Write a unit such as Mi or Gi; `m` means a thousandth")
    return quantity


class Claim(ClusterSection):
    """A PersistentVolumeClaim to mount."""

    claimName: Name
    """Its name in the job's namespace."""
    mountPath: MountPath
    """Where the pods mount it; `data` means `/data`."""


class HostVolume(ClusterSection):
    """A `hostPath` volume to mount."""

    volumeName: str | None = None
    """A name for the volume."""
    hostPath: MountPath
    """A folder on the node."""
    mountPath: MountPath
    """Where the pods mount it."""


class LabelSelector(ClusterSection):
    """The pods' node affinity."""

    required: dict[LabelKey, LabelValues] = Field(default_factory=dict)
    """Node labels, each with the values that a node may have."""
    preferred: dict[LabelKey, LabelValues] = Field(default_factory=dict)
    """Node labels, each with the values that make a node preferred."""
    weights: list[Annotated[int, Field(ge=1, le=100)]] = Field(default_factory=list)
    """The weight of each preferred label, in order; by default 100."""

    @model_validator(mode="after")
    def _check_weights(self) -> Self:
        if self.weights and len(self.weights) != len(self.preferred):
            raise ValueError(f"has {len(self.weights)} weights for {len(self.preferred)} preferred labels")
        return self


class Toleration(ClusterSection):
    """A taint that the pods tolerate."""

    key: LabelKey | None = None
    """The taint's key."""
    operator: Literal["Equal", "Exists"] = "Equal"
    """Whether the taint's value must match."""
    value: LabelValue | None = None
    """The taint's value."""
    effect: Literal["NoSchedule", "PreferNoSchedule", "NoExecute"] | None = None
    """The taint's effect; by default any."""
    tolerationSeconds: int | None = None
    """How long a pod stays on a node with a `NoExecute` taint."""


class Resources(ClusterSection):
    """Each pod's resources, as in Kubernetes. An amount of 0 removes one that would be set by default."""

    requests: dict[LabelKey, str] = Field(default_factory=dict)
    """What each pod reserves, such as `{cpu: 32, memory: 256Gi}`. By default its GPUs, its EFA devices, and half of
    the CPUs and the memory that go with its GPUs, or more memory if offloaded activations need it."""
    limits: dict[LabelKey, str] = Field(default_factory=dict)
    """The most that each pod may use. By default CPU and memory have no limit."""

    @field_validator("requests", "limits")
    @classmethod
    def _check_amounts(cls, amounts: dict[str, str]) -> dict[str, str]:
        for name, amount in amounts.items():
            if name in ("memory", "ephemeral-storage") or name.startswith("hugepages-"):
                _check_bytes(amount)
            elif name == "cpu" or "/" in name:
                _check_quantity(amount)
            else:
                raise ValueError(f"{name!r} must be cpu, memory, ephemeral-storage, hugepages-SIZE or DOMAIN/DEVICE")
        return amounts

    @model_validator(mode="after")
    def _check_requests_within_limits(self) -> Self:
        for name, request in self.requests.items():
            limit = self.limits.get(name, "0")
            if 0 < quantity_value(limit) < quantity_value(request):
                raise ValueError(f"the request for {name}, {request}, is above its limit, {limit}")
        return self


class Capabilities(ClusterSection):
    """The container's Linux capabilities."""

    add: list[str] | None = None
    """Those to add. By default `IPC_LOCK` in a job with EFA, and otherwise none."""
    drop: list[str] = Field(default_factory=list)
    """Those to remove, such as `[ALL]`."""


class SeccompProfile(ClusterSection):
    """The pods' seccomp profile."""

    type: Literal["RuntimeDefault", "Unconfined", "Localhost"] | None = None
    """The kind of profile; by default the node's choice."""
    localhostProfile: str | None = None
    """The profile's file on the node, for `Localhost`."""


class SecurityContext(ClusterSection):
    """The fields of the pod's and the container's `securityContext`."""

    runAsUser: NonNegativeInt | None = None
    """The user id; by default the image's."""
    runAsGroup: NonNegativeInt | None = None
    """The group id; by default the image's."""
    runAsNonRoot: bool | None = None
    """Refuse to start as root."""
    fsGroup: NonNegativeInt | None = None
    """The group that is given the volumes' files."""
    fsGroupChangePolicy: Literal["Always", "OnRootMismatch"] | None = None
    """When the kubelet changes the group of a volume's files."""
    supplementalGroups: list[NonNegativeInt] = Field(default_factory=list)
    """More groups of the user."""
    seccompProfile: SeccompProfile = SeccompProfile()
    capabilities: Capabilities = Capabilities()
    allowPrivilegeEscalation: bool | None = None
    """Let programs such as `sudo` gain privileges. By default only with `privileged` or `SYS_ADMIN`."""
    privileged: bool | None = None
    """Run a privileged container."""
    readOnlyRootFilesystem: bool | None = None
    """Make the image's files read-only. `/tmp` is then an `emptyDir` volume."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.runAsNonRoot and self.runAsUser == 0:
            raise ValueError("runAsUser=0 is root, which runAsNonRoot forbids")
        if self.privileged and self.allowPrivilegeEscalation is False:
            raise ValueError("a privileged container needs allowPrivilegeEscalation")
        return self


class K8s(Remote):
    """The keys of `cluster=k8s`."""

    type: Literal["k8s"]
    """Install a Helm chart on Kubernetes, such as EKS or HyperPod."""
    namespace: Name = "default"
    """The job's namespace."""
    kube_context: str | None = None
    """The kubeconfig's context; by default the current one."""
    use_hyperpod_pytorch_job: bool = False
    """Create a HyperPodPyTorchJob instead of a Kubeflow PyTorchJob."""
    pullPolicy: Literal["Always", "IfNotPresent", "Never"] = "Always"
    """When nodes pull the image."""
    image_pull_secrets: list[Name] = Field(default_factory=list)
    """Secrets that hold a registry's credentials."""
    restartPolicy: Literal["auto", "ExitCode", "OnFailure", "Never", "Always"] = "auto"
    """Kubeflow's restart policy. With `auto`, a pod that was stopped or killed restarts, and an error fails the job."""
    max_restarts: NonNegativeInt = 5
    """How many times the job restarts after a fault, such as a pod that runs out of memory."""
    auto_resume: bool = False
    """Let HyperPod restart a PyTorchJob on healthy nodes after a hardware fault."""
    cleanPodPolicy: Literal["Running", "All", "None", "OnlyComplete"] | None = None
    """Which pods are deleted, with their logs, when the job ends. By default those that have ended stay."""
    persistent_volume_claims: list[Claim] = Field(default_factory=list)
    """PVCs to mount. The outputs go to the first, unless `exp_manager.exp_dir` is set."""
    volumes: list[HostVolume] = Field(default_factory=list)
    """Folders of the node to mount."""
    resources: Resources = Resources()
    shm_size: Annotated[str, AfterValidator(_check_bytes)] | None = None
    """The size of `/dev/shm`, such as `64Gi`. By default the pod's memory request; 0 sets no size."""
    security_context: SecurityContext = SecurityContext()
    label_selector: LabelSelector = LabelSelector()
    tolerations: list[Toleration] = Field(default_factory=list)
    """Taints to tolerate, besides `nvidia.com/gpu`."""
    custom_labels: dict[LabelKey, str] = Field(default_factory=dict)
    """Labels for the job and its pods."""
    annotations: dict[LabelKey, str] = Field(default_factory=dict)
    """Annotations for the job and its pods."""
    service_account_name: Name | None = None
    """The pods' service account, such as one that may read S3."""
    priority_class_name: Name | None = None
    """The pods' priority class."""
    queue_name: LabelValue | None = None
    """The Kueue local queue."""
    hostNetwork: bool = False
    """Put the pods on their nodes' network."""

    @field_validator("custom_labels")
    @classmethod
    def _check_label_values(cls, labels: dict[str, str]) -> dict[str, str]:
        # Checked here, since only a plain map of strings takes an override whose key has dots.
        for value in labels.values():
            _check_label_value(value)
        return labels

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        paths = self.mount_paths
        if duplicate := next((path for path in paths if paths.count(path) > 1), None):
            raise ValueError(f"two volumes are mounted at {duplicate}")
        if self.cleanPodPolicy == ("Running" if self.use_hyperpod_pytorch_job else "OnlyComplete"):
            raise ValueError("cleanPodPolicy=Running is for a PyTorchJob, and OnlyComplete for a HyperPodPyTorchJob")
        return self

    @property
    def mount_paths(self) -> list[str]:
        return [claim.mountPath for claim in self.persistent_volume_claims] + [v.mountPath for v in self.volumes]

    def unused_keys(self) -> dict[str, str]:
        unused = {"shm_size": "a volume is mounted at /dev/shm"} if "/dev/shm" in self.mount_paths else {}
        if self.use_hyperpod_pytorch_job:
            unused["restartPolicy"] = "HyperPod's operator restarts processes"
            unused["auto_resume"] = "HyperPod's operator recovers from hardware faults by itself"
        return unused
