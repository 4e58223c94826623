"""For whatever starts Ray: a network namespace that has loopback and nothing else."""

import fcntl
import socket
import struct
from pathlib import Path

_SET_FLAGS, _UP = 0x8914, 1


def require_loopback_alone() -> None:
    """Also brings it up, since a new namespace has it down."""
    if Path("/proc/net/fib_trie").read_text().strip():  # Only a new one has no address at all.
        raise RuntimeError("run this under `unshare --map-root-user --net`")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def attempts_to_leave() -> int:
    """Connections and datagrams of this namespace that were meant for anywhere else."""
    names, values = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])
