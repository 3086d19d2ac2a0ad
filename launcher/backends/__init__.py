"""Backends start the one entry point somewhere. Each loads on demand, so that Slurm users need no cloud SDK."""

from importlib import import_module

from launcher.backends.protocol import Backend

_CLASSES = {
    "local": "local.LocalBackend",
    "slurm": "slurm.backend.SlurmBackend",
    "k8s": "k8s.backend.K8sBackend",
    "sm_jobs": "sm_jobs.backend.SmJobsBackend",
}


def backend_named(name: str) -> Backend:
    module, _, class_name = _CLASSES[name].rpartition(".")
    backend: Backend = getattr(import_module(f"{__name__}.{module}"), class_name)()
    return backend
