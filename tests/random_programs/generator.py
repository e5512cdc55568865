"""Draws a program: a sequence of steps, and each rank's waits, reads and writes between them."""

import random
from collections import defaultdict

import numpy as np

from tests.random_programs.pending import Pending
from tests.random_programs.program import Check, Program, Sleep, Start, Wait, Write, fill, whole
from tests.random_programs.reference import Reference
from tests.random_programs.steps import NoRoom, Steps

STEPS = 100


def generate(seed, size, interface, features):
    return _Generator(seed, size, interface, set(features) - interface.LACKS).program()


class _Generator:
    def __init__(self, seed, size, interface, features):
        self._seed, self._features, self._rng = seed, features, random.Random(seed)
        self._ranks = range(size)
        self._modes = [m for m in ("wait", "wait", "poll", "callback") if m not in interface.LACKS]
        self._groups = [list(self._ranks)]
        if "subgroups" in features:
            order = list if "permuted" in features else sorted
            sizes = [size, max(size - 1, 2), self._rng.randint(1, size)]
            self._groups += [order(self._rng.sample(self._ranks, count)) for count in sizes]
        self._steps = Steps(self._rng, self._groups, interface, features)
        self._reference = Reference(seed, size)
        self._pending = [Pending(rank, "barriers" in features) for rank in self._ranks]
        self._actions = [[] for _ in self._ranks]
        self._count = 0

    def program(self):
        while self._count < STEPS:
            self._add_steps()
            for rank in self._ranks:
                self._wait_for_some(rank, chance=0.25)
        # The close gets something long to finish.
        self._add(self._steps.collective, 0, True)
        for rank in self._ranks if "unwaited" not in self._features else ():
            self._wait_for_some(rank, chance=1)
        shared = [self._rng.sample(range(3), self._rng.randint(1, 2)) for _ in self._ranks]
        last = [
            [Check(whole(pool), whole(pool).of(pools)) for pool in range(3)]
            for pools in self._reference.pools
        ]
        return Program(self._seed, self._groups, shared, self._actions, last)

    def _add_steps(self):
        rng, steps, features = self._rng, self._steps, self._features
        group = rng.choice([0, *range(len(self._groups))])
        weights = {steps.collective: 12, steps.barrier: 3}
        if "messages" in features:
            weights |= {steps.messages: 6, steps.race: "wildcards" in features}
        (draw,) = rng.choices(list(weights), list(weights.values()))
        if draw == steps.barrier and rng.random() < 0.5:
            # A barrier is most likely to overtake a long operation just before it.
            self._add(steps.collective, group, True, may_block=False)
        elif draw == steps.collective and rng.random() < 0.3:
            # The second finds the first still running, as its arrays tend to be on the first's.
            self._add(draw, group, may_block=False)
        self._add(draw, group)

    def _add(self, draw, *arguments, may_block=True):
        for _ in range(10):
            try:
                step = draw(self._count, *arguments)
            except NoRoom:
                continue
            if _are_useful(results := self._reference.results(step)):
                break
        else:
            return
        self._count += 1
        if self._rng.random() < 0.15:
            late = self._rng.choice(step.members)
            self._actions[late].append(Sleep(self._rng.uniform(0.001, 0.008)))
        for rank in step.members if "overlap" not in self._features else ():
            for use in step.uses(rank):
                while conflicts := self._pending[rank].conflicts(*use):
                    self._wait(rank, conflicts[-1].step.number, may_write=False)
        for array, values in results:
            array[:] = values
        for rank in step.members:
            self._start(rank, step, may_block)

    def _start(self, rank, step, may_block):
        rng, me, is_barrier = self._rng, step.members.index(rank), step.form.name == "barrier"
        blocks = may_block and rng.random() < (0.7 if is_barrier else 0.25)
        mode = "blocking" if blocks else rng.choice(self._modes)
        calls = [] if step.is_collective else self._calls(step, me, in_order=blocks)
        if not (calls or step.is_collective):
            return
        batched = not blocks and bool(calls) and rng.random() < 0.4
        self._actions[rank].append(Start(step, mode, calls, batched))
        self._pending[rank].start(step)
        # The receiver of a race puts what it got in order, before another step can use it.
        if blocks or (step.form.name == "race" and me == step.root):
            self._wait(rank, step.number)

    def _calls(self, step, me, in_order):
        """Calls that do not block may come in any order, except on one channel. The program then
        hangs if a call waits for an earlier one that it only interleaves or reads with."""
        calls = [
            (message, direction)
            for message in step.transfers
            for direction, end in (("send", message.source), ("recv", message.target))
            if end == me
        ]
        turn = defaultdict(self._rng.random)
        if not in_order:
            calls.sort(key=lambda call: turn[call[0].source, call[0].target, call[0].tag, call[1]])
        return calls

    def _wait_for_some(self, rank, chance):
        while (numbers := list(self._pending[rank].steps)) and self._rng.random() < chance:
            self._wait(rank, self._rng.choice(self._rng.choice([numbers, numbers[-3:]])))

    def _wait(self, rank, number, may_write=True):
        """Then reads and rewrites some of what that has freed, which shows an early completion."""
        pending, actions = self._pending[rank], self._actions[rank]
        pools = self._reference.pools[rank]
        actions.append(Wait(number))
        # The latest outputs come first, as they are the most likely to be stale.
        ended = sorted(pending.finish(number), key=lambda use: (not use.writes, -use.step.number))
        free = [view for view in dict.fromkeys(use.view for use in ended) if view.count]
        free = [view for view in free if not pending.conflicts(view)][:6]
        actions += [Check(view, view.of(pools).copy()) for view in free]
        for view in free if may_write else ():
            if self._rng.random() < 0.5:
                actions.append(write := Write(view, self._rng.getrandbits(32)))
                fill(view.of(pools), write.seed)


def _are_useful(results):
    """Floats must stay exact. And a stale read shows only if values vary, and change."""
    if any(new.dtype.kind == "f" and new.max(initial=0) >= 2**24 for _, new in results):
        return False
    samples = [
        (old[:: len(old) // 32], new[:: len(new) // 32]) for old, new in results if len(new) > 32
    ]
    varied = all(len(np.unique(new)) > 8 for _, new in samples)
    return varied and (not samples or any((old != new).any() for old, new in samples))
