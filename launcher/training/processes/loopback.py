"""Keep a job that has one node off the network: its stores, gloo and NCCL listen on loopback only."""

import os
import socket
from typing import TYPE_CHECKING

import psutil

from launcher.recipe.schema import Config

if TYPE_CHECKING:
    from torch.distributed import TCPStore

LOOPBACK = "127.0.0.1"


def is_single_node() -> bool:
    return os.environ.get("PET_NNODES", "1") in ("1", "1:1")


def loopback_interface() -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == LOOPBACK for each in addresses):
            return name
    return "lo"


def bind_to_loopback(config: Config) -> None:
    """On a single node, point gloo and NCCL at loopback. It overrides an image's setting, but not `env_vars`."""
    if not is_single_node():
        return
    variables = ["GLOO_SOCKET_IFNAME"]
    rollouts = config.recipes.technique.compute_profile().rollouts
    uses_outside_server = rollouts and rollouts.uses_vllm_url
    if not uses_outside_server:  # The server at `vllm_url` gets its weights over NCCL.
        variables.append("NCCL_SOCKET_IFNAME")
    for variable in variables:
        if variable not in config.env_vars:
            os.environ[variable] = loopback_interface()


def loopback_store() -> "TCPStore":
    """Start a store's server on a free port. Left to open its own socket, it would listen on every interface."""
    from torch.distributed import TCPStore

    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    return TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
