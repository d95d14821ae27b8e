"""Asks Linux whose program is at the other end of a loopback connection, as sock_diag(7) describes.

psutil would read /proc/net/tcp and every process's files, which takes longer than scoring a request.
"""

import contextlib
import functools
import ipaddress
import os
import socket
import struct
import sys
from pathlib import Path
from typing import NamedTuple

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ANY = 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")  # length, type, flags, sequence number, port id
_UID_OFFSET = _HEADER.size + 64  # in inet_diag_msg
_NOBODY = -1
_SILENT_PROXIES = ("nginx", "openresty", "haproxy", "socat")  # by default, they add no header
Address = tuple[str, int]


class Peer(NamedTuple):
    uid: int
    proxy: str | None  # the program's name, if it is one of `_SILENT_PROXIES`


def find_peer(client: Address, server: Address) -> Peer | None:
    """Returns who holds the client's socket, or None where the system does not tell."""
    if sys.platform != "linux":
        return None
    source, destination = (ipaddress.ip_address(host) for host, _ in (client, server))
    family = socket.AF_INET if source.version == 4 else socket.AF_INET6
    request = struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ANY)  # in any state
    request += struct.pack("!HH16s16s", client[1], server[1], source.packed, destination.packed)
    request += struct.pack("=III", 0, _ANY, _ANY)  # on any interface, with any cookie
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0) + request)
            answer = kernel.recv(1024, socket.MSG_DONTWAIT)
    except OSError:  # a sandbox without netlink
        return None
    if _HEADER.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    uid, inode = struct.unpack_from("=II", answer, _UID_OFFSET)
    if not inode:  # Linux reports a socket that was closed as root's
        return Peer(_NOBODY, None)
    return Peer(uid, _proxy_holding(inode))


@functools.lru_cache(maxsize=1024)
def _proxy_holding(inode: int) -> str | None:
    for process, name in _proxies_among(frozenset(Path("/proc").glob("[0-9]*"))).items():
        with contextlib.suppress(OSError):  # it has ended, or is another user's
            if any(os.path.realpath(file).endswith(f"/socket:[{inode}]") for file in (process / "fd").iterdir()):
                return name
    return None


@functools.lru_cache(maxsize=1)
def _proxies_among(processes: frozenset[Path]) -> dict[Path, str]:
    names = {}
    for process in processes:
        with contextlib.suppress(OSError):
            names[process] = (process / "comm").read_text(errors="replace").strip()
    return {process: name for process, name in names.items() if name in _SILENT_PROXIES}
