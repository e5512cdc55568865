"""A rank's side of the control channel. It watches the rank's operations and reports stalls."""

import asyncio
import logging
import math
import secrets
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from bpcm.addresses import endpoint, resolve
from bpcm.background import contained
from bpcm.config import Config
from bpcm.control import protocol
from bpcm.control.coordinator import ANSWER_SECONDS, heartbeat_seconds, reconnect_seconds
from bpcm.control.diagnosis import diagnose, positions_of_leavers
from bpcm.errors import RankDiedError, RankFrozenError

TICK_SECONDS = 0.2
#: A stall is first reported after this long, which finds mismatches and ranks that have gone.
FIRST_REPORT_SECONDS = 0.4
#: It is then reported ever more rarely, down to this in a small job, which keeps findings fresh.
LONGEST_REPORT_INTERVAL = 5.0
MOST_FINDINGS = 16
log = logging.getLogger("bpcm")


class Pending(NamedTuple):
    """The oldest unfinished collective of a stream, or one send or receive."""

    number: int
    #: It changes whenever the stream makes progress.
    moves: int
    members: list[int] | None
    timeout: float | None
    #: A message that nobody waits for; and one that closing does not wait for either.
    is_optional: bool = False
    is_idle: bool = False


class Watched(Protocol):
    """The rank's own work. These are called on the control thread."""

    on_tick: list[Callable[[], None]]
    on_detour: Callable[[protocol.Fallback], None]

    def pending(self) -> Mapping[int, Pending]: ...
    def position(self, stream: int, number: int, asker: int | None = None) -> protocol.Position: ...
    def message_stall(self, stream: int) -> protocol.MessageStall | None: ...
    def give_up(self, stream: int) -> None: ...
    def own_error(self) -> protocol.ErrorReport | None: ...
    def fail(self, failure: protocol.ErrorReport) -> None: ...


@dataclass
class _Stall:
    state: Pending
    since: float
    report_after: float = FIRST_REPORT_SECONDS
    seconds: float = 0
    warn_after: float = 0


class Member:
    def __init__(
        self,
        context: zmq.asyncio.Context,
        rank: int,
        job: protocol.JobInfo,
        config: Config,
        watched: Watched,
    ) -> None:
        self._rank, self._job, self._config, self._watched = rank, job, config, watched
        address = resolve(job.coordinator_host)
        self._link = context.socket(zmq.DEALER)
        self._link.curve_publickey, self._link.curve_secretkey = zmq.curve_keypair()
        self._link.curve_serverkey, self._link.ipv6 = job.coordinator_key, ":" in address
        self._link.maxmsgsize, self._link.linger = protocol.LARGEST_MESSAGE, 1000
        self._link.tcp_keepalive, self._link.tcp_keepalive_idle = 1, 60  # or firewalls forget it
        self._link.handshake_ivl = 0  # a busy rank 0 may be slow to answer
        # Rank 0 knows it by this when it connects again.
        self._link.routing_id = secrets.token_hex(8).encode()
        self._link.reconnect_ivl, self._link.rcvhwm = 20, 0
        self._link.heartbeat_ivl = int(1000 * heartbeat_seconds(len(job.node_of)))
        self._link.heartbeat_timeout = 0  # a frozen rank 0 is not a dead one
        events = zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._monitor = self._link.get_monitor_socket(events)
        self.connections: list[int] = []
        #: What must be said again on a new connection, as it may have been lost with the old one.
        self._join: protocol.Join | None = None
        self._looked_up: set[int] = set()
        self._link.connect(endpoint(address, job.coordinator_port))
        self.failure: protocol.ErrorReport | None = None
        self._ready: protocol.Ready | None = None
        self._endpoints: dict[int, protocol.EndpointInfo] = {}
        self._gone: set[int] = set()
        self._farewell: protocol.Farewell | None = None
        self._coordinator_died = self._someone_went = False
        self._stalls: dict[int, _Stall] = {}
        #: The latest for each stream, which may be out of date.
        self.findings: dict[int, protocol.Finding] = {}
        self._news = asyncio.Event()

    def tasks(self) -> list[Coroutine[Any, Any, None]]:
        return [self._listen(), self._watch(), self._follow_connection()]

    async def join(self, info: protocol.EndpointInfo, tuned: bytes) -> protocol.Ready:
        self._join = protocol.Join(self._rank, info, tuned, bool(self._config.near_rails))
        self.send(self._join)
        await self._until(lambda: bool(self._ready), self._config.startup_timeout + ANSWER_SECONDS)
        assert self._ready
        return self._ready

    async def look_up(self, ranks: Iterable[int]) -> dict[int, protocol.EndpointInfo]:
        wanted = list(ranks)
        self._looked_up.update(wanted)
        self.send(protocol.Lookup(wanted))
        await self._until(lambda: all(r in self._endpoints for r in wanted), self._config.timeout)
        return {rank: self._endpoints[rank] for rank in wanted}

    async def still_here(self, ranks: list[int]) -> list[int]:
        """As far as is known; this call also asks, for the next."""
        self.send(protocol.Lookup(ranks))
        return [rank for rank in ranks if rank not in self._gone]

    def report(self, failure: protocol.ErrorReport) -> None:
        if not self.failure:
            self.send(failure)
            self._accept(failure)

    async def await_error(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self.failure:
                    await self._next_news()

    async def leave(self, goodbye: protocol.Goodbye) -> None:
        self.send(goodbye)

    def close(self) -> None:
        self._link.disable_monitor()
        self._monitor.close(0)
        self._link.close(0 if self.is_alone else None)

    @property
    def is_alone(self) -> bool:
        return self._coordinator_died or self._farewell is not None

    def stalled_for(self, stream: int) -> float:
        return self._stalls[stream].seconds if stream in self._stalls else 0

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        """Waits for something that only the coordinator can supply."""
        coordinator = self._job.describe(0)
        try:
            async with asyncio.timeout(seconds):
                while not (condition() or self.failure or self.is_alone):
                    await self._next_news()
            if not condition():
                self._accept(protocol.ErrorReport.of(RankDiedError(f"{coordinator} has gone")))
        except TimeoutError:
            text = f"{coordinator} has not answered for {seconds:g} s"
            self._accept(protocol.ErrorReport.of(RankFrozenError(text)))
        if self.failure and not condition():
            raise self.failure.exception()

    async def _next_news(self) -> None:
        self._news.clear()
        await self._news.wait()

    async def _listen(self) -> None:
        while True:
            message = protocol.unpack(await self._link.recv(), protocol.ToMember)
            match message:
                case protocol.Ready():
                    self._ready = message
                case protocol.Endpoints(endpoints, gone):
                    self._endpoints |= endpoints
                    self._gone.update(gone)
                case protocol.Inquiry(stream, number, asker):
                    position = self._watched.position(stream, number, asker)
                    self.send(protocol.Answer(stream, number, position))
                case protocol.Finding(stream):
                    self.findings[stream] = message
                    if len(self.findings) > MOST_FINDINGS:
                        del self.findings[next(iter(self.findings))]
                case protocol.ErrorReport() | protocol.GiveUp():
                    self._accept(message)
                case protocol.Farewell(endpoints, left):
                    self._farewell = message
                    self._endpoints |= endpoints
                    self._gone.update(left)
                    self._recheck()
                case protocol.Fallback() if not self.failure:
                    with contained("falling back on the management network"):
                        self._watched.on_detour(message)
                case protocol.Ping():
                    self._rejoin()
                case protocol.Recheck():
                    self._recheck()
            self._news.set()

    async def _follow_connection(self) -> None:
        """It returns once rank 0 has gone: the connection is lost, and cannot be made again."""
        loop, seconds = asyncio.get_running_loop(), reconnect_seconds(len(self._job.node_of))
        deadline = None
        # A monitor's events are queued, so this process being busy cannot look like a death.
        while await self._monitor.poll(deadline and max(1000 * (deadline - loop.time()), 0)):
            event = parse_monitor_message(await self._monitor.recv_multipart())
            if event["event"] == zmq.EVENT_CONNECTED:
                self.connections[:] = [event["value"]]
            elif event["event"] == zmq.EVENT_DISCONNECTED:
                self.connections.clear()
                deadline = deadline or loop.time() + (0 if self._farewell else seconds)
            elif deadline:
                deadline = None
                self._rejoin()
        # Or it would keep knocking at a port that may come to be someone else's.
        self._link.disconnect(self._link.getsockopt_string(zmq.LAST_ENDPOINT))
        self._coordinator_died = self._farewell is None
        self._gone.add(0)
        self._recheck()
        self._news.set()

    def _rejoin(self) -> None:
        missing = [rank for rank in self._looked_up if rank not in self._endpoints]
        for message in (self._join, self.failure, missing and protocol.Lookup(missing)):
            if message:
                self.send(message)

    def _recheck(self) -> None:
        self._someone_went = True
        for stall in self._stalls.values():
            stall.report_after = FIRST_REPORT_SECONDS

    async def _watch(self) -> None:
        clock = 0.0  # it counts ticks, so it stands still while this process is stopped
        while not self.failure:
            await asyncio.sleep(TICK_SECONDS)
            clock += TICK_SECONDS
            if failure := self._watched.own_error():
                self.report(failure)
            for tick in self._watched.on_tick:
                with contained(tick.__qualname__):
                    tick()
            previous, self._stalls = self._stalls, {}
            for stream, state in self._watched.pending().items():
                stall = previous.get(stream)
                if stall is None or stall.state != state:
                    stall = _Stall(state, clock)
                self._stalls[stream], stall.seconds = stall, clock - stall.since
                is_due = clock - stall.since >= stall.report_after - TICK_SECONDS / 2
                if is_due and (self._someone_went or not state.is_idle):
                    self._report_stall(stream, stall, clock - stall.since + TICK_SECONDS / 2)

    def _report_stall(self, stream: int, stall: _Stall, seconds: float) -> None:
        config, number = self._config, stall.state.number
        timeout, stall_warning = stall.state.timeout or config.timeout, config.stall_warning
        if stall.state.is_idle:
            timeout = stall_warning = math.inf
        deadlines = (stall_warning, timeout, timeout + 3 * ANSWER_SECONDS)
        stall.report_after = min(
            3 * seconds,
            seconds + max(LONGEST_REPORT_INTERVAL, len(self._job.node_of) / 20),
            *(d for d in deadlines if d > seconds),
        )
        warning_after = stall.warn_after or stall_warning
        if seconds >= warning_after:
            stall.warn_after = 3 * seconds
        position = self._watched.position(stream, number)
        report = protocol.Stalled(
            self._rank,
            stream,
            number,
            stall.state.members,
            position,
            seconds,
            warning_after,
            timeout,
            self._watched.message_stall(stream),
            stall.state.is_optional,
        )
        if not self.is_alone and seconds < deadlines[-1]:
            self.send(report)
            return
        left = self._farewell.left if self._farewell else {}
        own = self._watched.position(stream, number, self._rank)
        positions = {self._rank: own} | positions_of_leavers(left, report)
        dead, silent = [0] * self._coordinator_died, [0] * (not self.is_alone)
        if failure := diagnose(report, positions, dead, silent, self._job):
            self._accept(failure)

    def _accept(self, failure: protocol.ErrorReport | protocol.GiveUp) -> None:
        if isinstance(failure, protocol.GiveUp):
            log.warning("%s", failure.text)
            self._watched.give_up(failure.stream)
        elif not failure.error:
            log.warning("%s", failure.text)
        elif not self.failure:
            self.failure = failure
            self._watched.fail(failure)
            self._news.set()

    def send(self, message: protocol.Message) -> None:
        if not self.is_alone:
            self._link.send(protocol.pack(message))
