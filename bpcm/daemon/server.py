"""Serves the node's clients on a Unix socket."""

import asyncio
import fcntl
import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import msgspec
import zmq
import zmq.asyncio

from bpcm.config import Config
from bpcm.daemon import protocol
from bpcm.daemon.rails import require_interfaces
from bpcm.daemon.service import Caller, NodeService
from bpcm.errors import ConfigError

log = logging.getLogger("bpcm")


async def serve_until_signalled(config: Config) -> None:
    server = asyncio.create_task(serve(config))
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, server.cancel)
    await asyncio.wait([server])
    if not server.cancelled():
        server.result()


async def serve(config: Config) -> None:
    require_interfaces(config.rails or ())
    service, path = NodeService(config), Path(config.socket)
    with _sole_owner(path), zmq.asyncio.Context() as context, context.socket(zmq.ROUTER) as router:
        router.linger, router.maxmsgsize = 0, protocol.LARGEST_MESSAGE
        try:
            router.bind(f"ipc://{path}")
        except zmq.ZMQError as error:
            raise ConfigError(f"cannot listen on {path}: {error}") from None
        path.chmod(0o666)  # every user's jobs may register
        log.info("listening on %s", path)
        while True:
            *route, frame = await router.recv_multipart(copy=False)
            await router.send_multipart([*route, protocol.pack(_answer(service, frame))])


def _answer(service: NodeService, frame: zmq.Frame) -> protocol.Reply:
    try:
        request = cast(protocol.Request, protocol.unpack(frame.bytes, protocol.Request))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        return protocol.Refused(f"the daemon cannot read the request: {error}")
    # For a Unix socket, ZeroMQ appends the kernel's credentials of the peer.
    uid, _, pid = str(frame.get("Peer-Address")).split(":")[-3:]
    return service.handle(request, Caller(int(uid), int(pid)))


@contextmanager
def _sole_owner(path: Path) -> Iterator[None]:
    """ZeroMQ would take over a running daemon's socket, or replace any other file at its path."""
    lock_path = path.with_name(path.name + ".lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and not path.is_socket():
            raise ConfigError(f"cannot listen on {path}: it exists and is not a socket")
        lock = lock_path.open("a")
    except OSError as error:
        raise ConfigError(
            f"cannot listen on {path}: {error.strerror}. Choose another path with --socket."
        ) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"a daemon is already listening on {path}") from None
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
            lock_path.unlink()
