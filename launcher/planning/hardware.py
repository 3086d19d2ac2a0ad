"""Machine types: the catalog in instances.yaml, and the user's own under `hardware`."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import yaml

from launcher.recipe.schema.config import LaunchSettings
from launcher.support.errors import Refusal, did_you_mean

DEFAULT_INSTANCE_TYPE = "p5.48xlarge"


@dataclass(frozen=True)
class Instance:
    """One node."""

    name: str  # Without `ml.`.
    gpu_count: int
    gpu: str | None = None
    gpu_memory_mib: int | None = None
    bf16_tflops: float | None = None
    vcpus: int | None = None
    host_ram_gib: float | None = None
    efa_interfaces: int = 0
    usd_per_hour: float | None = None
    price_basis: str | None = None


@cache
def instance_catalog() -> dict[str, Instance]:
    text = Path(__file__).with_name("instances.yaml").read_text()
    rows = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    return {name: Instance(name, **row) for name, row in rows.items()}


def instance_for(config: LaunchSettings) -> Instance:
    """The node that `instance_type` and `hardware` describe."""
    described = config.hardware.model_dump(exclude_none=True)
    if "usd_per_hour" in described:
        described["price_basis"] = "hardware.usd_per_hour"
    name = (config.instance_type or ("own" if "gpu_count" in described else DEFAULT_INSTANCE_TYPE)).removeprefix("ml.")
    if name in instance_catalog():
        return replace(instance_catalog()[name], **described)
    if "gpu_count" in described:
        return Instance(name, **described)
    raise Refusal(
        f"instance_type: {name!r} is not known.{did_you_mean(name, instance_catalog())} "
        "To describe your own machine, set hardware.gpu_count and hardware.gpu_memory_mib."
    )
