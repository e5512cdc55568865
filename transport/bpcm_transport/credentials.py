"""Who is at the other end of a Unix socket, by the kernel's word."""

import socket
import struct

_UCRED = struct.Struct("iII")


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """Its user and its process."""
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    pid, uid, _ = _UCRED.unpack(raw)
    return uid, pid
