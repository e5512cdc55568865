"""The engine as Python sees it: owns its state and threads, and submits operations."""

import ctypes
import functools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from bpcm.engine import driver, inbox, operations
from bpcm.engine.doorway import doorway
from bpcm.engine.driver import NO_MEMORY, Request
from bpcm.engine.layout import Call, Cause, Engine, Manner, Operation, Peer, State, Stream
from bpcm.engine.streams import Streams
from bpcm.engine.work import EngineWork, Explain, Timing, Work, timing_of
from bpcm.errors import BpcmError
from bpcm_transport.lane import Lane, Transport
from bpcm_transport.native.jit import callback, entry_point
from bpcm_transport.native.primitives import WORD

_RUN, _WAIT, _PROGRESS = map(int, Request)
# Each asynchronous call uses these, and the struct's own accessors would take a third of its time.
_OperationWords = ctypes.c_int64 * (Operation.SIZE // WORD)
_NEXT, _MANNERS, _IS_ASYNC, _TRANSFER = (
    Operation.FIELDS[name].offset // WORD for name in ("next", "manners", "is_async", "transfer")
)
#: The progress thread shares cores with the trainer, so it spins less than a caller that waits.
BACKGROUND_SPIN_SECONDS = 20e-6


class Runner:
    def __init__(
        self,
        spin: float,
        error: Explain,
        interrupted: Callable[[], None],
        spawn: Callable[[str, Callable[[], object]], threading.Thread],
    ) -> None:
        """`error` explains a failure; `interrupted` must `halt` the engine; `spawn` starts a
        supervised thread."""
        self._serve, self.likeness = doorway()
        self._start = entry_point(driver.start, False)
        self._forget, self._close_peer = entry_point(driver.forget), entry_point(driver.close_peer)
        self._take_completed = entry_point(driver.take_completed, False)
        self._wait_for_completed = entry_point(driver.wait_for_completed)
        self._deliver = callback(driver.deliver)
        self.error, self._interrupted, self._spawn = error, interrupted, spawn
        self.state = Engine.new(
            advance=callback(operations.advance_all),
            use_message=callback(inbox.use_message),
            doorbell=os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC),
            alarm=os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC),
            spin=int(spin * 1e9),
        )
        self.allow_spinning(False)
        self.peers: dict[int, Peer] = {}
        self.streams = Streams(self.state)
        #: Asynchronous operations by address, oldest first. The engine holds only addresses, so
        #: this keeps each alive until the engine has handed it back.
        self.in_flight: dict[int, EngineWork] = {}
        #: In a forked child, why its operations will never finish.
        self.disowned = ""
        self.settling: Any = threading.RLock()
        self._completed: deque[int] = deque()
        #: Those that the settling thread looks after.
        self._watched: dict[EngineWork, None] = {}
        #: Not an Event, whose lock can stay held if Ctrl-C comes while it is being set.
        self._settler_wanted: SimpleQueue[None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        #: The arrays and call of an interrupted operation, in case halting is interrupted too.
        self._abandoned: list[object] = []

    def begin(self, transports: list[Transport], local_ranks: int) -> None:
        self._transports: list[Transport] = []
        for transport in transports:
            self.add_transport(transport)
        # Beside a poll of the network, yielding costs nothing, and other jobs may share the cores.
        is_crowded = local_ranks > len(os.sched_getaffinity(0))
        self.state.yields = is_crowded or any(each.descriptor >= 0 for each in transports)
        progress = functools.partial(self._serve, _PROGRESS, self.state.address, 0, 0, 0, 0, 0)
        for name, body in (("progress", progress), ("settle", self._settle)):
            self._threads.append(self._spawn(name, body))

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

    def run(
        self,
        stream: Stream,
        call: Call,
        input: Any,
        output: Any,
        after: int,
        keep: object,
        tag: int,
    ) -> Timing | None:
        """`input` and `output` are addresses, or what `likeness` has accepted."""
        try:
            op = self._serve(_RUN, stream.address, call.address, input, output, after, tag)
            if not op:
                return None
            operation = Operation(op)
            if op != NO_MEMORY and operation.state == State.PENDING:
                # The watchdog may look at it from here on, so it is freed with its last holder.
                memory = _OperationWords.from_address(op)
                weakref.finalize(memory, self._forget, op).atexit = False
                keep, op = (keep, memory), 0
                EngineWork(self, memory, stream, call, keep).settle()
        except BaseException:
            self._abandon((stream, call, keep))
            raise
        if op == NO_MEMORY:
            raise self.error(True)
        state, timing = operation.state, timing_of(operation)
        self._forget(op)
        if state == State.FAILED:
            raise self.error(True)
        return timing

    def wait_as_blocking(self, work: Work, keep: object) -> Any:
        """For a blocking call that is made of asynchronous operations."""
        try:
            work.settle()
        except BaseException:
            self._abandon((work, keep))
            raise
        self.tidy()
        return work.wait()

    def _abandon(self, keep: object) -> None:
        """After Ctrl-C the caller gets its arrays back, so the engine must be done with them."""
        self._abandoned.append(keep)
        self._interrupted()

    def start(
        self,
        stream: Stream,
        call: Call,
        input: int,
        output: int,
        after: int,
        keep: object,
        tag: int,
        manner: Manner = Manner.ASYNCHRONOUS,
        transfer: int = 0,
    ) -> EngineWork:
        """`transfer` is a message that a probe has set aside for this receive."""
        memory = _OperationWords()
        memory[_MANNERS], memory[_IS_ASYNC], memory[_TRANSFER] = manner, True, transfer
        op = ctypes.addressof(memory)
        work = self.in_flight[op] = EngineWork(self, memory, stream, call, keep)
        self._start(op, stream.address, call.address, input, output, after, tag)
        return work

    def wait_a_while(self, op: int, seconds: float) -> None:
        if self.disowned:
            raise BpcmError(self.disowned)
        self._serve(_WAIT, op, int(seconds * 1e9), 0, 0, 0, 0)

    def watch(self, work: EngineWork) -> None:
        """Have the settling thread settle it."""
        if work not in self._watched:
            self._watched[work] = None
            work.when_settled(lambda _: self._watched.pop(work, None))
        self._settler_wanted.put(None)

    def tidy(self) -> None:
        """Reap, unless the settling thread is doing so: a new call should run no old callbacks."""
        if not self._watched:
            self.reap()

    def reap(self) -> None:
        """Settle the asynchronous operations that have finished, and let go of them."""
        op = self._take_completed(self.state.address)
        while op:
            self._completed.append(op)
            op = _OperationWords.from_address(op)[_NEXT]
        while self._completed:
            try:
                op = self._completed.popleft()
            except IndexError:  # another thread has taken it
                return
            self.in_flight.pop(op).done()

    def halt(self) -> None:
        """Fail every operation, now and later. It returns once none can touch its arrays."""
        self.state.failure.cause = self.state.failure.cause or Cause.TOLD
        while self._threads and (
            not self.state.aborted
            or any(s.oldest < s.submitted for s in self.streams.live().values())
        ):
            self.wake()
            time.sleep(0.001)

    def end(self) -> None:
        """Afterwards the transports may be closed."""
        self.halt()
        self.state.stopping = True
        self._settler_wanted.put(None)
        self.wake()
        while self._threads:
            thread = self._threads.pop()
            if thread is not threading.current_thread():
                thread.join()
        self.reap()
        for peer in list(self.peers.values()):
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
            self._settler_wanted.get()
            while self._watched and not self.state.stopping:
                while not self._settler_wanted.empty():
                    self._settler_wanted.get()
                seen = self._wait_for_completed(self.state.address, seen)
                self.reap()
