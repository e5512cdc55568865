"""The engine as Python sees it: owns its state and threads, and submits operations."""

import functools
import os
import threading
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from bpcm.engine import driver, inbox
from bpcm.engine.doorway import doorway
from bpcm.engine.driver import Request
from bpcm.engine.layout import (
    NONE,
    Call,
    Cause,
    Engine,
    Manner,
    Operation,
    Peer,
    Signature,
    State,
    Stream,
)
from bpcm.engine.work import EngineWork, Timing, timing_of
from bpcm.errors import BpcmError
from bpcm_transport.lane import Lane, Transport
from bpcm_transport.native.jit import callback, entry_point
from bpcm_transport.native.structs import Array

_RUN, _WAIT, _PROGRESS = map(int, Request)
#: The progress thread shares cores with the trainer, so it spins less than a caller that waits.
BACKGROUND_SPIN_SECONDS = 20e-6


class Runner:
    def __init__(
        self, spin: float, error: Callable[[], BpcmError], interrupted: Callable[[], None]
    ) -> None:
        """`error` explains a failure; `interrupted` must `halt` the engine."""
        self._serve, self.likeness = doorway()
        self._start = entry_point(driver.start, False)
        self._forget, self._close_peer = entry_point(driver.forget), entry_point(driver.close_peer)
        self._wait_for_finish = entry_point(driver.wait_for_finish)
        self._deliver = callback(inbox.deliver)
        self.error, self._interrupted = error, interrupted
        self.state = Engine.new(
            doorbell=os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC),
            alarm=os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC),
            spin=int(spin * 1e9),
        )
        self.allow_spinning(False)
        self.peers: dict[int, Peer] = {}
        #: A stream lives as long as someone holds it. Tags make too many to keep them all.
        self.streams: WeakValueDictionary[int, Stream] = WeakValueDictionary()
        #: How many operations each stream has had, for those that may have been dropped.
        self.called: dict[int, int] = {}
        #: Those of communicators stay, as others may yet ask how far they got.
        self.lasting_streams: set[Stream] = set()
        self._making_stream = threading.Lock()
        #: Unsettled work, oldest first. The engine holds only addresses, so this keeps it alive.
        self._in_flight: dict[EngineWork, None] = {}
        self._sweep_at = 1
        self._to_settle: dict[EngineWork, None] = {}
        self._settler_wanted = threading.Event()
        self._threads: list[threading.Thread] = []
        #: The arrays and call of an interrupted operation, in case halting is interrupted too.
        self._abandoned: object = None

    def begin(self, transports: list[Transport], local_ranks: int) -> None:
        self._transports: list[Transport] = []
        for transport in transports:
            self.add_transport(transport)
        # Beside a poll of the network, yielding costs nothing, and other jobs may share the cores.
        is_crowded = local_ranks > len(os.sched_getaffinity(0))
        self.state.yields = is_crowded or any(each.descriptor >= 0 for each in transports)
        progress = functools.partial(self._serve, _PROGRESS, self.state.address, 0, 0, 0, 0)
        for name, body in (("progress", progress), ("settle", self._settle)):
            self._threads.append(threading.Thread(None, body, f"bpcm-{name}", daemon=True))
            self._threads[-1].start()

    @property
    def progress_thread(self) -> threading.Thread:
        return self._threads[0]

    def allow_spinning(self, allowed: bool) -> None:
        """Let the progress thread spin as long as a caller does."""
        most = self.state.spin if allowed else int(BACKGROUND_SPIN_SECONDS * 1e9)
        self.state.background_spin = min(self.state.spin, most)

    def add_peer(self, lane: Lane) -> Peer:
        peer = Peer.new(engine=self.state.address, rank=lane.peer, lane=lane)
        lane.deliver, lane.receiver = self._deliver, peer.address
        self.peers[lane.peer] = peer
        return peer

    def add_transport(self, transport: Transport) -> None:
        self._transports.append(transport)
        transport.next = self.state.transports
        self.state.transports = transport

    def stream(self, identity: int, history: int) -> Stream:
        with self._making_stream:
            if stream := self.streams.get(identity):
                return stream
            called = self.called.get(identity, 0)
            stream = self.streams[identity] = Stream.new(
                engine=self.state.address,
                id=identity,
                submitted=called,
                accepted=called,
                oldest=called,
                history=Array.new(Signature, history),
                history_length=history,
                waiting_for=NONE,
            )
            return stream

    def note_calls(self, stream: Stream) -> None:
        """For a stream that may be dropped, so that it can be made again."""
        self.called[stream.id] = stream.submitted

    def live_streams(self) -> dict[int, Stream]:
        with self._making_stream:
            return dict(self.streams)

    def run(
        self, stream: Stream, call: Call, input: Any, output: Any, after: int, keep: object
    ) -> Timing | None:
        """`input` and `output` are addresses, or what `likeness` has accepted."""
        try:
            op = self._serve(_RUN, stream.address, call.address, input, output, after)
            if not op:
                return None
            while self._serve(_WAIT, op, 0, 0, 0, 0) == State.PENDING:
                pass
        except BaseException:
            # Ctrl-C. The caller gets its arrays back now, so the engine must be done with them.
            self._abandoned = stream, call, keep
            self._interrupted()
            raise
        operation = Operation(op)
        state, timing = operation.state, timing_of(operation)
        self._forget(op)
        if state == State.FAILED:
            raise self.error()
        return timing

    def start(
        self,
        stream: Stream,
        call: Call,
        input: int,
        output: int,
        after: int,
        keep: object,
        finish: Callable[[], None] | None,
        manner: Manner = Manner.ASYNCHRONOUS,
    ) -> EngineWork:
        if len(self._in_flight) >= self._sweep_at:  # handles may have been dropped
            self._sweep_at = 2 * len(self.unfinished()) + 1
        work = EngineWork(self, (stream, call, keep), finish, manner)
        self._in_flight[work] = None
        self._start(work.operation.address, stream.address, call.address, input, output, after)
        if finish:
            self.settle_when_done(work)
        return work

    def wait_a_while(self, op: int) -> None:
        self._serve(_WAIT, op, 0, 0, 0, 0)

    def settle_when_done(self, work: EngineWork) -> None:
        self._to_settle[work] = None
        self._settler_wanted.set()
        if work.done():  # the settling thread may have gone to sleep after it finished
            self._to_settle.pop(work, None)

    def let_go(self, work: EngineWork) -> None:
        self._in_flight.pop(work, None)

    def unfinished(self) -> list[EngineWork]:
        return [work for work in list(self._in_flight) if not work.done()]

    def halt(self) -> None:
        """Fail every operation, now and later. It returns once none can touch its arrays."""
        self.state.failure.cause = self.state.failure.cause or Cause.TOLD
        while self._threads and (
            not self.state.aborted
            or any(s.oldest < s.submitted for s in self.live_streams().values())
        ):
            self.wake()
            time.sleep(0.001)

    def end(self) -> None:
        """Afterwards the transports may be closed."""
        self.halt()
        self.state.stopping = True
        self._settler_wanted.set()
        self.wake()
        while self._threads:
            thread = self._threads.pop()
            if thread is not threading.current_thread():
                thread.join()
        self.unfinished()
        for peer in self.peers.values():
            self._close_peer(peer.address)

    def close(self) -> None:
        descriptors = self.state.doorbell, self.state.alarm
        self.state.doorbell = self.state.alarm = -1
        for descriptor in descriptors:
            os.close(descriptor)

    def wake(self) -> None:
        os.eventfd_write(self.state.doorbell, 1)
        os.eventfd_write(self.state.alarm, 1)

    def _settle(self) -> None:
        """Settles work that nobody may be waiting for, so that its callbacks run."""
        seen = 0
        while not self.state.stopping:
            self._settler_wanted.wait()
            self._settler_wanted.clear()
            while self._to_settle and not self.state.stopping:
                for work in list(self._to_settle):
                    if work.done():
                        self._to_settle.pop(work, None)
                if self._to_settle:
                    seen = self._wait_for_finish(self.state.address, seen)
