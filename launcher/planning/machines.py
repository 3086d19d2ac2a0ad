"""The nodes that a plan is for, and the memory that a job can really have on them."""

import os
import re
import subprocess
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import yaml

from launcher.planning.hardware import Instance
from launcher.recipe.schema import Config

THIS_MACHINE = "local"
_DRIVER_SHARE = 0.015  # Of a card's stated size: an 80 GiB H100 offers 79.2, a 40 GiB A100 39.4.
_SYSTEM_SHARE = 0.05  # Of a node's stated host memory.
_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Gpu:
    bf16_tflops: float | None = None
    memory_gb_s: float = 1000
    nvlink_gb_s: float | None = None


@cache
def gpu_named(name: str | None) -> Gpu:
    rows = yaml.load(Path(__file__).with_name("gpus.yaml").read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    words = re.split(r"[\s-]+", (name or "").upper())
    found = next((Gpu(**rows[word]) for word in words if word in rows), Gpu())
    return replace(found, nvlink_gb_s=None) if "PCIE" in words else found


@dataclass(frozen=True)
class Machines:
    node: Instance
    nodes: int
    devices: int  # Processes on each node.
    free: bool = False  # The node's memory figures are what is free now, not its size.
    started: bool = False  # They were taken inside the job, which has its CUDA context already.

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

    @property
    def usable_gib(self) -> float | None:
        """For one process: of its GPU, or else its share of the host's memory."""
        if not self.on_gpu:
            return None if self.usable_host_gib is None else self.usable_host_gib / self.devices
        size = self.node.gpu_memory_mib
        return None if size is None else size / 1024 * (1 if self.free else 1 - _DRIVER_SHARE)


def free_host_gib() -> float:
    import psutil

    free = psutil.virtual_memory().available
    try:  # A container's limit. Its file cache can be given up, so only anonymous memory counts against it.
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((_CGROUP / "memory.max").read_text()) - int(used))
    except (OSError, ValueError, KeyError):
        pass
    return float(free / 2**30)


def _visible_gpus() -> list[tuple[str, int | None]]:
    """Names and free MiB, in the order that CUDA_VISIBLE_DEVICES gives them."""
    query = ["nvidia-smi", "--query-gpu=index,uuid,name,memory.free", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [row for line in lines if len(row := [cell.strip() for cell in line.split(",")]) == 4]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        wanted = [word.strip() for word in visible.split(",") if word.strip()]
        rows = [row for word in wanted for row in rows if word == row[0] or (word[:4] == "GPU-" and word in row[1])]
    return [(name, int(free) if free.isdigit() else None) for _, _, name, free in rows]


def this_machine(config: Config) -> Instance:
    """With the memory that is free now. Of `hardware`, only the price and the speed apply."""
    gpus, devices = _visible_gpus(), config.recipes.trainer.devices
    free = [mib for _, mib in (gpus if devices == "auto" else gpus[:devices]) if mib is not None]
    name, price = gpus[0][0] if gpus else None, config.hardware.usd_per_hour
    return Instance(
        THIS_MACHINE,
        gpu_count=len(gpus),
        gpu=name,
        gpu_memory_mib=min(free, default=None),
        bf16_tflops=config.hardware.bf16_tflops or gpu_named(name).bf16_tflops,
        vcpus=os.cpu_count(),
        host_ram_gib=free_host_gib(),
        usd_per_hour=price,
        price_basis=None if price is None else "hardware.usd_per_hour",
    )
