"""`hardware`: a machine type that the catalog lacks, or corrections to one that it has."""

from pydantic import Field

from launcher.recipe.schema.base import Section


class Hardware(Section):
    gpu: str | None = None
    """The GPU's name."""
    gpu_count: int | None = Field(default=None, ge=0)
    """GPUs in each node."""
    gpu_memory_mib: int | None = Field(default=None, gt=0)
    """Memory of one GPU, as nvidia-smi shows it."""
    bf16_tflops: float | None = Field(default=None, gt=0)
    """Dense bfloat16 peak of one GPU."""
    vcpus: int | None = Field(default=None, gt=0)
    """CPU threads in each node."""
    host_ram_gib: float | None = Field(default=None, gt=0)
    """Host memory of each node."""
    efa_interfaces: int | None = Field(default=None, ge=0)
    """EFA devices in each node."""
    usd_per_hour: float | None = Field(default=None, ge=0)
    """What you pay for one node."""
