"""A rank's way to its node's daemon, or to the same code in its own process."""

import logging
import os
import socket
from typing import TypeVar

import msgspec
import zmq

from bpcm.config import DEFAULT_SOCKET, Config
from bpcm.daemon import protocol
from bpcm.daemon.service import Caller, NodeService
from bpcm.errors import ConfigError

R = TypeVar("R", bound=protocol.Message)

REPLY_SECONDS = 3
log = logging.getLogger("bpcm")


def is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(REPLY_SECONDS)
        try:
            probe.connect(path)
        except OSError:
            return False
        return True


class DaemonClient:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._embedded: NodeService | None = None

    @property
    def embedded(self) -> bool:
        return self._embedded is not None

    def ask(self, request: protocol.Request, expected: type[R]) -> R:
        reply = None if self._embedded else self._ask_daemon(request)
        if reply is None:
            self._embedded = self._embedded or NodeService(self._config)
            reply = self._embedded.handle(request, Caller(os.geteuid(), os.getpid()))
        if not isinstance(reply, expected):
            raise ConfigError(getattr(reply, "reason", f"the daemon answered {reply}"))
        return reply

    def _ask_daemon(self, request: protocol.Request) -> object:
        path = self._config.socket
        if not is_listening(path):
            if path != DEFAULT_SOCKET:
                log.warning("no daemon listens on %s; carrying on without one", path)
            return None
        with zmq.Context() as context, context.socket(zmq.REQ) as daemon:
            daemon.linger = 0
            daemon.connect(f"ipc://{path}")
            daemon.send(protocol.pack(request))
            try:
                if daemon.poll(REPLY_SECONDS * 1000):
                    return protocol.unpack(daemon.recv(), protocol.Reply)
                problem = "does not answer"
            except msgspec.DecodeError as error:
                problem = f"cannot be understood ({error})"
        log.warning("the daemon on %s %s; carrying on without it", path, problem)
        return None
