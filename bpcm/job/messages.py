"""Sends and receives. A message is a collective of two ranks, on a stream for its pair and tag."""

import functools
import threading
from collections import defaultdict

import numpy as np

from bpcm.engine.calls import probe_of
from bpcm.engine.layout import Stream
from bpcm.errors import ArgumentError
from bpcm.job.fingerprint import fingerprint
from bpcm.job.group import Group, stream_id
from bpcm.job.health import Scope

#: Tags that have been used lately keep their streams ready.
READY_STREAMS = 256
Tag = int | str


class Messages:
    def __init__(self, group: Group, identity: int, timeout: float | None) -> None:
        self._timeout = timeout
        self._group, self._job, self._identity = group, group.job, identity
        self.route = functools.lru_cache(READY_STREAMS)(self._route)
        self._pair = functools.cache(lambda *ranks: Group(group.job, group.devices, ranks))
        self.probing: defaultdict[Tag, threading.Lock] = defaultdict(threading.Lock)

    def _route(self, source: int, target: int, tag: Tag) -> tuple[Group, Stream]:
        self._job.require_open()
        ranks = self._group.ranks
        source, target = (
            ranks[self._group.checked_rank(source, "src")],
            ranks[self._group.checked_rank(target, "dst")],
        )
        if source == target:
            raise ArgumentError(f"rank {source} cannot send to itself")
        stream = self._job.runner.stream(self._stream_id(source, target, tag), history=16)
        self._job.health.scopes[stream] = Scope(
            [source, target],
            f" from rank {source} to rank {target} with tag {tag}",
            self._timeout,
        )
        return self._pair(source, target), stream

    def next_sender(self, tag: Tag) -> int:
        """Wait until some rank has a message with this tag for us. Hold `probing[tag]`."""
        job, runner = self._job, self._job.runner
        job.require_open()
        others = sorted(rank for rank in self._group.ranks if rank != job.rank)
        if not others:
            raise ArgumentError("there is no other rank to receive from")
        job.connect(others)
        streams = [self._stream_id(other, job.rank, tag) for other in others]
        wanted = np.array([(s, runner.called.get(s, 0)) for s in streams], np.int64)
        call, sender = (
            probe_of({rank: runner.peers[rank] for rank in others}),
            np.zeros(1, np.int64),
        )
        call.signature.fingerprint = fingerprint("message", "uint8", "sum", 0, False, "probe")
        stream = runner.stream(stream_id(self._identity, job.rank, tag), history=1)
        label = f" from any rank to rank {job.rank} with tag {tag}"
        job.health.scopes[stream] = Scope([job.rank], label, self._timeout)
        runner.run(stream, call, wanted.ctypes.data, sender.ctypes.data, 0, (wanted, sender))
        return self._group.ranks.index(int(sender[0]))

    def _stream_id(self, source: int, target: int, tag: Tag) -> int:
        return stream_id(self._identity, source, target, tag)
