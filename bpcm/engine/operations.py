"""An operation's life: submitted, waiting its turn, running its slices, finished."""

from bpcm.engine.inbox import collect_early, find_sender
from bpcm.engine.layout import (
    MEMORY_IN_FLIGHT,
    NONE,
    OPERATIONS_IN_FLIGHT,
    SPANS,
    Call,
    Cursor,
    Engine,
    Grants,
    Kind,
    Operation,
    Slice,
    State,
    Stream,
)
from bpcm.engine.mirroring import empty_mirror, fill_mirror
from bpcm.engine.queues import append, drop_all, remove
from bpcm.engine.slices import advance_slice, blocking_link, is_finished, open_slice
from bpcm.engine.staging import begin_on_device, end_on_device
from bpcm.engine.steps import tell
from bpcm_transport.lane import GRAIN
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import WORD, invoke, zero_bytes
from bpcm_transport.native.structs import items, size_of, view, words
from bpcm_transport.native.system import free, lock_briefly, malloc, now, raise_signal


@compiled
def submit(op: Operation, stream: Stream, call: Call, input: int, output: int, after: int) -> None:
    """Any thread may call this. Its `manners` must be set."""
    engine = stream.engine
    op.state, op.stream, op.call, op.input, op.output = State.PENDING, stream, call, input, output
    op.after, op.slab_memory, op.pinned_memory = after, 0, 0
    op.began_at = op.copy = op.input_shift = op.output_shift = 0
    op.called_at = now() if engine.tracing_since else 0
    lock_briefly(engine.submitting)
    op.number = stream.submitted
    remembered = stream.history[op.number % stream.history_length]
    remembered.fingerprint, remembered.nbytes = call.signature.fingerprint, call.signature.nbytes
    stream.submitted = op.number + 1
    append(engine.submitted, op)
    engine.has_submitted = True
    engine.submitting.held = False


@compiled
def accept_submitted(engine: Engine) -> None:
    lock_briefly(engine.submitting)
    op, engine.submitted.first = engine.submitted.first, view(Operation, 0)
    engine.has_submitted = False
    engine.submitting.held = False
    while op:
        following, stream = op.next, op.stream
        stream.accepted += 1
        append(stream.waiting, op)
        _start_waiting(stream)
        op = following


@compiled
def advance_all(engine: Engine) -> bool:
    """Whether anything moved. Older operations go first, so they tend to finish first."""
    moved = False
    if engine.device:
        engine.device.starved = False
    before, op = view(Operation, 0), engine.active.first
    while op:
        if not engine.failure.cause and _advance(op):
            op.stream.moves += 1
            moved = True
        failed = engine.failure.cause != 0
        if failed:
            abort_transports(engine)
        if failed or (
            op.retired == op.call.slice_count and (not op.call.mirror or empty_mirror(op))
        ):
            _finish(op, before, State.FAILED if failed else State.DONE)
            moved = True
        else:
            before = op
        op = before.next if before else engine.active.first
    return moved


@compiled
def abort_transports(engine: Engine) -> None:
    transport = engine.transports
    while transport and not engine.aborted:
        invoke(transport.abort, transport.address)
        transport = transport.next
    engine.aborted = True


@compiled
def note_blockers(engine: Engine) -> None:
    op = engine.active.first
    while op:
        if op.number == op.stream.oldest:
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
        _allocate(op)
        for link in range(op.call.link_count):
            if op.call.links[link].peer.early.first:
                collect_early(op, op.call.links[link].peer)


@compiled
def _may_start(op: Operation) -> bool:
    stream = op.stream
    if op.number == stream.oldest:
        return True
    if op.number - stream.oldest >= OPERATIONS_IN_FLIGHT:
        return False
    other = stream.engine.active.first
    while other:
        if other.stream.id == stream.id and (_writes_to(op, other) or _writes_to(other, op)):
            return False
        other = other.next
    return stream.claimed + op.call.claim <= MEMORY_IN_FLIGHT


@compiled
def _writes_to(op: Operation, other: Operation) -> bool:
    start, end = op.output, op.output + op.call.output_bytes
    return op.call.writes_output != 0 and (
        (start < other.output + other.call.output_bytes and other.output < end)
        or (start < other.input + other.call.input_bytes and other.input < end)
    )


@compiled
def _allocate(op: Operation) -> None:
    call = op.call
    cursors, marks = call.link_count * size_of(Cursor), call.step_count * WORD
    grants, slices = call.link_count * size_of(Grants), call.window * size_of(Slice)
    scratch = GRAIN + (0 if call.device else call.scratch_bytes)
    memory = malloc(slices + grants + marks + call.window * (cursors + marks + scratch))
    op.slices, op.grants = items(Slice, memory), items(Grants, memory + slices)
    op.weights = words(memory + slices + grants)
    zero_bytes(op.grants.address, grants)
    memory += slices + grants + marks
    for index in range(call.window):
        part = op.slices[index]
        part.cursors, part.marks = items(Cursor, memory), words(memory + cursors)
        memory += cursors + marks
        part.scratch = memory + -memory % GRAIN
        memory += scratch
        open_slice(op, part, index)
    op.opened, op.retired = call.window, 0


@compiled
def _advance(op: Operation) -> bool:
    call = op.call
    if call.probes:
        op.retired = find_sender(op)
        return op.retired != 0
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
        grants = op.grants[link]
        if call.links[link].receives:
            due = op.opened - grants.given >= batch
        else:
            due = call.announces != 0 and not (grants.given or grants.received)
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
    stream.claimed -= op.call.claim
    oldest = stream.waiting.first.number if stream.waiting.first else stream.accepted
    other = engine.active.first
    while other:
        if other.stream.id == stream.id:
            oldest = min(oldest, other.number)
        other = other.next
    stream.oldest = oldest
    _start_waiting(stream)
    if op.call.timed:
        before_it, stream.free_at = stream.free_at, now()
        op.took = stream.free_at - max(op.began_at, before_it)
    if engine.tracing_since:
        _trace(op)
    # From here on its owner may free it.
    op.state = state
    raise_signal(engine.finished)


@compiled
def _trace(op: Operation) -> None:
    engine = op.stream.engine
    span, signature = engine.spans[engine.span_count % SPANS], op.call.signature
    span.stream, span.number = op.stream.id, op.number
    span.signature.fingerprint, span.signature.nbytes = signature.fingerprint, signature.nbytes
    span.called_at, span.finished_at = op.called_at or engine.tracing_since, now()
    engine.span_count += 1
