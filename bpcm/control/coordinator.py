"""Rank 0's side of the control channel: a directory of the ranks, and the judge of stalls.

A closed connection does not prove a death, as a firewall may have reset it. ZeroMQ's own thread
connects again even while the rank's Python is busy, so a rank counts as dead only if it has not
done so within `reconnect_seconds`.
"""

import asyncio
import math
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from bpcm.addresses import endpoint
from bpcm.control import protocol
from bpcm.control.diagnosis import absentees, diagnose, positions_of_leavers, subject
from bpcm.errors import RankDiedError, StartupError, name_ranks

#: How long ranks have to answer an inquiry.
ANSWER_SECONDS = 1.0
#: How long rank 0 stays for ranks that are closing too, and have yet to learn of their receives.
CLOSING_SECONDS = 2.0
MOST_LAGGING = 64


def heartbeat_seconds(size: int) -> float:
    """A rank's heartbeats show it a reset that only rank 0's end has seen."""
    return max(0.4, size / 5000)


def reconnect_seconds(size: int) -> float:
    return heartbeat_seconds(size) + 0.8


class Coordinator:
    def __init__(
        self,
        context: zmq.asyncio.Context,
        address: str,
        supervise: Callable[[str, Coroutine[Any, Any, None]], object],
    ) -> None:
        self._supervise = supervise
        self._router = context.socket(zmq.ROUTER)
        # Only those who were given the public key at the rendezvous can connect.
        self.key, self._router.curve_secretkey = zmq.curve_keypair()
        self._router.curve_server, self._router.ipv6 = True, ":" in address
        self._router.maxmsgsize, self._router.backlog = protocol.LARGEST_MESSAGE, 4096
        self._router.linger = 1000
        self._router.router_handover = self._router.router_mandatory = True
        self._monitor = self._router.get_monitor_socket(
            zmq.EVENT_LISTENING | zmq.EVENT_DISCONNECTED
        )
        self._router.bind(endpoint(address, "*"))
        self.port = int(self._router.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._identities: dict[int, bytes] = {}
        self._ranks: dict[bytes, int] = {}
        #: Ranks by their connections' descriptors, and those whose descriptor is not known.
        self.connections: dict[int, int] = {}
        self._reconnecting: set[int] = set()
        self.listeners: list[int] = []
        self._has_optional_stalls = False
        self._farewell: protocol.Farewell | None = None
        self._endpoints: dict[int, protocol.EndpointInfo] = {}
        self._left: dict[int, protocol.Goodbye] = {}
        self._dead: set[int] = set()
        self._failure: protocol.ErrorReport | None = None
        self._inquiries: dict[tuple[int, int], _Inquiry] = {}
        self._recheck_due, self._ready = False, protocol.Ready()

    async def serve(self, job: protocol.JobInfo, startup_timeout: float) -> None:
        self._job, self._size = job, len(job.node_of)
        loop = asyncio.get_running_loop()
        loop.call_later(startup_timeout, self._name_latecomers, startup_timeout)
        poller = zmq.asyncio.Poller()
        for link in (self._monitor, self._router):
            poller.register(link, zmq.POLLIN)
        while True:
            # The monitor goes first, as a new connection may reuse a closed one's descriptor.
            if self._monitor in dict(await poller.poll()):
                event = parse_monitor_message(await self._monitor.recv_multipart())
                if event["event"] == zmq.EVENT_LISTENING:
                    self.listeners.append(event["value"])
                else:
                    self._disconnected(event["value"])
            else:
                identity, *_, frame = await self._router.recv_multipart(copy=False)
                self._handle(identity.bytes, frame)

    async def leave(self) -> None:
        """The directory of a large job is large, so give the others a moment to leave too."""
        deadline = asyncio.get_running_loop().time() + self._size / 1000
        deadline += CLOSING_SECONDS * self._has_optional_stalls
        while 0 not in self._left or self._present():
            if asyncio.get_running_loop().time() > deadline + (0 not in self._left):
                break
            await asyncio.sleep(0.001)
        farewell = self._farewell = protocol.Farewell(self._endpoints, self._left)
        self._broadcast(farewell)
        # A rank that missed it would take rank 0 for dead. This ends once each is back, or dead.
        told: set[int] = set()
        while untold := (self._reconnecting & set(self._present())) - told:
            told.update(rank for rank in untold if self._send([rank], farewell))
            await asyncio.sleep(0.01)

    def close(self) -> None:
        self._router.disable_monitor()
        self._monitor.close(0)
        self._router.close()

    def _handle(self, identity: bytes, frame: zmq.Frame) -> None:
        message = protocol.unpack(frame.bytes, protocol.ToCoordinator)
        rank = self._ranks.get(identity)
        match message:
            case protocol.Join(joiner, info, tuned, has_near_rails) if 0 <= joiner < self._size:
                self._ready.tuned = self._ready.tuned if joiner else tuned
                self._ready.has_near_rails |= has_near_rails
                self._ready.most_rails = max(self._ready.most_rails, len(info.rails))
                self._identities[joiner], self._ranks[identity] = identity, joiner
                self._endpoints[joiner] = info
                self.connections[int(frame.get(zmq.SRCFD))] = joiner
                self._reconnecting.discard(joiner)
                self._dead.discard(joiner)
                if self._failure:
                    self._send([joiner], self._failure)
                elif self._farewell:
                    self._send([joiner], self._farewell)
                elif len(self._endpoints) == self._size:
                    self._send(self._present() if rank is None else [joiner], self._ready)
            case protocol.ErrorReport():
                self.pronounce(message)
            case _ if rank is None:
                pass
            case protocol.Lookup(ranks):
                endpoints = {
                    peer: self._endpoints[peer] for peer in ranks if peer in self._endpoints
                }
                gone = [peer for peer in ranks if peer in self._left or peer in self._dead]
                self._send([rank], protocol.Endpoints(endpoints, gone))
            case protocol.Stalled():
                self._inquire(message)
            case protocol.Answer(stream, number, position):
                if inquiry := self._inquiries.get((stream, number)):
                    inquiry.note(rank, position)
            case protocol.Fallback(target=target) if target in self._identities:
                self._send([target], message)
            case protocol.Goodbye():
                self._left[rank] = message
                self._someone_went()

    def _inquire(self, stall: protocol.Stalled) -> None:
        key = stall.stream, stall.number
        self._has_optional_stalls |= stall.is_optional and stall.timeout < math.inf
        if running := self._inquiries.get(key):
            running.stall = max(running.stall, stall, key=lambda s: s.seconds / s.timeout)
        elif not self._failure:
            members = range(self._size) if stall.members is None else stall.members
            present = set(self._present()).intersection(members)
            inquiry = self._inquiries[key] = _Inquiry(stall, present)
            self._send(
                sorted(present), protocol.Inquiry(*key, stall.rank if stall.message else None)
            )
            self._supervise("diagnosing a stall", self._conclude(inquiry))

    async def _conclude(self, inquiry: "_Inquiry") -> None:
        with suppress(TimeoutError):
            seconds = ANSWER_SECONDS if inquiry.silent and not self._dead else 0
            await asyncio.wait_for(inquiry.answered.wait(), seconds)
        stall = inquiry.stall
        del self._inquiries[stall.stream, stall.number]
        positions = inquiry.positions | positions_of_leavers(self._left, stall)
        silent = inquiry.silent - self._left.keys()
        failure = diagnose(stall, positions, self._dead, silent, self._job)
        if isinstance(failure, protocol.ErrorReport) and failure.error:
            self.pronounce(failure)
            return
        if failure:
            self._send([stall.rank], failure)
        if stall.is_optional:
            return
        lagging = (sorted(ranks)[:MOST_LAGGING] for ranks in (absentees(stall, positions), silent))
        finding = protocol.Finding(stall.stream, stall.number, subject(stall), *lagging)
        self._send([stall.rank] if stall.message else sorted(inquiry.positions), finding)

    def pronounce(self, failure: protocol.ErrorReport) -> None:
        if not self._failure:
            self._failure = failure
            self._broadcast(failure)

    def _disconnected(self, descriptor: int) -> None:
        rank = self.connections.pop(descriptor, None)
        # An unknown connection may be that of a rank that was back, but had yet to say so.
        for each in self._reconnecting if rank is None else [rank]:
            delay = reconnect_seconds(self._size)
            asyncio.get_running_loop().call_later(delay, self._see_if_dead, each)
        if rank is not None and rank not in self._left:
            self._reconnecting.add(rank)

    def _see_if_dead(self, rank: int) -> None:
        if rank in self._left or rank in self._dead or self._send([rank], protocol.Ping()):
            return
        self._reconnecting.discard(rank)
        self._dead.add(rank)
        self._someone_went()
        if len(self._endpoints) < self._size:
            text = f"{self._job.describe(rank)} died during start-up"
            self.pronounce(protocol.ErrorReport.of(RankDiedError(text)))

    def _someone_went(self) -> None:
        def recheck() -> None:
            self._recheck_due = False
            self._broadcast(protocol.Recheck())

        if not self._recheck_due:
            self._recheck_due = True
            asyncio.get_running_loop().call_later(0.1, recheck)

    def _name_latecomers(self, seconds: float) -> None:
        if late := [rank for rank in range(self._size) if rank not in self._endpoints]:
            text = f"{name_ranks(late, self._job.describe)} did not start up within {seconds:g} s"
            self.pronounce(protocol.ErrorReport.of(StartupError(text)))

    def _present(self) -> list[int]:
        return [
            rank for rank in self._identities if rank not in self._left and rank not in self._dead
        ]

    def _broadcast(self, message: protocol.Message) -> None:
        self._send(self._present(), message)

    def _send(self, ranks: list[int], message: protocol.Message) -> bool:
        """Whether all are connected. Nothing is kept for one that is not, or has a full queue."""
        frame = zmq.Frame(protocol.pack(message))  # one copy, however many it goes to
        connected = True
        for rank in ranks if not self._router.closed else ():
            parts = [self._identities[rank], frame]
            sending = self._router.send_multipart(parts, zmq.DONTWAIT, copy=False)
            error = asyncio.ensure_future(sending).exception()
            connected &= getattr(error, "errno", None) != zmq.EHOSTUNREACH
        return connected


class _Inquiry:
    def __init__(self, stall: protocol.Stalled, asked: set[int]) -> None:
        self.stall, self.silent = stall, asked
        self.positions: dict[int, protocol.Position] = {}
        self.answered = asyncio.Event()

    def note(self, rank: int, position: protocol.Position) -> None:
        self.positions[rank] = position
        self.silent.discard(rank)
        if not self.silent:
            self.answered.set()
