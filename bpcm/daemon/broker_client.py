"""The rank's side of the socket broker, whose protocol broker.py describes."""

import os
import secrets
import socket
import time
from contextlib import suppress

from bpcm.daemon import protocol
from bpcm.daemon.broker import REPLY_PREFIX, TIMEOUT_SECONDS
from bpcm.daemon.client import ask_daemon
from bpcm.errors import ConfigError
from bpcm_transport.ethernet import ports


def open_port(rail: str, daemon: str) -> tuple[socket.socket, int]:
    """Returns a bound packet socket and its port. Asks the daemon if CAP_NET_RAW is missing."""
    port = secrets.randbits(32)
    with suppress(PermissionError), ports.new_socket() as sock:
        ports.bind(sock, rail, port)
        return sock.dup(), port
    request = protocol.OpenPort(rail, port, secrets.token_hex(8), secrets.token_hex(16))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(REPLY_PREFIX + request.reply_to)
        listener.listen()
        try:
            while getattr(
                reply := ask_daemon(daemon, request, TIMEOUT_SECONDS), "try_again", False
            ):
                time.sleep(0.2)
            if isinstance(reply, protocol.Refused):
                raise ConnectionError(reply.reason)
        except ConnectionError as error:
            raise ConfigError(
                f"raw frames on {rail} need a privilege: list it in the rails or link_rails of a "
                f"daemon, grant this process CAP_NET_RAW, or give {rail} an IP address ({error})"
            ) from None
        return _receive_socket(listener, request.token.encode()), port


def _receive_socket(listener: socket.socket, token: bytes) -> socket.socket:
    """Any process can connect to the listener, so the token identifies the daemon's connection."""
    listener.setblocking(False)
    while True:
        with listener.accept()[0] as sender, suppress(BlockingIOError):
            sender.setblocking(False)
            received, descriptors, *_ = socket.recv_fds(sender, len(token), 1)
            if received == token:
                os.set_inheritable(descriptors[0], False)
                return socket.socket(fileno=descriptors[0])
            for descriptor in descriptors:
                os.close(descriptor)
