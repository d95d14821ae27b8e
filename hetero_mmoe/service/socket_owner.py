"""Asks Linux whose program is at the other end of a loopback connection, as sock_diag(7) describes.

It takes microseconds. /proc/net/tcp, which psutil reads, takes milliseconds even with no connections.
"""

import ipaddress
import socket
import struct
import sys

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_ANY = 0xFFFFFFFF
_HEADER = struct.Struct("=IHHII")  # length, type, flags, sequence number, port id
_UID_OFFSET = _HEADER.size + 64  # in inet_diag_msg
_NOBODY = -1
Address = tuple[str, int]


def socket_owner(client: Address, server: Address) -> int | None:
    """Returns the user id of the client's socket, or None where the system does not tell."""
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
    return uid if inode else _NOBODY  # Linux reports a socket that was closed as root's
