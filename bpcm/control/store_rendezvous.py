"""The rendezvous in a torch.distributed store.

The store outlives communicators and restarts, so anything in it may be a dead process's leftover.
A counter cannot tell old from new, because a replaced node counts from zero. So nonces are used:

1. Rank 0 announces a round under a fresh nonce, and reads only that round's queue. So every hello
   that it reads was posted after this rendezvous began.
2. Each other rank posts its hello, with a fresh nonce of its own, to whichever round is announced,
   and posts it again whenever the announcement changes. A round that is over ignores it.
3. Rank 0 stores the outcome once, and points to it from a key named after each rank's nonce. A rank
   looks nowhere else, so it accepts only an answer to its own hello.
"""

import os
import secrets
import socket
import time
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from bpcm.control.outcome import GRACE_SECONDS, Decide, Outcome, duplicate, missing, wrong_size
from bpcm.control.protocol import ErrorReport, Hello, pack, unpack
from bpcm.errors import StartupError

_ANNOUNCEMENT = "bpcm/round"
#: The hello of the last rank that could not start, and whose error did not reach every rank.
_LAST_ERROR = "bpcm/excuse"  # the key that other versions of BPCM also read
_UNREADABLE = ErrorReport.of(StartupError("the ranks run different versions of BPCM"))


class _Request(msgspec.Struct):
    nonce: str
    rank: int
    #: How much longer the sender will wait.
    seconds_left: float
    #: Packed separately, so that rank 0 can still answer a version whose hello it cannot decode.
    hello: bytes


class _Arrival(NamedTuple):
    nonce: str
    deadline: float
    hello: Hello


class StoreRendezvous:
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self.rank, self.size = store, rank, size
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        self.host = (
            getattr(store, "host", None) or os.environ.get("MASTER_ADDR") or socket.gethostname()
        )

    def meet(self, hello: Hello, decide: Decide) -> Outcome:
        return self._join(hello) if self.rank else self._serve(hello, decide)

    def _join(self, hello: Hello) -> Outcome:
        store, nonce, posted_to = self._store, secrets.token_hex(16), None
        deadline, backoff = time.monotonic() + hello.seconds_left, _Backoff(self.size)
        while True:
            is_late = time.monotonic() > deadline + GRACE_SECONDS
            # The announcement is read first: rank 0 answers one round before it announces the
            # next, so a hello that has been answered is never posted to a later round.
            announced = store.get(_ANNOUNCEMENT) if posted_to else _read(store, _ANNOUNCEMENT)
            if key := _read(store, _answer_key(nonce)):
                return unpack(store.get(key.decode()), Outcome) or _UNREADABLE
            if is_late:
                self._store_error(hello)
                return hello.problem or self._missing([0], hello.seconds_left)
            if announced and announced != posted_to:
                request = _Request(nonce, self.rank, deadline - time.monotonic(), pack(hello))
                _Round(store, announced).post(request)
                posted_to, backoff = announced, _Backoff(self.size)
            backoff.sleep()

    def _serve(self, hello: Hello, decide: Decide) -> Outcome:
        deadline, backoff = time.monotonic() + hello.seconds_left, _Backoff(self.size)
        round_ = _Round(self._store, nonce := secrets.token_bytes(16))
        self._store.set(_ANNOUNCEMENT, nonce)
        arrivals = {0: _Arrival("", deadline, hello)}
        outcome: Outcome | None = hello.problem
        while not outcome:
            for request in round_.requests():
                theirs = unpack(request.hello, Hello) or replace(hello, problem=_UNREADABLE)
                outcome = outcome or theirs.problem or wrong_size(theirs, self.size)
                # A rank came twice. If its first process is still alive, it is told of the clash.
                if old := arrivals.get(request.rank):
                    round_.answer([old.nonce], duplicate(old.hello, theirs))
                until = time.monotonic() + request.seconds_left
                arrivals[request.rank] = _Arrival(request.nonce, until, theirs)
            if outcome:
                break
            first = min(arrivals.values(), key=lambda arrival: arrival.deadline)
            if len(arrivals) == self.size:
                outcome = decide([arrivals[rank].hello for rank in range(self.size)])
            elif time.monotonic() > first.deadline:
                absent = [rank for rank in range(self.size) if rank not in arrivals]
                outcome = self._missing(absent, first.hello.seconds_left)
            else:
                backoff.sleep()
        round_.answer([new.nonce for rank, new in arrivals.items() if rank], outcome)
        if not self._notify_late_ranks(round_, outcome, set(arrivals), deadline):
            self._store_error(hello)
        return outcome

    def _notify_late_ranks(
        self, round_: "_Round", outcome: Outcome, notified: set[int], deadline: float
    ) -> bool:
        """Sends `outcome` to ranks as they arrive. False if some have not come by the deadline."""
        remaining, backoff = set(range(self.size)) - notified, _Backoff(self.size)
        while remaining and time.monotonic() < deadline:
            backoff.sleep()
            # A rank that was already notified is back for the next rendezvous, and must wait.
            late = [request for request in round_.requests() if request.rank in remaining]
            round_.answer([request.nonce for request in late], outcome)
            remaining.difference_update(request.rank for request in late)
        return not remaining

    def _store_error(self, hello: Hello) -> None:
        if hello.problem:
            self._store.set(_LAST_ERROR, pack(hello))

    def _missing(self, ranks: list[int], seconds: float) -> ErrorReport:
        """The stored error may be stale, so it only adds to a timeout and never causes one."""
        failure, last = missing(ranks, seconds), unpack(_read(self._store, _LAST_ERROR), Hello)
        if not (last and last.problem and last.rank in ranks):
            return failure
        cause = f"In this attempt or an earlier one, {last.problem.text}"
        return replace(failure, text=f"{failure.text}. {cause}")


class _Round:
    """The keys of one rendezvous: a queue of requests to rank 0, and its answers."""

    def __init__(self, store: Any, nonce: bytes) -> None:
        self._store, self._prefix = store, f"bpcm/round/{nonce.hex()}"
        self._counted = 0
        self._unread: list[str] = []

    def post(self, request: _Request) -> None:
        slot = self._store.add(f"{self._prefix}/count", 1) - 1
        self._store.set(f"{self._prefix}/{slot}", pack(request))

    def requests(self) -> list[_Request]:
        """Returns the requests that were posted since the last call, oldest first."""
        count = self._store.add(f"{self._prefix}/count", 0)
        ready = self._unread + [f"{self._prefix}/{slot}" for slot in range(self._counted, count)]
        self._counted, self._unread = count, []
        if ready and not self._store.check(ready):
            # A rank has reserved a slot but not written it yet. If it has died, it never will.
            keys, ready = ready, []
            for key in keys:
                (ready if self._store.check([key]) else self._unread).append(key)
        posted = self._store.multi_get(ready) if ready else ()
        return [request for data in posted if (request := unpack(data, _Request))]

    def answer(self, nonces: list[str], outcome: Outcome) -> None:
        if nonces:
            key = f"{self._prefix}/outcome/{nonces[0]}"
            self._store.set(key, pack(outcome))
            self._store.multi_set(list(map(_answer_key, nonces)), [key] * len(nonces))


def _answer_key(nonce: str) -> str:
    return f"bpcm/answer/{nonce}"


def _read(store: Any, key: str) -> bytes:
    """Returns b"" for a missing key, on which `store.get` would block."""
    return bytes(store.get(key)) if store.check([key]) else b""


class _Backoff:
    """Exponential backoff for polling the store, whose own blocking wait would ignore Ctrl-C."""

    def __init__(self, ranks: int) -> None:
        # All ranks poll one server, so the longest pause grows with the job's size.
        self._pause, self._longest = 0.0005, min(max(ranks / 2000, 0.02), 0.4)

    def sleep(self) -> None:
        time.sleep(self._pause)
        self._pause = min(self._pause * 1.15, self._longest)
