"""Makes operations on the same memory take effect in the order of their calls.

Every asynchronous operation is noted here with the bytes that it reads and writes, until it is
settled. A later one that shares bytes with it, where either writes them, is deferred: it is given
to the engine, and its temporaries are filled, only once the earlier one is settled. Operations that
must keep their order name a queue, and those behind a deferred one in its queue are deferred too.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence

from bpcm.engine.runner import Runner
from bpcm.engine.work import JointWork, Work
from bpcm.regions import Entry, Region, RegionIndex, covers

Launch = Callable[[], Work | None]


class Access:
    """`label` is what `unfinished` finds it by."""

    __slots__ = ("label", "queue", "reads", "was_deferred", "writes")

    def __init__(
        self, reads: Sequence[Region], writes: Sequence[Region], queue: Hashable, label: Hashable
    ) -> None:
        self.reads, self.writes, self.queue, self.label = reads, writes, queue, label
        self.was_deferred = False


class Ordering:
    def __init__(self, runner: Runner, supervised: Callable[[Launch], Work | None]) -> None:
        """`supervised` runs what has been deferred, and fails the job if that raises."""
        self._runner, self._supervised = runner, supervised
        #: Oldest first.
        self.pending: dict[Work, Access] = {}
        #: For each queue that has deferred operations: settled once the last has been launched.
        self.deferred: dict[Hashable, Work] = {}
        self.has_failed = False
        self._readers, self._writers = RegionIndex[Work](), RegionIndex[Work]()
        #: An operation that finishes before the next is called is never indexed.
        self._unindexed: dict[Work, Access] = {}
        self._entries: dict[Work, list[tuple[RegionIndex[Work], Entry[Work]]]] = {}
        self._lock = threading.Lock()

    def wait_for_turn(self, access: Access, after: Sequence[Work] = ()) -> None:
        """For a blocking operation, which need not be noted."""
        self._runner.reap()
        if earlier := [*after, *self._earlier(access)]:
            JointWork(earlier).wait()

    def start(self, access: Access, launch: Launch, after: Sequence[Work] = ()) -> Work:
        """Call `launch` now, or as soon as it is the operation's turn."""
        self._runner.reap()
        if self.pending and (earlier := [*after, *self._earlier(access)]):
            work, access.was_deferred = self._defer(access.queue, launch, earlier), True
        else:
            work = launch() or JointWork([])
        with self._lock:
            self.pending[work] = self._unindexed[work] = access
        work.when_settled(self._forget)
        return work

    def finish_with(self, work: Work, finish: Launch) -> Work:
        """`finish` runs once the work has succeeded, and counts as a part of it."""
        return JointWork([work], functools.partial(self._supervised, finish))

    def unfinished(self, label: Hashable) -> list[Work]:
        self._runner.reap()
        with self._lock:
            return [work for work, access in self.pending.items() if access.label == label]

    def _defer(self, queue: Hashable, launch: Launch, earlier: list[Work]) -> Work:
        launched: list[Work | None] = []
        launching = JointWork(earlier, lambda: launched.append(self._supervised(launch)))

        def leave_queue(_: Work) -> None:
            with self._lock:
                if self.deferred.get(queue) is launching:
                    del self.deferred[queue]

        if queue is not None:
            with self._lock:
                self.deferred[queue] = launching
            launching.when_settled(leave_queue)
        return JointWork([launching], launched.pop)

    def _earlier(self, access: Access) -> list[Work]:
        with self._lock:
            while self._unindexed:
                self._index(work := next(iter(self._unindexed)), self._unindexed.pop(work))
            found = []
            for region in access.reads:
                found += self._writers.overlapping(region)
            for region in access.writes:
                found += self._writers.overlapping(region) + self._readers.overlapping(region)
            last = self.deferred.get(access.queue)
        earlier = [entry[3] for entry in found if not entry[3].settled] if found else []
        return [last, *earlier] if last and not last.settled else earlier

    def _index(self, work: Work, access: Access) -> None:
        entries = self._entries[work] = []
        for region in access.writes:
            # Whoever would wait for what this one overwrites now waits for this one instead.
            for index in (self._readers, self._writers) if access.was_deferred else ():
                for entry in index.overlapping(region):
                    if covers(region, entry[2]):
                        index.discard(entry)
            entries.append((self._writers, self._writers.add(region, work)))
        for region in access.reads:
            entries.append((self._readers, self._readers.add(region, work)))

    def _forget(self, work: Work) -> None:
        with self._lock:
            self.has_failed |= work.error is not None
            del self.pending[work]
            self._unindexed.pop(work, None)
            for index, entry in self._entries.pop(work, ()):
                index.discard(entry)
