"""A listening socket that knows who each client is, and lets none take more than its part."""

import asyncio
import logging
import socket
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from bpcm.daemon import protocol
from bpcm.errors import ConfigError
from bpcm_transport.credentials import peer_of

#: For one user, or one remote address.
MOST_CONNECTIONS, MOST_WAITING = 512, 16
#: Messages a second, and at once: for an attached rank, and for all other connections of a user.
RANK_RATE, RANK_BURST, USER_RATE, USER_BURST = 50, 100, 200, 1000
log = logging.getLogger("bpcm")


class Allowance:
    def __init__(self, rate: float, burst: float) -> None:
        self._rate, self._burst, self._left, self._at = rate, burst, burst, time.monotonic()

    def take(self) -> bool:
        now = time.monotonic()
        self._left = min(self._left + (now - self._at) * self._rate, self._burst)
        allowed, self._at = self._left >= 1, now
        self._left -= allowed
        return allowed


@dataclass(eq=False)
class Client:
    gate: "Gate"
    #: A local user's id, or a remote address.
    owner: int | str
    pid: int
    #: What ZeroMQ needs to send to it; known from its first message on.
    route: list[bytes] = field(default_factory=list)
    #: An attached rank has one of its own.
    allowance: Allowance | None = None

    @property
    def uid(self) -> int:
        return self.owner if isinstance(self.owner, int) else -1

    def send(self, message: protocol.Message) -> bool:
        """False if it has gone, or does not read what it is sent."""
        frames = [*self.route, protocol.pack(message)]
        router = self.gate.router
        return not router.closed and not router.send_multipart(frames, zmq.DONTWAIT).exception()  # type: ignore[attr-defined]


Handler = Callable[[Any, Client], protocol.Reply | Awaitable[protocol.Reply] | None]


class Gate:
    def __init__(
        self,
        router: zmq.asyncio.Socket,
        endpoint: str,
        accepts: object,
        handle: Handler,
        hung_up: Callable[[Client], None] = lambda _: None,
    ) -> None:
        """`accepts` is the type of its requests. It takes the socket over."""
        self.router, self._accepts, self._handle, self._hung_up = router, accepts, handle, hung_up
        self.refused = 0
        self._clients: dict[int, Client] = {}
        self._connections: Counter[int | str] = Counter()
        self._waiting: Counter[int | str] = Counter()
        self._allowances: dict[int | str, Allowance] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        router.linger = 0
        router.maxmsgsize = protocol.LARGEST_MESSAGE
        router.router_mandatory = True
        router.rcvhwm, router.sndhwm, router.backlog = 2, 16, 1024
        self._monitor = router.get_monitor_socket(zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED)
        try:
            router.bind(endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise ConfigError(f"cannot listen on {endpoint.partition('://')[2]}: {error}") from None

    async def serve(self) -> None:
        poller = zmq.asyncio.Poller()
        for link in (self._monitor, self.router):
            poller.register(link, zmq.POLLIN)
        while True:
            # The monitor goes first, as a new connection may reuse a closed one's descriptor.
            if self._monitor in dict(await poller.poll()):
                event = parse_monitor_message(await self._monitor.recv_multipart())
                self._forget(event["value"])
                if event["event"] == zmq.EVENT_ACCEPTED:
                    self._admit(event["value"])
            else:
                self._receive(await self.router.recv_multipart(copy=False))
            await asyncio.sleep(0)  # neither of the above yields while there is more

    def hang_up_on_all(self) -> None:
        for descriptor in self._clients:
            _hang_up(descriptor)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        self.router.disable_monitor()
        self._monitor.close(0)
        self.router.close()

    def _admit(self, descriptor: int) -> None:
        with suppress(OSError), _borrowed(descriptor) as connection:
            owner, pid = _identify(connection)
            if self._connections[owner] >= MOST_CONNECTIONS:
                self.refused += 1
                connection.shutdown(socket.SHUT_RDWR)
            else:
                self._connections[owner] += 1
                self._clients[descriptor] = Client(self, owner, pid)

    def _forget(self, descriptor: int) -> None:
        if client := self._clients.pop(descriptor, None):
            self._connections -= Counter([client.owner])
            self._hung_up(client)

    def _receive(self, frames: list[zmq.Frame]) -> None:
        client = self._clients.get(int(frames[-1].get(zmq.SRCFD)))
        # A message can outlive its connection, so its own credentials must be that descriptor's.
        sender = str(frames[-1].get("Peer-Address")).split(":")[-3:]
        if not client or (client.uid >= 0 and sender[::2] != [str(client.uid), str(client.pid)]):
            return None
        client.route = [frame.bytes for frame in frames[:-1][:2]]
        if client.owner not in self._allowances:
            self._allowances[client.owner] = Allowance(USER_RATE, USER_BURST)
        allowance = client.allowance or self._allowances[client.owner]
        if not allowance.take():
            return self._reply(client, protocol.Refused("too many requests", try_again=True))
        try:
            request = protocol.unpack(frames[-1].bytes, self._accepts)
        except ValueError as error:
            refusal = protocol.Refused(f"the daemon cannot read the request: {error}")
            return self._reply(client, refusal)
        if isinstance(request, protocol.Attach):
            client.allowance = client.allowance or Allowance(RANK_RATE, RANK_BURST)
        takes_long = isinstance(request, protocol.GetStatus | protocol.GetTrace | protocol.LendPort)
        if takes_long and self._waiting[client.owner] >= MOST_WAITING:
            return self._reply(client, protocol.Refused("too many requests", try_again=True))
        with self._failing_alone(client):
            reply = self._handle(request, client)
            if isinstance(reply, Awaitable):
                self._waiting[client.owner] += 1
                self._tasks.add(task := asyncio.create_task(self._reply_later(client, reply)))
                task.add_done_callback(self._tasks.discard)
            elif reply:
                self._reply(client, reply)
        return None

    async def _reply_later(self, client: Client, reply: Awaitable[protocol.Reply]) -> None:
        with self._failing_alone(client):
            self._reply(client, await reply)
        self._waiting[client.owner] -= 1

    @contextmanager
    def _failing_alone(self, client: Client) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.exception("a request has failed")
            self._reply(client, protocol.Refused(f"the daemon has failed: {error!r}"))

    def _reply(self, client: Client, reply: protocol.Reply) -> None:
        self.refused += isinstance(reply, protocol.Refused)
        client.send(reply)


def _identify(connection: socket.socket) -> tuple[int | str, int]:
    if connection.family != socket.AF_UNIX:
        return connection.getpeername()[0], 0
    return peer_of(connection)


def _hang_up(descriptor: int) -> None:
    with suppress(OSError), _borrowed(descriptor) as connection:
        connection.shutdown(socket.SHUT_RDWR)


@contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    connection = socket.socket(fileno=descriptor)
    try:
        yield connection
    finally:
        connection.detach()
