"""Sends and receives. A message is a collective of two ranks, on a stream for its pair and tag."""

import functools
import threading
from collections import defaultdict
from typing import Any

import numpy as np

from bpcm.engine.calls import probe_of
from bpcm.errors import ArgumentError
from bpcm.job.fingerprint import fingerprint
from bpcm.job.group import Group, stream_id
from bpcm.job.health import Scope
from bpcm.job.submitter import Submitter

#: Tags that have been used lately keep their streams ready.
READY_STREAMS = 256
Tag = int | str


class Messages:
    def __init__(self, group: Group, identity: int, timeout: float | None) -> None:
        self._timeout = timeout
        self._group, self._job, self._identity = group, group.job, identity
        self._route = functools.lru_cache(READY_STREAMS)(self._open_route)
        self._pair = functools.cache(lambda *ranks: Group(group.job, group.devices, ranks))
        self._probing: defaultdict[Tag, threading.Lock] = defaultdict(threading.Lock)

    def transfer(self, x: Any, source: int, target: int, tag: Tag, async_op: bool) -> Any:
        """This rank is the one or the other."""
        route = self._route(source, target, tag)
        try:
            return route.in_place("message", x, "sum", 0, target == self._group.rank, async_op)
        finally:
            self._job.runner.note_calls(route.stream)

    def set_timeout(self, seconds: float | None) -> None:
        self._timeout = seconds
        self._route.cache_clear()

    def receive_from_any(self, x: Any, tag: Tag) -> int:
        with self._probing[tag]:
            sender = self._next_sender(tag)
            work = self.transfer(x, sender, self._group.rank, tag, True)
        work.wait()
        return sender

    def _open_route(self, source: int, target: int, tag: Tag) -> Submitter:
        self._job.require_open()
        ranks = self._group.ranks
        source = ranks[self._group.checked_rank(source, "src")]
        target = ranks[self._group.checked_rank(target, "dst")]
        if source == target:
            raise ArgumentError(f"rank {source} cannot send to itself")
        stream = self._job.runner.stream(self._stream_id(source, target, tag), history=16)
        self._job.health.scopes[stream] = Scope(
            [source, target],
            f" from rank {source} to rank {target} with tag {tag}",
            self._timeout,
        )
        return Submitter(self._pair(source, target), stream, self._timeout)

    def _next_sender(self, tag: Tag) -> int:
        """Wait until some rank has a message with this tag for us."""
        job, runner = self._job, self._job.runner
        job.require_open()
        others = sorted(rank for rank in self._group.ranks if rank != job.rank)
        if not others:
            raise ArgumentError("there is no other rank to receive from")
        job.connect(others)
        streams = [self._stream_id(other, job.rank, tag) for other in others]
        wanted = np.array([(s, runner.called.get(s, 0)) for s in streams], np.int64)
        call = probe_of({rank: runner.peers[rank] for rank in others})
        sender = np.zeros(1, np.int64)
        call.signature.fingerprint = fingerprint("message", "uint8", "sum", 0, False, "probe")
        stream = runner.stream(stream_id(self._identity, job.rank, tag), history=1)
        label = f" from any rank to rank {job.rank} with tag {tag}"
        job.health.scopes[stream] = Scope([job.rank], label, self._timeout)
        runner.run(stream, call, wanted.ctypes.data, sender.ctypes.data, 0, (wanted, sender))
        return self._group.ranks.index(int(sender[0]))

    def _stream_id(self, source: int, target: int, tag: Tag) -> int:
        return stream_id(self._identity, source, target, tag)
