"""Ends the TCP sockets that UCX leaves open when endpoints are closed during an outage.

UCX keeps a closed endpoint's socket for receiving, and the peer keeps the connection that it made
to answer on. Each failure of a path would cost a few descriptors for good. A socket that is shut
down goes through UCX's own error handling, which frees all that belongs to it.
"""

import os
import socket
import stat
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress

Address = tuple[str, int]

_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 6}


def listeners() -> set[Address]:
    return {each.getsockname()[:2] for each in _tcp_sockets() if _listens(each)}


def adopt_listeners(is_ours: Callable[[Address], bool]) -> list[Address]:
    """Turn keepalive on. Accepted sockets inherit it, and so notice a peer whose FIN was lost."""
    found = []
    for each in _tcp_sockets():
        if _listens(each) and is_ours(address := each.getsockname()[:2]):
            found.append(address)
            each.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in _KEEPALIVE.items():
                each.setsockopt(socket.IPPROTO_TCP, option, value)
    return sorted(found)


class Reaper:
    """Of the connections from one rail to one of a peer's workers, only the newest is in use."""

    def __init__(self) -> None:
        self.peer_workers: set[Address] = set()
        self._first_seen: dict[int, int] = {}
        self._rounds = 0

    def reap(self) -> None:
        self._rounds += 1
        connections: defaultdict[object, list[int]] = defaultdict(list)
        for each in _tcp_sockets():
            with suppress(OSError):  # not connected
                if (remote := each.getpeername()[:2]) in self.peer_workers:
                    connections[each.getsockname()[0], remote].append(_identity(each))
        seen = self._first_seen = {
            one: self._first_seen.get(one, self._rounds)
            for many in connections.values()
            for one in many
        }
        stale = {
            one
            for many in connections.values()
            for one in many
            if seen[one] < max(map(seen.__getitem__, many))
        }
        for each in _tcp_sockets() if stale else ():
            if _identity(each) in stale:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)


def _tcp_sockets() -> Iterator[socket.socket]:
    """Duplicates, since the owner may close a descriptor, and reuse its number, at any time."""
    for name in os.listdir("/proc/self/fd"):
        try:
            # Closing a duplicate of a file would drop the program's locks on it.
            if not stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                continue
            duplicate = os.dup(int(name))
        except OSError:
            continue
        try:
            # Said to be non-blocking, or a default timeout would change the original's mode.
            each = socket.socket(
                socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK, 0, duplicate
            )
        except OSError:
            os.close(duplicate)
            continue
        with each:
            if each.getsockopt(socket.SOL_SOCKET, socket.SO_PROTOCOL) == socket.IPPROTO_TCP:
                yield each


def _listens(each: socket.socket) -> bool:
    return bool(each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN))


def _identity(each: socket.socket) -> int:
    return os.fstat(each.fileno()).st_ino
