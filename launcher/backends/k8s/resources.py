"""A pod's resources, its shared memory and its security context."""

from typing import Any

from launcher.planning.hardware import Instance
from launcher.recipe.schema.clusters import K8s
from launcher.recipe.schema.clusters.k8s import SecurityContext, quantity_value

_NODE_FRACTION = 0.5  # The kubelet and the node's DaemonSets reserve a part, which is large on a small instance.
_MAX_NODE_FRACTION = 0.8
_MIN_GIB_PER_PROCESS = 4  # With one CPU, this fits beside each GPU of the smallest instance types.
_MAY_EXCEED_REQUEST = ("cpu", "memory", "ephemeral-storage")  # Any other resource's limit must equal its request.
_CONTAINER_FIELDS = {"capabilities", "allowPrivilegeEscalation", "privileged", "readOnlyRootFilesystem"}


def device_requests(gpus: int, efa_devices: int) -> dict[str, str]:
    return {"nvidia.com/gpu": str(gpus), "vpc.amazonaws.com/efa": str(efa_devices)}


def host_requests(instance: Instance | None, processes: int, needed_gib: float = 0) -> dict[str, str]:
    """Return the default CPU and memory requests. `instance` is None if the pod may run on any type of node.

    `needed_gib` raises the memory, as far as a node is likely to have it. A pod above its request is evicted first.
    """
    if not (instance and instance.gpu_count and instance.vcpus and instance.host_ram_gib):
        return {"cpu": str(processes), "memory": f"{max(processes * _MIN_GIB_PER_PROCESS, int(needed_gib))}Gi"}
    share = _NODE_FRACTION * min(processes / instance.gpu_count, 1)
    gib = max(instance.host_ram_gib * share, min(needed_gib, instance.host_ram_gib * _MAX_NODE_FRACTION))
    return {"cpu": f"{int(instance.vcpus * share * 1000)}m", "memory": f"{int(gib * 1024)}Mi"}


def container_resources(cluster: K8s, default_requests: dict[str, str]) -> dict[str, dict[str, str]]:
    """Return the container's `resources`. As in Kubernetes, a limit without a request is also the request."""
    given = cluster.resources
    limits = {name: amount for name, amount in given.limits.items() if name in _MAY_EXCEED_REQUEST}
    limits = {name: amount for name, amount in limits.items() if quantity_value(amount)}
    device_limits = {name: amount for name, amount in given.limits.items() if name not in _MAY_EXCEED_REQUEST}
    requests = default_requests | limits | given.requests | device_limits
    requests = {name: amount for name, amount in requests.items() if quantity_value(amount)}
    limits |= {name: amount for name, amount in requests.items() if name not in _MAY_EXCEED_REQUEST}
    return {"requests": requests, "limits": limits}


def shm_volume(cluster: K8s, resources: dict[str, dict[str, str]]) -> dict[str, Any]:
    """Return the volume for /dev/shm. A container's own has 64 MB, too little for NCCL."""
    size = cluster.shm_size or resources["requests"].get("memory", "0")
    return {"emptyDir": {"medium": "Memory", "sizeLimit": size} if quantity_value(size) else {"medium": "Memory"}}


def pod_security_context(given: SecurityContext) -> dict[str, Any]:
    return given.model_dump(exclude_defaults=True, exclude=_CONTAINER_FIELDS)


def container_security_context(given: SecurityContext, *, uses_efa: bool) -> dict[str, Any]:
    context = given.model_dump(exclude_defaults=True, include=_CONTAINER_FIELDS)
    if uses_efa:  # It registers memory, which has to be locked.
        context.setdefault("capabilities", {}).setdefault("add", ["IPC_LOCK"])
    if not (given.privileged or {"SYS_ADMIN", "CAP_SYS_ADMIN"} & set(given.capabilities.add or ())):
        context.setdefault("allowPrivilegeEscalation", False)
    return context


def home_variables(given: SecurityContext) -> dict[str, str]:
    """Return the variables that give the caches a writable home, where the image's may not be.

    Python needs `USER` for a user id that /etc/passwd lacks.
    """
    if given.runAsUser or given.readOnlyRootFilesystem:
        return {"HOME": "/tmp", "USER": "hyperlaunch"}
    return {}
