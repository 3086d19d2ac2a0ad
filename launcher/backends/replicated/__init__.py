"""A DiLoCo run's jobs as one run, on any backend. Each job is a whole run of its own, in `replicas/`."""

from launcher.backends.replicated.backend import ReplicatedBackend

__all__ = ["ReplicatedBackend"]
