"""The interface between the engine and a transport.

A lane is a reliable, ordered pipe of messages to one peer. A message is a header of fixed size,
which the transport does not read, and a payload. Fields marked "callback" hold the address of a
compiled function; only the thread that drives the engine calls them.
"""

from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import move_bytes
from bpcm_transport.native.structs import Atomic, Struct

HEADER_BYTES = 64
#: A lane cuts payloads only at multiples of this, so that no element is ever split.
GRAIN = 64
#: What `Lane.send` returns when it can take nothing now.
FULL = -1


class Loan(Struct):
    """A received payload that stays where it is for as long as it has holders."""

    holders: int
    on_device: int


class Lane(Struct):
    peer: int
    #: callback (lane, header, payload, nbytes) -> bytes taken, or FULL. As with a socket it may
    #: take only the first part, which arrives as a message of its own.
    send: int
    #: Read by `send`: whether the payload is in GPU memory, and the rails to keep off, a bit each.
    from_device: int
    shunned_rails: int
    #: Read by `send`: the sender has no other slice to work on while it waits for the release.
    hurried: int
    #: Set by `send`: 0 if the payload was copied; else the payload must stay as it is until
    #: `released` has reached this number.
    ticket: int
    released: int
    #: callback (receiver, header, payload, nbytes, loan) -> whether it took the message. Without
    #: a loan the payload is valid only during the call. A message not taken is offered again.
    deliver: int
    receiver: int
    #: Whether a message that was not taken waits where it is, at no cost.
    waits_in_place: int
    #: A payload that is delivered from within this range is in the peer's own array.
    their_arena: int
    their_arena_bytes: int


class Transport(Struct):
    #: callback (transport, whether the caller's operation is over) -> whether anything happened.
    #: Delivers messages and releases tickets.
    poll: int
    #: callback (transport) -> nanoseconds that the caller may now sleep, provided that it wakes
    #: when its doorbell rings or `descriptor` is readable.
    arm: int
    #: callback (transport). The engine has failed: from now on nothing may read or write the
    #: program's arrays, or must know not to trust what it reads.
    abort: int
    #: -1 if there is none. A transport that has one needs polling even while no operation runs.
    descriptor: int
    #: It has put something off until its next poll, which must come even if the operation is over.
    must_poll: int
    #: 1 + the rank of a peer whose last payload cannot be trusted.
    spoiled_by: Atomic
    next: "Transport"


@compiled
def keep(room: int, payload: int, nbytes: int, loan: Loan) -> int:
    """Where the payload will stay: in place until `give_back` if it is on loan, else in `room`."""
    if loan:
        loan.holders += 1
        return payload
    move_bytes(room, payload, nbytes)
    return room


@compiled
def give_back(loan: Loan) -> None:
    if loan:
        loan.holders -= 1


class TransportError(Exception):
    """A transport cannot be set up."""
