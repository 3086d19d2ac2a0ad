"""Refuses sockets to anything but loopback. On PYTHONPATH, it guards every Python process that a test starts."""

import ipaddress
import socket
import sys

_OWN_NAMES = {"", "localhost", socket.gethostname()}


def _is_loopback(host):
    host = host.decode() if isinstance(host, bytes) else host
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host is None or host in _OWN_NAMES
    return address.is_loopback or address.is_unspecified


def refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if not _is_loopback(host):
        raise PermissionError(f"tests talk to loopback only, not to {host!r}")


sys.addaudithook(refuse_other_hosts)
