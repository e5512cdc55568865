"""Runs a communicator's searches: it times their operations, and has the ranks agree on the times.

Settings change only at a point that all ranks are known to wait at: after a call that all made
blocking, or at the end of a step of the DDP hook. An operation's messages say how each rank called
it, so finding that out costs nothing.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from bpcm.background import contained, in_background
from bpcm.daemon import protocol
from bpcm.engine.calls import CLAIM_BYTES
from bpcm.engine.layout import Call, Manner, Stream
from bpcm.engine.streams import Retention
from bpcm.engine.work import EngineWork, Timing, timing_of
from bpcm.errors import ConfigError
from bpcm.job.group import Group, Request
from bpcm.job.ids import stream_id
from bpcm.job.scope import Scope
from bpcm.plan.collectives import COLLECTIVES
from bpcm.plan.cost import Workload
from bpcm.tuning.choice import Tuned, default_pipeline, offers
from bpcm.tuning.search import search
from bpcm.tuning.space import Evidence, Space
from bpcm_transport.native.float_mode import default_float_mode

MOST_SEARCHES = 256


class Tuner:
    def __init__(self, group: Group, tuned: Stream) -> None:
        self._group, self._job, streams = group, group.job, group.job.runner.streams
        if streams.retention(tuned) is Retention.FOREVER:
            self._job.tuners[tuned.id] = self
        self._stream = streams.open(stream_id(tuned.id, "tuning"), 4, Retention.RECENT)
        timeout = self._job.health.scope(tuned).timeout
        self._job.health.scopes[self._stream] = Scope(
            list(group.ranks), ", to agree on tuning", timeout
        )
        self._searches: OrderedDict[Request, _Search] = OrderedDict()
        #: The hook's operations of this step.
        self.in_step: list[tuple[Request, EngineWork]] = []

    def call_for(self, request: Request) -> Call:
        if request not in self._searches:
            self._searches[request] = _Search(self._group, request)
            if len(self._searches) > MOST_SEARCHES:
                self._searches.popitem(last=False)
        self._searches.move_to_end(request)
        return self._group.call(*request, self._searches[request].turn.settings)

    def settings(self) -> dict[Request, tuple[Tuned, bool]]:
        """What each operation runs with now, and whether its search has settled."""
        return {
            key: (s.turn.settings, s.turn.steps > 1 and s.settled)
            for key, s in self._searches.items()
        }

    def end_step(self) -> None:
        works, self.in_step = self.in_step, []
        for _, work in works:
            work.wait()
        self.note([(request, timing_of(work.operation)) for request, work in works], Manner.IN_STEP)

    def note(self, timings: Sequence[tuple[Request, Timing]], manner: Manner) -> None:
        """Of operations that have finished. Their searches all take a step."""
        times: defaultdict[_Search, list[int]] = defaultdict(list)
        for request, (nanoseconds, manners) in timings:
            if manners != manner:
                return
            if request in self._searches:
                times[self._searches[request]].append(nanoseconds)
        due = [each for each in times if each.count_step()]
        if not due:
            return
        slowest = self._job.network.slowest_rail()[1] if self._job.network else 1
        # The rank that came last has not waited for any other, so the least time is the true one.
        figures = np.array([-slowest, *(sum(times[s]) / len(times[s]) / 1e9 for s in due)])
        call = self._group.call("allreduce", figures.nbytes, "float64", "min", 0, None)
        address = figures.ctypes.data
        self._job.runner.run(self._stream, call, address, address, 0, figures, 0)
        for each, seconds in zip(due, figures[1:].tolist(), strict=True):
            each.advance(Evidence(max(seconds, 1e-9), -figures[0]))


class _Search:
    """Every rank must take the same turns, whatever its threads' floating-point mode."""

    @default_float_mode()
    def __init__(self, group: Group, request: Request) -> None:
        self._group, self._nbytes = group, request.nbytes
        space, start = _space_of(group, request)
        sizes = sorted(map(len, group.layout.nodes))
        self._key = (
            f"{request.name} of 2^{round(4 * math.log2(request.nbytes)) / 4} bytes, "
            f"{'host' if request.ordinal is None else 'GPU'}, codec {request.codec}, "
            f"{group.size} ranks on {len(sizes)} nodes of {sizes[0]} to {sizes[-1]}, "
            f"{len(space.algorithms)} algorithms"
        )
        usual = None
        if known := group.job.tuned.get(self._key):
            earlier = Tuned(known.algorithm, known.segment, known.window, known.rails)
            if space.admits(earlier):
                start, usual = earlier, known.seconds_per_byte * request.nbytes
        self.settled, self._steps = usual is not None, 0
        self._turns = search(space, start, usual, self._store)
        self.turn = next(self._turns)

    def count_step(self) -> bool:
        """Whether it is to be measured."""
        self._steps += 1
        return self._steps >= self.turn.steps

    @default_float_mode()
    def advance(self, evidence: Evidence) -> None:
        self.turn, self._steps = self._turns.send(evidence), 0

    def _store(self, best: Tuned, seconds: float) -> None:
        assert best.segment
        assert best.window
        self.settled, job = True, self._group.job
        found = protocol.Tuning(
            best.algorithm, best.segment, best.window, best.rails, seconds / self._nbytes
        )

        def tell_daemon() -> None:
            with suppress(ConfigError):  # an older one
                job.daemon.ask(protocol.KeepTuning(job.topology, self._key, found), protocol.Done)

        if job.daemon.present and self._group.local_ranks[0] == self._group.rank:
            errands = job.health.errands
            errands[:] = [errand for errand in errands if errand.is_alive()]
            with contained("keeping what the tuner has found"):
                errands.append(in_background("keep", tell_daemon))


def _space_of(group: Group, request: Request) -> tuple[Space, Tuned]:
    """What a search may try, and where it starts. All ranks must come to the same."""
    collective, (choice, on_gpu) = COLLECTIVES[request.name], group.choice_for(request)
    rounds = "float" in request.dtype or "complex" in request.dtype
    any_order = (
        not (collective.reduces and rounds) or group.size == 2 or request.op in ("min", "max")
    )
    names: list[str] = []
    if "algorithm" not in choice.sources and (
        group.job.config.tune == "all" or (any_order and not choice.codec)
    ):
        estimates = offers(collective, group.layout, request.nbytes, bool(choice.codec))
        names = [each.name for seconds, each in estimates[:4] if seconds < 1.5 * estimates[0][0]]
    # Every peer may need a stage, or have two segments held.
    most = max(CLAIM_BYTES // group.size, choice.segment)
    space = Space(
        Workload(group.layout, request.nbytes),
        request.nbytes * collective.most_blocks(group.size),
        tuple(names),
        0 if "segment" in choice.sources else most,
        group.job.has_near_rails,
    )
    # Not a rule's window, which may be this rank's alone.
    window = default_pipeline(collective, group.layout, on_gpu, group.job.has_one_rail)[1]
    rails = "near" if group.job.has_near_rails else "all"
    return space, Tuned(next(iter(names), None), choice.segment, window, rails)
