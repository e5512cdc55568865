"""Draws single steps: the operation, its sizes, and where each rank's arrays lie."""

from collections import defaultdict, deque

import numpy as np

from tests.random_programs.program import POOL_BYTES, POOLS_OF, Form, Step, Transfer, View

KIB, MIB = 2**10, 2**20
_INTEGER_OPS = ["sum"] * 6 + ["bxor", "bxor", "prod", "min", "max", "band", "bor", "avg"]
_FLOAT_OPS = ["sum", "sum", "min", "max"]


class NoRoom(Exception):
    """The step's arrays did not fit beside each other."""


class Steps:
    def __init__(self, rng, groups, interface, features):
        self._rng, self._groups, self._interface, self._features = rng, groups, interface, features
        #: By world rank. New arrays are put on or near these, or few would ever overlap.
        self._recent = defaultdict(lambda: deque(maxlen=3))
        self._dtype = "int32"
        self._forms = [f for f in interface.FORMS if "lists" in features or f == Form(f.name)]

    def barrier(self, number, group):
        return self._begin(number, Form("barrier"), group)

    def collective(self, number, group, large=False):
        step = self._begin(number, self._rng.choice(self._forms), group)
        if "reduce" in step.form.name:
            ops = _FLOAT_OPS if self._dtype == "float32" else _INTEGER_OPS
            step.op = self._rng.choice([op for op in ops if op not in self._interface.LACKS])
            if self._dtype == "float32" and self._sometimes("premul", 0.35):
                step.op = "premul"
        transfer = self._in_place if step.form.is_in_place else self._blocks
        for _ in range(self._rng.randint(2, 3) if step.form.coalesced else 1):
            step.transfers.append(transfer(step, large))
        return step

    def messages(self, number, group):
        rng, step = self._rng, self._begin(number, Form("messages"), group)
        ranks, count = range(len(step.members)), self._count()
        pairs = [(s, t) for s in ranks for t in ranks if s != t or "self_sends" in self._features]
        if not pairs:
            raise NoRoom
        for _ in range(rng.choice([1, 1, 2, 3, 5])):
            source, target = rng.choice(pairs)
            count = count if rng.random() < 0.6 else self._count()
            # No other rank sends with this tag, so a wildcard has one right outcome.
            own_tag = 100 + source
            tag = rng.choice([0, 0, 1, own_tag, own_tag])
            wildcard = tag == own_tag and self._sometimes("wildcards", 0.6)
            self._message(step, count, source=source, target=target, tag=tag, wildcard=wildcard)
        return step

    def race(self, number, group):
        step, count = self._begin(number, Form("race"), group), self._count()
        if len(step.members) < 3:
            raise NoRoom
        for source in range(len(step.members)):
            if source != step.root:
                ends = {"source": source, "target": step.root}
                self._message(step, count, **ends, tag=1000 + number, wildcard=True)
        return step

    def _begin(self, number, form, group):
        if self._rng.random() < 0.3:
            self._dtype = self._rng.choice([*POOLS_OF, "float32"])
        #: By world rank: the arrays of this step so far, each with whether it is written.
        self._taken = defaultdict(list)
        members = self._groups[group]
        return Step(number, form, group, members, root=self._rng.randrange(len(members)))

    def _message(self, step, count, **envelope):
        message = Transfer([[] for _ in step.members], [[] for _ in step.members], **envelope)
        source, target = message.source, message.target
        message.ins[source].append(self._place(step.members[source], count, writes=False))
        message.outs[target].append(self._place(step.members[target], count, writes=True))
        step.transfers.append(message)

    def _in_place(self, step, large):
        count, transfer = self._count(large, most=4 * MIB), Transfer([], [])
        for me, rank in enumerate(step.members):
            at_root = me == step.root
            cases = {"reduce": (True, at_root), "broadcast": (at_root, not at_root)}
            reads, writes = cases.get(step.form.name, (True, True))
            view = self._place(rank, count, writes)
            transfer.ins.append([view] * reads)
            transfer.outs.append([view] * writes)
        return transfer

    def _blocks(self, step, large):
        form, size, even = step.form, len(step.members), self._count(large)
        counts = [
            [self._rng.choice([even, self._count()]) if form.uneven else even for _ in range(size)]
            for _ in range(size)
        ]
        transfer = Transfer([], [], counts if form.name == "alltoall" else None)
        for me, rank in enumerate(step.members):
            own, everyones = [counts[0][me]], counts[0]
            if form.name == "alltoall":
                own, everyones = [row[me] for row in counts], counts[me]
            elif form.name in ("gather", "scatter") and me != step.root:
                everyones = []
            if not form.listed:
                own, everyones = [sum(own)], [sum(everyones)] if everyones else []
            gathers = form.name.endswith("gather")
            may_alias = everyones and not (form.name == "alltoall" and form.listed)
            aliased = may_alias and self._sometimes("aliasing", 0.5)
            wide = [self._place(rank, count, gathers or aliased) for count in everyones]
            if aliased:
                narrow = [self._alias(form, rank, me, wide, own[0])]
            else:
                narrow = [self._place(rank, count, not gathers) for count in own]
            transfer.ins.append(narrow if gathers else wide)
            transfer.outs.append(wide if gathers else narrow)
        return transfer

    def _alias(self, form, rank, me, wide, count):
        """The rank's own block; or, of a flat array, anything that overlaps it."""
        if form.listed:
            return wide[me]
        if form.name != "alltoall" and self._rng.random() < 0.6:
            self._recent[rank].append(own := wide[0].part(me * count, count))
            return own
        return self._place(rank, count, writes=True, over=wide[0])

    def _count(self, large=False, most=MIB + 256 * KIB):
        """Sizes crowd round the limits at which BPCM changes its method."""
        ranges = [(0, 0), (1, 64), (64, 8 * KIB), (64 * KIB - 16, 64 * KIB + 16)]
        ranges += [(8 * KIB, 64 * KIB), (64 * KIB, 400 * KIB), (MIB, most)]
        span = ranges[-1] if large else self._rng.choices(ranges, [1, 6, 9, 4, 4, 6, 3])[0]
        return -(-self._rng.randint(*span) // np.dtype(self._dtype).itemsize)

    def _place(self, rank, count, writes, over=None):
        """A view that conflicts with no other of this step, except perhaps with `over`."""
        others = [v for v, written in self._taken[rank] if (writes or written) and v is not over]
        for attempt in range(20):
            recent = [view for view in self._recent[rank] if view.pool in POOLS_OF[self._dtype]]
            near = over or (self._rng.choice(recent) if recent and attempt < 6 else None)
            view = self._view(count, near if over or self._rng.random() < 0.85 else None)
            if view and not any(view.overlaps(other) for other in others):
                self._taken[rank].append((view, writes))
                self._recent[rank].append(view)
                return view
        raise NoRoom

    def _view(self, count, near):
        rng, itemsize = self._rng, np.dtype(self._dtype).itemsize
        pool, low = rng.choice(POOLS_OF[self._dtype]), rng.randrange(POOL_BYTES // itemsize)
        step = rng.choice([2, 2, 3]) if self._sometimes("strided", 0.25) else 1
        if near:
            scale = np.dtype(near.dtype).itemsize / itemsize
            pool, low = near.pool, int(near.low * scale)
            span = int(near.count * abs(near.step) * scale)
            if abs(near.step) > 1 and rng.random() < 0.5:  # in its gaps
                low, step = low + rng.choice([-1, 1]), abs(near.step)
            else:  # at its start, anywhere across it, sharing just its end, or touching it
                low += rng.choice([0, 0, 0, rng.randint(-count * step, span), span - 1, span])
        highest = POOL_BYTES // itemsize - count * step
        step *= -1 if self._sometimes("reversed", 0.1) else 1
        low = min(max(low, 0), highest)
        return View(pool, self._dtype, low, count, step) if highest >= 0 else None

    def _sometimes(self, feature, chance):
        return feature in self._features and self._rng.random() < chance
