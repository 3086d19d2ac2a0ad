"""Backends start the one entry point somewhere. Each loads on demand, so that Slurm users need no cloud SDK."""

from importlib import import_module
from typing import Any

from launcher.backends.protocol import Backend, Follower
from launcher.recipe.schema import Config
from launcher.runs.folder import JobRecord

_CLASSES = {
    "local": "local.LocalBackend",
    "slurm": "slurm.backend.SlurmBackend",
    "k8s": "k8s.backend.K8sBackend",
    "sm_jobs": "sm_jobs.backend.SmJobsBackend",
}
# Jobs that run AWS's own trainers are submitted in their own ways, and followed like any other.
_MANAGED = {
    "serverless": "sm_jobs.follower.ManagedTrainingJob",
    "nova_sm_jobs": "sm_jobs.follower.ManagedTrainingJob",
    "nova_k8s": "nova.k8s.NovaRelease",
}


def _made(name: str) -> Any:
    module, _, class_name = name.rpartition(".")
    return getattr(import_module(f"{__name__}.{module}"), class_name)()


def backend_named(name: str) -> Backend:
    backend: Backend = _made(_CLASSES[name])
    return backend


def _replicated(inner: Backend) -> Backend:
    from launcher.backends.replicated import ReplicatedBackend

    return ReplicatedBackend(inner)


def backend_for(config: Config) -> Backend:
    recipe, backend = config.recipes, backend_named(config.cluster.type)
    return _replicated(backend) if recipe.trainer.strategy == "diloco" and recipe.diloco.replica is None else backend


def backend_of(record: JobRecord) -> Follower:
    if record.backend in _MANAGED:
        follower: Follower = _made(_MANAGED[record.backend])
        return follower
    backend = backend_named(record.backend)
    return _replicated(backend) if "replicas" in record.details else backend
