"""Sends requests to the node's daemon. Without a daemon, `NodeService` answers in this process."""

import logging
import socket
from typing import TypeVar

import zmq

from bpcm.config import DEFAULT_SOCKET, Config
from bpcm.daemon import protocol
from bpcm.daemon.service import NodeService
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


def ask_daemon(path: str, request: protocol.Message, seconds: float = REPLY_SECONDS) -> object:
    """Returns the reply. Raises ConnectionError if there is none, or if it cannot be decoded."""
    if not is_listening(path):
        raise ConnectionRefusedError(f"no daemon listens on {path}")
    with zmq.Context() as context, context.socket(zmq.REQ) as daemon:
        daemon.linger = 0
        daemon.connect(f"ipc://{path}")
        daemon.send(protocol.pack(request))
        if not daemon.poll(int(seconds * 1000)):
            raise ConnectionError(f"the daemon on {path} does not answer")
        try:
            return protocol.unpack(daemon.recv(), protocol.Reply)
        except ValueError as error:
            raise ConnectionError(f"the daemon on {path} cannot be understood ({error})") from None


class DaemonClient:
    def __init__(self, config: Config) -> None:
        self._socket = config.socket
        self._embedded = NodeService(config)
        #: Whether there is a daemon, as far as is known.
        self.present = True

    def note_presence(self, is_present: bool) -> None:
        self.present = is_present

    def register(self, request: protocol.Register) -> protocol.Registered:
        """Each new job looks for the daemon again, as one may have been started meanwhile."""
        self.present = True
        return self.ask(request, protocol.Registered)

    def ask(self, request: protocol.ForService, expected: type[R]) -> R:
        reply = self._ask_daemon(request) if self.present else None
        if reply is None or getattr(reply, "try_again", False):
            reply = self._embedded.handle(request)
        if not isinstance(reply, expected):
            raise ConfigError(getattr(reply, "reason", f"the daemon answered {reply}"))
        return reply

    def _ask_daemon(self, request: protocol.ForService) -> object:
        try:
            return ask_daemon(self._socket, request)
        except ConnectionError as error:
            self.present = False
            # Having no daemon on the default socket is normal, and deserves no warning.
            if self._socket != DEFAULT_SOCKET or type(error) is ConnectionError:
                log.warning("%s; carrying on without it", error)
            return None
