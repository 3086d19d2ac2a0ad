"""Backends start the one entry point somewhere. Each loads on demand, so that Slurm users need no cloud SDK."""

from importlib import import_module

from launcher.backends.protocol import Backend

_CLASSES = {"local": "local.LocalBackend"}


def backend_named(name: str) -> Backend:
    module, _, class_name = _CLASSES[name].rpartition(".")
    backend: Backend = getattr(import_module(f"{__name__}.{module}"), class_name)()
    return backend
