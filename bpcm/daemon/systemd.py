"""Tells systemd how the service is doing, if systemd has started it."""

import os
import socket
from contextlib import suppress


def notify(**fields: object) -> None:
    if path := os.environ.get("NOTIFY_SOCKET"):
        lines = (f"{name}={' '.join(str(value).split())}" for name, value in fields.items())
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            address = "\0" + path[1:] if path.startswith("@") else path
            sock.sendto("\n".join(lines).encode(errors="replace"), socket.MSG_DONTWAIT, address)
