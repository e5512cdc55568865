"""Rank 0's side of the control channel: a directory of the ranks, and the judge of stalls."""

import asyncio
from contextlib import suppress

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from bpcm.addresses import endpoint
from bpcm.control import protocol
from bpcm.control.diagnosis import diagnose, positions_of_leavers
from bpcm.errors import RankDiedError, StartupError, name_ranks

#: How long ranks have to answer an inquiry.
ANSWER_SECONDS = 1.0
#: A goodbye can still be in the queue when its connection is seen to close.
GOODBYE_SECONDS = 0.1
MOST_LAGGING = 64


class Coordinator:
    def __init__(self, context: zmq.asyncio.Context, address: str) -> None:
        self._router = context.socket(zmq.ROUTER)
        # Only those who were given the public key at the rendezvous can connect.
        self.key, self._router.curve_secretkey = zmq.curve_keypair()
        self._router.curve_server, self._router.ipv6 = True, ":" in address
        self._router.maxmsgsize, self._router.backlog = protocol.LARGEST_MESSAGE, 4096
        self._router.linger = 1000
        self._monitor = self._router.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self._router.bind(endpoint(address, "*"))
        self.port = int(self._router.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        self._identities: dict[int, bytes] = {}
        self._ranks: dict[bytes, int] = {}
        self.connections: dict[int, int] = {}
        self._cards: dict[int, protocol.Card] = {}
        self._left: dict[int, protocol.Goodbye] = {}
        self._dead: set[int] = set()
        self._verdict: protocol.Verdict | None = None
        self._inquiries: dict[tuple[int, int], _Inquiry] = {}
        self._recheck_due, self._ready = False, protocol.Ready()

    async def serve(self, job: protocol.Invitation, startup_timeout: float) -> None:
        self._job, self._size = job, len(job.node_of)
        loop = asyncio.get_running_loop()
        loop.call_later(startup_timeout, self._name_latecomers, startup_timeout)
        poller = zmq.asyncio.Poller()
        for link in (self._monitor, self._router):
            poller.register(link, zmq.POLLIN)
        while True:
            # The monitor goes first, as a new connection may reuse a closed one's descriptor.
            if self._monitor in dict(await poller.poll()):
                descriptor = parse_monitor_message(await self._monitor.recv_multipart())["value"]
                if (rank := self.connections.pop(descriptor, None)) is not None:
                    loop.call_later(GOODBYE_SECONDS, self._disconnected, rank)
            else:
                identity, *_, frame = await self._router.recv_multipart(copy=False)
                self._handle(identity.bytes, frame)

    async def leave(self) -> None:
        """The directory of a large job is large, so give the others a moment to leave too."""
        deadline = asyncio.get_running_loop().time() + self._size / 1000
        while 0 not in self._left or self._present():
            if asyncio.get_running_loop().time() > deadline + (0 not in self._left):
                break
            await asyncio.sleep(0.001)
        self._broadcast(protocol.Farewell(self._cards, self._left))

    def close(self) -> None:
        self._router.disable_monitor()
        self._monitor.close(0)
        self._router.close()

    def _handle(self, identity: bytes, frame: zmq.Frame) -> None:
        message = protocol.unpack(frame.bytes, protocol.ToCoordinator)
        rank = self._ranks.get(identity)
        match message:
            case protocol.Join(joiner, card, tuned, has_near_rails) if 0 <= joiner < self._size:
                self._ready.tuned = self._ready.tuned if joiner else tuned
                self._ready.has_near_rails |= has_near_rails
                self._ready.most_rails = max(self._ready.most_rails, len(card.rails))
                self._identities[joiner], self._ranks[identity] = identity, joiner
                self._cards[joiner] = card
                self.connections[int(frame.get(zmq.SRCFD))] = joiner
                if self._verdict:
                    self._send([joiner], self._verdict)
                elif len(self._cards) == self._size:
                    self._broadcast(self._ready)
            case protocol.Verdict():
                self._pronounce(message)
            case _ if rank is None:
                pass
            case protocol.Lookup(ranks):
                cards = {peer: self._cards[peer] for peer in ranks if peer in self._cards}
                gone = [peer for peer in ranks if peer in self._left or peer in self._dead]
                self._send([rank], protocol.Cards(cards, gone))
            case protocol.Stalled():
                self._inquire(message)
            case protocol.Answer(stream, number, position):
                if inquiry := self._inquiries.get((stream, number)):
                    inquiry.note(rank, position)
            case protocol.Detour(target=target) if target in self._identities:
                self._send([target], message)
            case protocol.Goodbye():
                self._left[rank] = message
                self._someone_went()

    def _inquire(self, stall: protocol.Stalled) -> None:
        key = stall.stream, stall.number
        if running := self._inquiries.get(key):
            running.stall = max(running.stall, stall, key=lambda s: s.seconds / s.timeout)
        elif not self._verdict:
            members = range(self._size) if stall.members is None else stall.members
            present = set(self._present()).intersection(members)
            inquiry = self._inquiries[key] = _Inquiry(stall, present)
            self._send(sorted(present), protocol.Inquiry(*key))
            inquiry.task = asyncio.create_task(self._conclude(inquiry))

    async def _conclude(self, inquiry: "_Inquiry") -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(inquiry.answered.wait(), 0 if self._dead else ANSWER_SECONDS)
        stall = inquiry.stall
        del self._inquiries[stall.stream, stall.number]
        positions = inquiry.positions | positions_of_leavers(self._left, stall)
        silent = inquiry.silent - self._left.keys()
        verdict = diagnose(stall, positions, self._dead, silent, self._job)
        if verdict and verdict.error:
            return self._pronounce(verdict)
        if verdict:
            self._send([stall.rank], verdict)
        absent = sorted(rank for rank, at in positions.items() if at.called <= stall.number)
        what = stall.stream, stall.number, stall.position.operation or "an operation"
        finding = protocol.Finding(*what, absent[:MOST_LAGGING], sorted(silent)[:MOST_LAGGING])
        return self._send(sorted(inquiry.positions), finding)

    def _pronounce(self, verdict: protocol.Verdict) -> None:
        if not self._verdict:
            self._verdict = verdict
            self._broadcast(verdict)

    def _disconnected(self, rank: int) -> None:
        if rank not in self._left:
            self._dead.add(rank)
            self._someone_went()
            if len(self._cards) < self._size:
                text = f"{self._job.describe(rank)} died during start-up"
                self._pronounce(protocol.Verdict.of(RankDiedError(text)))

    def _someone_went(self) -> None:
        def recheck() -> None:
            self._recheck_due = False
            self._broadcast(protocol.Recheck())

        if not self._recheck_due:
            self._recheck_due = True
            asyncio.get_running_loop().call_later(0.1, recheck)

    def _name_latecomers(self, seconds: float) -> None:
        if late := [rank for rank in range(self._size) if rank not in self._cards]:
            text = f"{name_ranks(late, self._job.describe)} did not start up within {seconds:g} s"
            self._pronounce(protocol.Verdict.of(StartupError(text)))

    def _present(self) -> list[int]:
        return [
            rank for rank in self._identities if rank not in self._left and rank not in self._dead
        ]

    def _broadcast(self, message: protocol.Message) -> None:
        self._send(self._present(), message)

    def _send(self, ranks: list[int], message: protocol.Message) -> None:
        frame = zmq.Frame(protocol.pack(message))  # one copy, however many it goes to
        for rank in ranks if not self._router.closed else ():
            self._router.send_multipart([self._identities[rank], frame], copy=False)


class _Inquiry:
    task: asyncio.Task[None]

    def __init__(self, stall: protocol.Stalled, asked: set[int]) -> None:
        self.stall, self.silent = stall, asked
        self.positions: dict[int, protocol.Position] = {}
        self.answered = asyncio.Event()

    def note(self, rank: int, position: protocol.Position) -> None:
        self.positions[rank] = position
        self.silent.discard(rank)
        if not self.silent:
            self.answered.set()
