"""Where a job's nodes and workers find their coordinator."""

import os
from pathlib import Path

COORDINATOR = "HYPERLAUNCH_COORDINATOR"  # HOST:PORT. A keeper sets it for its workers.
FIRST_NODE_FILE = "HYPERLAUNCH_FIRST_NODE_FILE"  # Names the host, where another one may take the first node's place.
REPLACEMENT = "HYPERLAUNCH_REPLACEMENT"  # Set for a worker or a node that takes the place of a lost one.
EXIT_START_AGAIN = 76  # A worker asks its keeper for a new process, as its state is of no use any more.
EXIT_DEVICE_FAULT = 77


def is_kept() -> bool:
    """Whether this worker runs under a keeper."""
    return COORDINATOR in os.environ


def address_of(coordinator: str) -> tuple[str, int]:
    """Asked anew for each connection."""
    host, _, port = coordinator.rpartition(":")
    if path := os.environ.get(FIRST_NODE_FILE):
        host = Path(path).read_text().strip()
    return host, int(port)
