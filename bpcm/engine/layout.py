"""The engine's state, shared between Python and compiled code."""

from enum import IntEnum
from typing import Any, cast

from bpcm_transport.lane import HEADER_BYTES, Lane, Loan, Transport
from bpcm_transport.native.structs import Array, Atomic, Inline, Struct
from bpcm_transport.native.system import Lock, Signal

NONE = -1
#: The mark of a send whose data is at the peer already.
WRITTEN_BACK = -2
#: The most operations of one stream that are in flight, and the most memory they may claim.
OPERATIONS_IN_FLIGHT = 16
MEMORY_IN_FLIGHT = 32 * 1024 * 1024


class Kind(IntEnum):
    DATA = 0  # `value` is the payload's weight: how many ranks' contributions it holds
    IN_SLAB = 1  # the same, but the payload is a `SlabRange` of the sender's GPU memory
    NOTICE = 2  # only the header: the sender has started, or has room for more slices
    RECEIPT = 3  # the receiver has used `value` messages of this slice
    #: DATA whose place the sender will next fill from this link, by the receive whose ordinal is in
    #: the upper half of `value`. If the answer is a sum with it, that may be written there at once.
    RETURNABLE = 4
    RETURNED = 5  # DATA that has been written in that way, so there is no payload


class Manner(IntEnum):
    """How a rank has called an operation. All ranks' bits are gathered as its messages pass."""

    BLOCKING = 1
    IN_STEP = 2  # asynchronously, but it will wait at the end of the training step
    ASYNCHRONOUS = 4


class Role(IntEnum):
    COLLECTIVE = 0
    SEND = 1
    RECEIVE = 2
    PROBE = 3  # a wildcard receive, until it knows its sender; it has no steps


class Signature(Struct):
    """What all ranks must agree on about an operation."""

    fingerprint: int
    nbytes: int


class Header(Struct):
    #: The operation's `key`.
    stream: int
    number: int
    signature: Inline[Signature]
    slice: int
    kind: int
    value: int
    #: The sender's `manners`; from bit ROLE_SHIFT its `Role`; and from bit GRANT_SHIFT up its
    #: grant: the slices it has room for.
    standing: int


ROLE_SHIFT, GRANT_SHIFT = 4, 8
assert Header.SIZE == HEADER_BYTES


class Held(Struct):
    """A message that came before it could be used. Any copy of its payload follows."""

    next: "Held"
    payload: int
    loan: Loan
    nbytes: int
    header: Inline[Header]


class HeldQueue(Struct):
    first: Held
    last: Held


class OperationQueue(Struct):
    first: "Operation"
    last: "Operation"


class Peer(Struct):
    engine: "Engine"
    rank: int
    lane: Lane
    #: Messages for collectives that have not started here. Unexpected sends count in the bytes too.
    early: Inline[HeldQueue]
    early_bytes: int
    #: Where its GPU slab is mapped here, if it is.
    slab: int

    #: Sends that are yet to be announced, and whether one is being announced.
    sends: Inline[OperationQueue]
    announcing: int
    eager_sends: int
    #: Receives that are matched and wait for their turn to run.
    receives: Inline[OperationQueue]
    active_receives: int
    #: Receives from it that have no match yet, and large sends to it that have none.
    posted: Atomic
    ungranted: int
    #: Running totals for the watchdog, as `protocol.Traffic` describes them.
    sent: Atomic
    arrived: Atomic
    matched: Atomic
    granted: Atomic
    #: It changes while any send or receive with this peer makes progress.
    moves: int


class Entry(Struct):
    next: "Entry"
    owner: int
    key: int


class Table(Struct):
    buckets: Array[int]
    bucket_count: int  # a power of two, or 0
    count: int


class Transfer(Entry):
    """One end of a send. The owner is the peer's address plus our role; the key, the number."""

    peer: Peer
    op: "Operation"  # null until it is matched
    match_key: int
    #: What has come before the receive could run.
    held: Inline[HeldQueue]
    #: While it is unexpected: its place in the sender's mailbox, and in the wildcard one.
    next_of_sender: "Transfer"
    earlier: "Transfer"
    later: "Transfer"


class Mailbox(Entry):
    """The owner is the sender's address, or 0 for wildcards."""

    posted: Inline[OperationQueue]
    #: The unexpected messages.
    first: Transfer
    last: Transfer


class SlabRange(Struct):
    offset: int
    nbytes: int


class Way(IntEnum):
    """How data in GPU memory gets to a peer. Each starts with a copy to a stage."""

    STAGED = 0  # the stage is pinned host memory, which the lane sends like any other
    DIRECT = 1  # the stage is in the GPU slab, and the lane's NICs read it there
    IPC = 2  # the stage is in the GPU slab, and the peer's kernels read it there


class Slab(Struct):
    """Memory that was allocated and registered once, and is lent to operations by the page."""

    start: int
    pages: int
    #: For each page that starts a loan, how many pages that has; else 0.
    lent: Array[int]


SLAB_PAGE = 64 * 1024
COMMANDS_IN_FLIGHT = 128


class Device(Transport):
    """A GPU. Its commands run in order, and later; each gives a ticket, as a lane's sends do."""

    #: callback (device, kernel or 0 to copy, out, left, right, nbytes, left weight, right weight,
    #: ranks) -> a ticket, or 0 if the device has no room for it now.
    command: int
    #: Read by `command`: this much of `right` is in host memory and must be copied at once; or it
    #: is on loan.
    from_host: int
    loan: Loan
    issued: int
    released: int
    #: callback (device, event) -> whether all that was queued before the event has run.
    has_passed: int
    #: callback (device, whether to enter or leave): makes its context the thread's current one.
    enter: int
    error: Atomic
    slab: Inline[Slab]
    pinned: Inline[Slab]
    #: In this sweep an operation has found no memory, so younger ones must not take any.
    starved: int


class Operand(Struct):
    buffer: int  # indexes `Slice.input`, `output`, `scratch` and `pinned`; or NONE
    offset: int
    writer: int  # the step that last wrote it, or NONE


class Step(Struct):
    """out = left (op) right. A send has no `out`; a receive gets `right` from the link's peer."""

    link: int  # NONE for a local step
    #: The next step in its queue: the link's sends, the link's receives, or the local steps.
    next: int
    ordinal: int  # its position in that queue
    #: Of a send, the receive that overwrites its data; of a receive, the send of its sum back to
    #: the same peer. Else NONE.
    answer: int
    nbytes: int  # over all slices
    streams: int  # it copies past the cache
    out: Inline[Operand]
    left: Inline[Operand]
    right: Inline[Operand]
    first_need: int
    end_need: int


class Link(Struct):
    """A plan's dealings with one peer."""

    peer: Peer
    rank: int
    first_send: int
    first_receive: int
    receives: int
    way: int
    #: Whether the call's codec is used on it.
    coded: int
    stage: Inline[Operand]


class Coding(Struct):
    """A codec's kernels. Its GRAIN bytes on the wire stand for `plain_bytes`; 0 without one."""

    plain_bytes: int
    encode: int
    decode: int
    round: int
    #: The call's input is the residual: what rounding has lost at each place of its output.
    feeds_back: int
    decoded: Inline[Operand]


class Call(Struct):
    """A plan, laid out for one byte count, dtype and op. Operations share it, unchanged."""

    signature: Inline[Signature]
    steps: Array[Step]
    step_count: int
    needs: Array[int]
    links: Array[Link]  # in the order of their ranks
    link_count: int
    first_local: int
    kernel: int
    coding: Inline[Coding]
    ranks: int
    input_bytes: int
    output_bytes: int
    writes_output: int
    segment: int
    slice_count: int
    window: int  # slices in flight
    #: Messages of one slice that may be on their way over one link, or held.
    credit: int
    #: It is so small that senders wait for neither grants nor credit.
    eager: int
    #: Receivers have few enough senders to hold one segment from each before they have granted it.
    head_start: int
    role: int
    shunned_rails: int
    device: Device  # null for host memory
    #: Its arrays are on this device, but its steps run on copies in host memory.
    mirror: Device
    #: For one slice. On a device, scratch is in the slab, with the stages that are not pinned.
    scratch_bytes: int
    pinned_bytes: int
    #: The most memory that it can take up, in scratch and held messages.
    claim: int
    timed: int
    #: For Python alone: what it was prepared for, if it is timed.
    request = cast(Any, None)


class Cursor(Struct):
    """One slice's position on one link."""

    sending: int  # a step, or NONE when all are done
    sent_bytes: int
    ticket: int
    receipted: int  # by the peer
    receiving: int
    received_bytes: int
    receipt_due: int
    #: On a device: the command that fills the stage, the sends so far, and the last command that
    #: used what was received.
    staging: int
    sends: int
    using: int
    held: Inline[HeldQueue]


class Slice(Struct):
    input: int
    output: int
    scratch: int
    pinned: int
    index: int
    last_command: int
    steps_left: int
    next_local: int
    cursors: Array[Cursor]
    #: For each step: below 0 until it has run, then the ticket its lane must release, if any.
    marks: Array[int]


class Grants(Struct):
    """For one link of an operation."""

    given: int
    received: int


class State(IntEnum):
    PENDING = 0
    DONE = 1
    FAILED = 2


class Operation(Struct):
    state: Atomic
    next: "Operation"
    stream: "Stream"
    #: The stream's context plus the tag, which is 0 for a collective.
    key: int
    #: A collective is numbered along its stream, and a message by its sender for each peer.
    number: int
    #: Python owns it, and wants it in `Engine.completed` when it has finished.
    is_async: int
    #: 0 unless the engine is tracing.
    called_at: int
    manners: int
    #: If its call is timed: when it began, and then how long it had the stream to itself.
    began_at: int
    took: int
    call: Call
    input: int
    output: int
    #: On a device: the event after which its arrays are ready, until that has passed.
    after: int
    slab_memory: int
    pinned_memory: int
    #: With a mirror: the command that fills or empties it, and how far it lies from each array.
    copy: int
    input_shift: int
    output_shift: int
    #: One allocation, made when it starts, holds all that follows.
    slices: Array[Slice]  # slice k is at k % window
    grants: Array[Grants]
    weights: Array[int]  # of each step's result
    opened: int
    retired: int

    #: The rest is for messages. A receive that follows a probe comes with its transfer.
    transfer: Transfer
    #: Receives are numbered from 1 as they are posted.
    posted_as: int
    is_active: int
    announcing: int
    has_sent: int
    #: A receive has its message; a send has heard from its receive.
    matched: Atomic
    earlier_message: "Operation"
    later_message: "Operation"


class Stream(Struct):
    """Collectives that all their ranks call in the same order; or a communicator's sends to one
    peer, its receives from one, or its wildcard receives."""

    engine: "Engine"
    id: int
    #: What the other end knows it by. For collectives that is the id.
    context: int
    peer: Peer  # null for collectives and wildcards
    submitted: Atomic
    accepted: int
    #: All collectives with lower numbers are done. Of messages, how many are done.
    oldest: Atomic
    waiting: Inline[OperationQueue]
    claimed: int
    #: When its last timed operation finished.
    free_at: int
    #: Its latest operations, for failure reports.
    history: Array[Signature]
    history_length: int
    #: For the watchdog: it changes while data moves, and who the oldest operation last waited for.
    moves: int
    waiting_for: int


class Cause(IntEnum):
    NONE = 0
    TOLD = 1  # Python has the reason
    MISMATCH = 2
    PEER_FAILED = 3
    DEVICE = 4
    MEMORY = 5


class Failure(Struct):
    cause: Atomic
    peer: int
    theirs: Inline[Header]
    #: If a receive does not fit its message: the receive's stream and signature.
    stream: int
    ours: Inline[Signature]


class Span(Struct):
    """A finished operation, for a timeline."""

    stream: int
    number: int
    signature: Inline[Signature]
    called_at: int
    finished_at: int


SPANS = 8192


class Engine(Struct):
    #: The addresses of `operations.advance_all` and `inbox.use_message`. Each function that called
    #: them directly would compile them once more, and a first start would take seconds longer.
    advance: int
    use_message: int
    transports: Transport
    device: Device
    #: Held by the thread that runs operations. Only that thread touches the fields down to `spin`.
    driver: Inline[Lock]
    active: Inline[OperationQueue]
    #: The newest of a list of all unfinished sends, receives and probes, active or not.
    last_message: Operation
    #: Mailboxes and transfers.
    entries: Inline[Table]
    #: How many receives have been posted in all, and how many wildcards are posted now.
    posts: int
    wildcards: Atomic
    #: Nothing else can be done, so messages that cannot be used yet should be moved aside.
    impatient: int
    calls: int
    #: The driver has made the device's context current.
    in_context: int
    aborted: Atomic
    #: Nanoseconds without progress before the caller's thread, and the progress thread, sleeps.
    spin: int
    background_spin: int
    #: A spinning caller lets other threads run from the start.
    yields: int
    #: How long the progress thread has spun in all.
    spun: int
    #: Since when operations are traced, or 0. Span n is at n % SPANS.
    tracing_since: Atomic
    spans: Array[Span]
    span_count: Atomic

    submitting: Inline[Lock]
    submitted: Inline[OperationQueue]
    has_submitted: Atomic
    finished: Inline[Signal]
    #: Under the same lock: asynchronous operations that have finished, until Python takes them.
    completed: Inline[OperationQueue]
    has_completed: Inline[Signal]

    #: Eventfds, and whether anyone sleeps on them: the driver's, which local peers ring too, and
    #: the progress thread's while it is not the driver.
    doorbell: int
    asleep: Atomic
    alarm: int
    resting: Atomic
    #: The progress thread rests until the network has news, with no timer of its own.
    parked: Atomic
    stopping: Atomic
    #: Untouched memory that is freed when an allocation fails, so that Python can report that.
    reserve: Atomic
    failure: Inline[Failure]
