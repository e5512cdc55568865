"""Asks the kernel who is at the other end of a Unix socket."""

import socket
import struct

_UCRED = struct.Struct("iII")


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The peer's user id and process id."""
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)
    pid, uid, _ = _UCRED.unpack(raw)
    return uid, pid
