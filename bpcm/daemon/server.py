"""The daemon's main loop: start-up, reloading, the watchdog, and shutdown."""

import asyncio
import ctypes
import fcntl
import logging
import resource
import signal
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, contextmanager
from pathlib import Path
from typing import Any

import psutil
import zmq
import zmq.asyncio

from bpcm.config import Config
from bpcm.daemon import systemd
from bpcm.daemon.cluster import read_key
from bpcm.daemon.metrics import check_metrics, serve_metrics
from bpcm.daemon.node import Node
from bpcm.daemon.rails import require_interfaces
from bpcm.daemon.reports import NodeStatus
from bpcm.daemon.scheduler import Scheduler
from bpcm.errors import ConfigError

WATCHDOG_SECONDS = 0.25
#: ZeroMQ limits the size of a message's frames but not their number, so a client could exhaust
#: the daemon's memory. Above this resident size, all clients are disconnected.
MOST_MEMORY = 192 * 1024 * 1024
log = logging.getLogger("bpcm")


def check(config: Config) -> Config:
    require_interfaces([*(config.rails or ()), *config.link_rails])
    if config.key_file:
        read_key(config.key_file)
    elif config.listen or config.peers:
        raise ConfigError(
            "listen and peers need a key_file; without one, nothing is on the network"
        )
    check_metrics(config)
    return config


async def serve(load: Callable[[], Config]) -> None:
    """Runs the daemon until SIGTERM or SIGINT. On SIGHUP, `load` reads the configuration again."""
    signals: asyncio.Queue[int] = asyncio.Queue()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, signals.put_nowait, number)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    config = check(load())
    path = Path(config.socket)
    with _lock_socket_path(path), zmq.asyncio.Context() as context:
        node = Node(config, context.socket(zmq.ROUTER))
        with closing(node.admission):
            path.chmod(0o666)  # every user's jobs may register
            await _run(node, load, signals)
    log.info("stopped")


async def _run(node: Node, load: Callable[[], Config], signals: asyncio.Queue[int]) -> None:
    scheduler = Scheduler(node.registry, lambda: node.service.config)
    async with AsyncExitStack() as local, AsyncExitStack() as listeners:
        for work in (node.admission.serve(), scheduler.run(), _watchdog(node)):
            await local.enter_async_context(_supervised(work, signals))
        await _listen(node, listeners, signals)
        state = f"listening on {node.service.config.socket}"
        while True:
            log.info("%s", state)
            systemd.notify(READY=1, STATUS=state)
            if await signals.get() != signal.SIGHUP:
                return systemd.notify(STOPPING=1)
            systemd.notify(RELOADING=1)
            state = await _reload(node, load, listeners, signals)


async def _reload(
    node: Node, load: Callable[[], Config], listeners: AsyncExitStack, signals: asyncio.Queue[int]
) -> str:
    old = node.service.config
    try:
        new = check(load())
        if new.socket != old.socket:
            raise ConfigError("socket can be changed only by a restart")
    except ConfigError as error:
        return f"not reloaded: {error}"
    outcome = "reloaded"
    for config in (new, old):  # if the new listeners cannot be opened, restore the old ones
        node.service.reconfigure(config)
        await listeners.aclose()
        try:
            await _listen(node, listeners, signals)
            break
        except ConfigError as error:
            outcome = f"not reloaded: {error}"
    node.registry.changed.set()
    return outcome


async def _listen(node: Node, listeners: AsyncExitStack, signals: asyncio.Queue[int]) -> None:
    """Opens the listeners that a reload can change: for other daemons, and for metrics."""
    config, loop = node.service.config, asyncio.get_running_loop()

    def status() -> NodeStatus:
        return asyncio.run_coroutine_threadsafe(node.status(), loop).result(10).nodes[0]

    if config.key_file:
        cluster = listeners.enter_context(node.open_cluster())
        await listeners.enter_async_context(_supervised(cluster.serve(), signals))
    if config.metrics:
        listeners.callback(serve_metrics(config, status))


@asynccontextmanager
async def _supervised(
    work: Coroutine[Any, Any, None], signals: asyncio.Queue[int]
) -> AsyncIterator[None]:
    """Runs `work` as a task. If it fails, the daemon exits with its error, to be restarted."""
    task = asyncio.create_task(work)
    task.add_done_callback(
        lambda _: None if task.cancelled() else signals.put_nowait(signal.SIGTERM)
    )
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])
        if not task.cancelled():
            task.result()


async def _watchdog(node: Node) -> None:
    process = psutil.Process()
    while True:
        systemd.notify(WATCHDOG=1)
        for _ in range(4):
            await asyncio.sleep(WATCHDOG_SECONDS)
            if process.memory_info().rss > MOST_MEMORY:
                log.warning("clients have filled the daemon's memory; they must connect again")
                node.admission.disconnect_all()
                await asyncio.sleep(WATCHDOG_SECONDS)
                ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def _lock_socket_path(path: Path) -> Iterator[None]:
    """Without this, ZeroMQ would replace a running daemon's socket, or any other file at `path`."""
    lock_path = path.with_name(path.name + ".lock")
    with ExitStack() as cleanup:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists() and not path.is_socket():
                raise ConfigError(f"cannot listen on {path}: it exists and is not a socket")
            lock = cleanup.enter_context(lock_path.open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"a daemon is already listening on {path}") from None
        except OSError as error:
            raise ConfigError(
                f"cannot listen on {path}: {error.strerror}. Choose another path with --socket."
            ) from None
        cleanup.callback(lock_path.unlink)
        cleanup.callback(path.unlink, missing_ok=True)
        yield
