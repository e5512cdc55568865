"""Decides which thread runs the operations, and when it spins or sleeps.

A caller that waits drives the engine itself if nobody else does. Otherwise the progress thread
does, and between operations it keeps the network lanes answering.
"""

from enum import IntEnum

from bpcm.engine.inbox import deliver_to_collective
from bpcm.engine.layout import (
    GRANT_SHIFT,
    NONE,
    ROLE_SHIFT,
    Call,
    Cause,
    Engine,
    Header,
    Manner,
    Operation,
    Peer,
    Role,
    State,
    Stream,
)
from bpcm.engine.matching import clear_table
from bpcm.engine.messages import deliver_to_receiver, deliver_to_sender
from bpcm.engine.operations import (
    note_blockers,
    submit,
)
from bpcm.engine.queues import drop_all
from bpcm.engine.steps import fail, free_reserve
from bpcm_transport.lane import Loan
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import fence, invoke, zero_bytes
from bpcm_transport.native.structs import size_of, view
from bpcm_transport.native.system import (
    FOREVER,
    MICROSECOND,
    MILLISECOND,
    free,
    lock_briefly,
    malloc,
    now,
    ring,
    sched_yield,
    sleep,
    try_lock,
    wait_for_signal,
)

#: A waiting caller returns to Python this often, so that Ctrl-C is noticed.
PYTHON_TURN = 100 * MILLISECOND
#: How long a message may block its lane, in the hope of being used without a copy.
PATIENCE = 15 * MICROSECOND
#: While callers drive, the progress thread checks this often whether they still do.
STANDBY = 5 * MILLISECOND
#: What RUN gives if it could not allocate the operation.
NO_MEMORY = -1
#: So much that glibc always maps it by itself, and so returns it to the system when it is freed.
RESERVE_BYTES = 33 * 1024 * 1024


class Request(IntEnum):
    """Each entry point compiles all that it calls once more, so those that drive are one."""

    RUN = 0  # submit and wait; gives the operation to WAIT for and `forget`, or 0 if all is done
    WAIT = 1  # gives the operation's state, after at most PYTHON_TURN or `call` nanoseconds
    PROGRESS = 2  # be the progress thread


def serve(
    request: int, subject: int, call: int, input: int, output: int, after: int, tag: int
) -> int:
    if request == Request.PROGRESS:
        view(Engine, subject).reserve = malloc(RESERVE_BYTES)
        _progress(view(Engine, subject))
        free_reserve(view(Engine, subject))
        return 0
    if request == Request.WAIT:
        return _wait(view(Operation, subject), min(call, PYTHON_TURN))
    op = view(Operation, malloc(size_of(Operation)))
    if not op:
        fail(view(Stream, subject).engine, Cause.MEMORY, NONE, view(Header, 0))
        return NO_MEMORY
    zero_bytes(op.address, size_of(Operation))
    op.manners = Manner.BLOCKING
    submit(op, view(Stream, subject), view(Call, call), input, output, after, tag)
    if _wait(op, PYTHON_TURN) != State.DONE or op.call.timed:
        return op.address
    free(op.address)
    return 0


def start(op: int, stream: int, call: int, input: int, output: int, after: int, tag: int) -> int:
    """Submit an operation for the progress thread to run, or for a caller that is about to wait."""
    engine = view(Stream, stream).engine
    submit(view(Operation, op), view(Stream, stream), view(Call, call), input, output, after, tag)
    if view(Operation, op).manners != Manner.BLOCKING:
        _rouse(engine)
    return 0


def forget(op: int) -> int:
    free(op)
    return 0


def deliver(receiver: int, header_address: int, payload: int, nbytes: int, lent: int) -> int:
    """Every lane's `deliver` callback."""
    peer, header, loan = view(Peer, receiver), view(Header, header_address), view(Loan, lent)
    if peer.engine.failure.cause:
        return True
    senders_role = header.standing % (1 << GRANT_SHIFT) >> ROLE_SHIFT
    if senders_role == Role.COLLECTIVE:
        return deliver_to_collective(peer, header, payload, nbytes, loan)
    if senders_role == Role.SEND:
        return deliver_to_receiver(peer, header, payload, nbytes, loan)
    return deliver_to_sender(peer, header, payload, nbytes, loan)


def take_completed(address: int) -> int:
    """The first of the asynchronous operations that have finished; `next` leads to the others."""
    engine = view(Engine, address)
    lock_briefly(engine.submitting)
    op, engine.completed.first = engine.completed.first, view(Operation, 0)
    engine.submitting.held = False
    return op.address


def wait_for_completed(address: int, seen: int) -> int:
    """Sleep until an asynchronous operation finishes. Pass in what the last call gave."""
    engine = view(Engine, address)
    wait_for_signal(engine.has_completed, seen, PYTHON_TURN)
    return engine.has_completed.count


def close_peer(address: int) -> int:
    peer = view(Peer, address)
    drop_all(peer.early)
    clear_table(peer.engine)
    return 0


@compiled
def _wait(op: Operation, turn: int) -> int:
    engine = op.stream.engine
    if try_lock(engine.driver):
        engine.calls += 1
        _drive(engine, op, turn)
        engine.driver.held = False
        fence()
        if _has_work(engine) or engine.parked:
            engine.parked = False
            ring(engine.alarm)
        return op.state
    _rouse(engine)
    deadline = now() + turn
    while True:
        seen, left = engine.finished.count, deadline - now()
        if op.state != State.PENDING or left <= 0:
            return op.state
        wait_for_signal(engine.finished, seen, left)


@compiled
def _rouse(engine: Engine) -> None:
    fence()
    if engine.asleep:
        ring(engine.doorbell)
    elif engine.resting:
        ring(engine.alarm)


@compiled
def _progress(engine: Engine) -> None:
    calls = engine.calls
    while not engine.stopping:
        descriptor = _descriptor(engine)
        timeout = FOREVER if descriptor < 0 else STANDBY
        # Watching the network while callers drive would wake this thread for each of their packets.
        quiet, calls = engine.calls == calls, engine.calls
        watching = False
        if (quiet or _has_work(engine)) and try_lock(engine.driver):
            _drive(engine, view(Operation, 0), FOREVER)
            if quiet and descriptor >= 0 and not engine.failure.cause:
                timeout, watching = _arm(engine, True), True
            engine.parked = watching
            engine.driver.held = False
        engine.resting = True
        fence()
        if engine.driver.held or not _has_work(engine):
            sleep(engine.alarm, descriptor if watching else -1, timeout)
        engine.resting = False


@compiled
def _drive(engine: Engine, op: Operation, turn: int) -> None:
    """Until `op` is over or `turn` has passed; with a null `op`, until there is no work."""
    longest_spin = spin = engine.spin if op else engine.background_spin
    deadline = idle_since = time = sweeps = 0
    while True:
        moved = _sweep(engine, op)
        if op.state != State.PENDING if op else not moved and not _has_work(engine):
            break
        sweeps += 1
        if moved:
            idle_since, engine.impatient = 0, False
            if sweeps % 64:
                continue
        before, time = time, now()
        deadline = deadline or time + turn
        if op and time >= deadline:
            break
        if moved:
            continue
        engine.spun += time - before if idle_since and not op else 0
        idle_since = idle_since or time
        if engine.impatient and time - idle_since >= spin:
            _sleep(engine, deadline - time if op else FOREVER)
            # Spinning is only worth a core while the waits are short enough for it to bridge.
            woken_at = now()
            spin = longest_spin if woken_at - idle_since < longest_spin else min(PATIENCE, spin)
            time = woken_at
        elif op and (engine.yields or engine.impatient):
            sched_yield()  # even with cores to spare, a peer may have been woken on this one
        engine.impatient = time - idle_since >= min(PATIENCE, spin)
    engine.impatient = False
    if engine.in_context:
        engine.in_context = False
        invoke(engine.device.enter, engine.device.address, False)


@compiled
def _sweep(engine: Engine, op: Operation) -> bool:
    if engine.device and engine.device.error:
        fail(engine, Cause.DEVICE, NONE, view(Header, 0))
    moved = invoke(engine.advance, engine.address) != 0
    if engine.failure.cause:
        return moved
    is_over = bool(op) and op.state != State.PENDING
    transport = engine.transports
    while transport:
        if (
            transport.must_poll
            if is_over
            else engine.active.first.address
            or engine.last_message.address
            or transport.descriptor >= 0
        ):
            moved |= invoke(transport.poll, transport.address, is_over) != 0
        if transport.spoiled_by and not is_over:
            fail(engine, Cause.PEER_FAILED, transport.spoiled_by - 1, view(Header, 0))
        transport = transport.next
    return moved


@compiled
def _sleep(engine: Engine, longest: int) -> None:
    note_blockers(engine)
    engine.asleep = True
    fence()
    timeout = min(_arm(engine, False), longest)
    if timeout and not engine.has_submitted and not engine.failure.cause:
        sleep(engine.doorbell, _descriptor(engine), timeout)
    engine.asleep = False


@compiled
def _arm(engine: Engine, network_only: bool) -> int:
    timeout, transport = FOREVER, engine.transports
    while transport:
        if transport.descriptor >= 0 or not network_only:
            timeout = min(timeout, invoke(transport.arm, transport.address))
        transport = transport.next
    return timeout


@compiled
def _descriptor(engine: Engine) -> int:
    transport = engine.transports
    while transport and transport.descriptor < 0:
        transport = transport.next
    return transport.descriptor if transport else -1


@compiled
def _has_work(engine: Engine) -> bool:
    return (
        engine.has_submitted != 0
        or engine.active.first.address != 0
        or engine.last_message.address != 0
        or (engine.failure.cause != 0 and not engine.aborted)
    )
