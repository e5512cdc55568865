"""An operation's life: submitted, waiting its turn, running its slices, finished."""

from bpcm.engine.inbox import collect_early
from bpcm.engine.layout import (
    MEMORY_IN_FLIGHT,
    NONE,
    OPERATIONS_IN_FLIGHT,
    SPANS,
    Call,
    Engine,
    Kind,
    Operation,
    Role,
    State,
    Stream,
)
from bpcm.engine.messages import accept_message, activate_all_messages, announce, finish_message
from bpcm.engine.mirroring import empty_mirror, fill_mirror
from bpcm.engine.queues import append, drop_all, remove
from bpcm.engine.slices import advance_slice, blocking_link, is_finished, open_operation, open_slice
from bpcm.engine.staging import begin_on_device, end_on_device
from bpcm.engine.steps import note_progress, tell
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import invoke
from bpcm_transport.native.structs import view
from bpcm_transport.native.system import free, lock_briefly, now, raise_signal


@compiled
def submit(
    op: Operation, stream: Stream, call: Call, input: int, output: int, after: int, tag: int
) -> None:
    """Any thread may call this. `op` must be zeroed, apart from what its caller chooses."""
    engine = stream.engine
    op.stream, op.call, op.input, op.output, op.after = stream, call, input, output, after
    op.key = stream.context + tag
    op.called_at = now() if engine.tracing_since else 0
    lock_briefly(engine.submitting)
    op.number = stream.submitted
    remembered = stream.history[op.number % stream.history_length]
    remembered.fingerprint, remembered.nbytes = call.signature.fingerprint, call.signature.nbytes
    stream.submitted = op.number + 1
    if call.role == Role.SEND:
        op.number = stream.peer.sent
        stream.peer.sent += 1
    append(engine.submitted, op)
    engine.has_submitted = True
    engine.submitting.held = False


@compiled
def _accept_submitted(engine: Engine) -> None:
    lock_briefly(engine.submitting)
    op, engine.submitted.first = engine.submitted.first, view(Operation, 0)
    engine.has_submitted = False
    engine.submitting.held = False
    while op:
        following, stream = op.next, op.stream
        if op.call.role == Role.COLLECTIVE:
            stream.accepted += 1
            append(stream.waiting, op)
            _start_waiting(stream)
        else:
            accept_message(op)
        op = following


def advance_all(address: int) -> int:
    """Whether anything moved. Older operations go first, so they tend to finish first."""
    engine, moved = view(Engine, address), False
    if engine.has_submitted:
        _accept_submitted(engine)
    if engine.device and not engine.in_context:  # after accepting: a new operation may be its first
        engine.in_context = True
        invoke(engine.device.enter, engine.device.address, True)
    if engine.device:
        engine.device.starved = False
    if engine.failure.cause:
        _abort_transports(engine)
        activate_all_messages(engine)
    before, op = view(Operation, 0), engine.active.first
    while op:
        if not engine.failure.cause and op.opened and _advance(op):
            note_progress(op)
            moved = True
        if op.announcing and not engine.failure.cause:
            moved |= announce(op)
        failed = engine.failure.cause != 0
        if failed:
            _abort_transports(engine)
        if failed or (
            op.retired == op.call.slice_count and (not op.call.mirror or empty_mirror(op))
        ):
            _finish(op, before, State.FAILED if failed else State.DONE)
            moved = True
        elif op.opened or op.announcing:
            before = op
        else:  # a large send, which has nothing to do until it is granted
            remove(engine.active, before, op)
            op.is_active = False
        op = before.next if before else engine.active.first
    return moved


@compiled
def _abort_transports(engine: Engine) -> None:
    transport = engine.transports
    while transport and not engine.aborted:
        invoke(transport.abort, transport.address)
        transport = transport.next
    engine.aborted = True


@compiled
def note_blockers(engine: Engine) -> None:
    op = engine.active.first
    while op:
        if op.call.role == Role.COLLECTIVE and op.number == op.stream.oldest and op.opened:
            link = blocking_link(op, op.slices[op.retired % op.call.window])
            op.stream.waiting_for = NONE if link == NONE else op.call.links[link].rank
        op = op.next


@compiled
def _start_waiting(stream: Stream) -> None:
    while stream.waiting.first and _may_start(stream.waiting.first):
        op = stream.waiting.first
        remove(stream.waiting, view(Operation, 0), op)
        stream.claimed += op.call.claim
        append(stream.engine.active, op)
        open_operation(op)
        for link in range(op.call.link_count):
            if op.call.links[link].peer.early.first:
                collect_early(op, op.call.links[link].peer)


@compiled
def _may_start(op: Operation) -> bool:
    stream = op.stream
    if op.number == stream.oldest:
        return True
    has_memory = stream.claimed + op.call.claim <= MEMORY_IN_FLIGHT
    return has_memory and op.number - stream.oldest < OPERATIONS_IN_FLIGHT


@compiled
def _advance(op: Operation) -> bool:
    call = op.call
    if op.after and not (fill_mirror(op) if call.mirror else begin_on_device(op)):
        return False
    if call.timed and not op.began_at:
        op.began_at = now()
    moved = False
    for index in range(op.retired, op.opened):
        moved |= advance_slice(op, op.slices[index % call.window])
    moved |= not call.eager and _grant(op)
    while op.retired < op.opened:
        part = op.slices[op.retired % call.window]
        if not is_finished(op, part):
            break
        op.retired += 1
        moved = True
        if op.opened < call.slice_count:
            open_slice(op, part, op.opened)
            op.opened += 1
    return moved


@compiled
def _grant(op: Operation) -> bool:
    """Tell senders of the slices that have opened, a few at a time, if no other message has."""
    call, moved = op.call, False
    batch = 1 if op.opened == call.slice_count else max(call.window // 4, 1)
    for link in range(call.link_count):
        due = call.links[link].receives != 0 and op.opened - op.grants[link].given >= batch
        moved |= due and tell(op, link, Kind.NOTICE, 0, 0)
    return moved


@compiled
def _finish(op: Operation, before: Operation, state: int) -> None:
    stream, engine = op.stream, op.stream.engine
    remove(engine.active, before, op)
    for index in range(op.retired, op.opened):
        for link in range(op.call.link_count):
            drop_all(op.slices[index % op.call.window].cursors[link].held)
    free(op.slices.address)
    if op.call.device or op.call.mirror:
        end_on_device(op)
    if op.call.role == Role.COLLECTIVE:
        _finish_collective(op)
    else:
        finish_message(op)
    if op.call.timed:
        before_it, stream.free_at = stream.free_at, now()
        op.took = stream.free_at - max(op.began_at, before_it)
    if engine.tracing_since:
        _trace(op)
    is_async = op.is_async
    # A blocking caller may free it from here on. Python keeps any other until it is in `completed`.
    op.state = state
    if is_async:
        lock_briefly(engine.submitting)
        append(engine.completed, op)
        engine.submitting.held = False
        raise_signal(engine.has_completed)
    raise_signal(engine.finished)


@compiled
def _finish_collective(op: Operation) -> None:
    stream = op.stream
    stream.claimed -= op.call.claim
    oldest = stream.waiting.first.number if stream.waiting.first else stream.accepted
    other = stream.engine.active.first
    while other:
        if other.stream.id == stream.id:
            oldest = min(oldest, other.number)
        other = other.next
    stream.oldest = oldest
    _start_waiting(stream)


@compiled
def _trace(op: Operation) -> None:
    engine = op.stream.engine
    span, signature = engine.spans[engine.span_count % SPANS], op.call.signature
    span.stream, span.number = op.stream.id, op.number
    span.signature.fingerprint, span.signature.nbytes = signature.fingerprint, signature.nbytes
    span.called_at, span.finished_at = op.called_at or engine.tracing_since, now()
    engine.span_count += 1
