"""The nodes that a plan is for, and the memory that a job can really have on them."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

from launcher.planning.device_split import DeviceSplit, split_devices
from launcher.planning.execution_plan import ExecutionPlan
from launcher.planning.hardware import Instance, gpu_specs
from launcher.recipe.schema import Config
from launcher.recipe.schema.clusters import K8s, Slurm
from launcher.recipe.schema.clusters.k8s import quantity_value
from launcher.recipe.schema.recipe import replicas_here
from launcher.support.gpus import visible_gpus

THIS_MACHINE = "local"
_DRIVER_SHARE = 0.015  # Of a GPU's stated size: an 80 GiB H100 offers 79.2, a 40 GiB A100 39.4.
_SYSTEM_SHARE = 0.05  # Of a node's stated host memory.
_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Machines:
    """A number of nodes of one type. `nodes` and `devices` count only those that train."""

    node: Instance
    nodes: int
    devices: int  # Processes per node.
    free: bool = False  # The node's memory sizes are what is free now, not its capacity.
    started: bool = False  # They were measured inside the job, which has its CUDA context already.
    server_nodes: int = 0  # Further nodes, which run the job's vLLM servers.
    server_gpus: int = 0  # Further GPUs of each node, which do.
    gpu_capacity_mib: int | None = None  # A GPU's whole size, if the node's is what is free.
    host_limit_gib: float | None = None  # What the scheduler or the running job finds. It bounds activation offload.

    @property
    def split(self) -> DeviceSplit:
        """All of the job's nodes and devices, with those that serve."""
        nodes = self.nodes + self.server_nodes
        return DeviceSplit(nodes, self.devices + self.server_gpus, self.server_gpus, self.server_nodes)

    @property
    def vllm_devices(self) -> int:
        """The devices of one node that run vLLM."""
        return self.server_gpus or self.devices

    @property
    def vllm_gpus(self) -> int:
        return (self.server_nodes or self.nodes) * self.vllm_devices

    @property
    def gpu_capacity_gib(self) -> float | None:
        """The size of a GPU, which vLLM's memory share is a fraction of."""
        size = self.gpu_capacity_mib or self.node.gpu_memory_mib
        return size / 1024 if size and self.on_gpu else None

    @property
    def ranks(self) -> int:
        return self.nodes * self.devices

    @property
    def on_gpu(self) -> bool:
        return self.node.gpu_count > 0

    @property
    def usable_host_gib(self) -> float | None:
        size = self.node.host_ram_gib
        return size if size is None or self.free else size * (1 - _SYSTEM_SHARE)

    def usable_host_gib_for(self, plan: ExecutionPlan) -> float | None:
        sizes = (self.usable_host_gib, self.host_limit_gib if plan.activation_offload else None)
        return min((size for size in sizes if size is not None), default=None)

    @property
    def usable_gib(self) -> float | None:
        """The memory of one process: its GPU's, or else its share of the host's."""
        if not self.on_gpu:
            return None if self.usable_host_gib is None else self.usable_host_gib / self.devices
        size = self.node.gpu_memory_mib
        return None if size is None else size / 1024 * (1 if self.free else 1 - _DRIVER_SHARE)


def devices_per_node(config: Config, node: Instance) -> int:
    """Return the devices that the job uses on each node, those of its vLLM servers included."""
    return split_devices(config.recipes, node.gpu_count).devices


def scheduler_limit_gib(config: Config) -> float | None:
    """Return the host memory above which Slurm or Kubernetes ends the job, if the config sets that."""
    cluster = config.cluster
    size = 0.0
    if isinstance(cluster, Slurm) and cluster.mem:
        amount = cluster.mem.upper().removesuffix("B")
        size = quantity_value(f"{amount}Mi" if amount.isdecimal() else f"{amount}i")
    elif isinstance(cluster, K8s):
        size = quantity_value(cluster.resources.limits.get("memory", "0"))
    return size / 2**30 or None


def machines_for(config: Config, node: Instance, *, free: bool = False) -> Machines:
    """Return the machines that a config asks for. Where its servers leave no device to train, one is assumed."""
    split = split_devices(config.recipes, node.gpu_count)
    server_gpus = min(split.server_gpus, split.devices - 1)
    return Machines(
        node,
        split.training_nodes,
        split.devices - server_gpus,
        free=free,
        server_nodes=split.server_nodes,
        server_gpus=server_gpus,
        host_limit_gib=scheduler_limit_gib(config),
    )


def free_host_gib() -> float:
    import psutil

    free = psutil.virtual_memory().available
    try:  # A container's limit. Its file cache can be evicted, so only anonymous memory counts against it.
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(used))
    except (OSError, ValueError, KeyError):
        pass
    return float(free / 2**30)


def this_machine(config: Config) -> Instance:
    """Return one job's share of this machine, with what is free now. Of `hardware`, only price and speed apply."""
    gpus = visible_gpus()
    devices = config.recipes.trainer.devices
    jobs = replicas_here(config.recipes)
    in_use = gpus if devices == "auto" or jobs > 1 else gpus[:devices]
    jobs_per_gpu = math.ceil(jobs / max(len(gpus), 1))
    name = gpus[0][1] if gpus else None
    cpus = os.cpu_count()
    return Instance(
        THIS_MACHINE,
        gpu_count=max(len(gpus) // jobs, 1) if gpus else 0,
        gpu=name,
        gpu_memory_mib=min((mib // jobs_per_gpu for *_, mib in in_use if mib is not None), default=None),
        bf16_tflops=config.hardware.bf16_tflops or gpu_specs(name).bf16_tflops,
        vcpus=cpus and max(cpus // jobs, 1),
        host_ram_gib=free_host_gib() / jobs,
        usd_per_hour=config.hardware.usd_per_hour,
        price_basis=None if config.hardware.usd_per_hour is None else "hardware.usd_per_hour",
    )
