"""`cluster`: one class for each backend."""

from typing import Annotated, Literal

from pydantic import Field

from launcher.recipe.schema.base import Section


class Local(Section):
    type: Literal["local"]
    """Run on this machine."""


class Slurm(Section):
    type: Literal["slurm"]
    """Submit with sbatch."""


class K8s(Section):
    type: Literal["k8s"]
    """Install a Helm chart on Kubernetes."""


class SmJobs(Section):
    type: Literal["sm_jobs"]
    """Create a SageMaker training job."""


Cluster = Annotated[Local | Slurm | K8s | SmJobs, Field(discriminator="type")]
