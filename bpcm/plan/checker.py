"""Proves an algorithm correct for one layout, by running all ranks' plans on symbolic values.

Sends are unbuffered: a send and its receive happen together or not at all. A step's result does not
depend on when it runs, so checking one interleaving of the steps checks them all.
"""

import functools
from collections import Counter, defaultdict, deque
from collections.abc import Iterator

from bpcm.errors import ConfigError
from bpcm.plan.collectives import Origin
from bpcm.plan.compiler import NONE, Row, compile_plan, widest_step
from bpcm.plan.program import INPUT, OUTPUT, Layout, Program
from bpcm.plan.registry import Algorithm

#: Checking needs every rank's plan, so a larger job checks a plug-in on its first ranks only.
MAX_CHECKED_RANKS = 32


class PlanError(ConfigError):
    """An algorithm is wrong."""


@functools.lru_cache(256)
def check_before_use(algorithm: Algorithm, layout: Layout, root: int) -> None:
    """Checks a third-party algorithm before its first use. Raises PlanError if it is wrong."""
    check(algorithm, first_ranks_of(layout), root % MAX_CHECKED_RANKS)


def first_ranks_of(layout: Layout) -> Layout:
    return Layout(layout.node_of[:MAX_CHECKED_RANKS])


def check(algorithm: Algorithm, layout: Layout, root: int = 0) -> None:
    programs = [algorithm.record(rank, layout, root) for rank in range(layout.size)]
    try:
        for program in programs:
            if program.units != programs[0].units:
                raise PlanError(
                    f"rank 0 splits a block into {programs[0].units} parts and rank {program.rank} "
                    f"into {program.units}; every rank must split equally finely"
                )
        # The engine runs a multi-unit step whole for small arrays, and unit by unit for large ones.
        for widest in sorted({1, max(map(widest_step, programs))}, reverse=True):
            _Run(programs, widest).prove()
    except PlanError as error:
        place = f"{layout.size} ranks" + f" on {len(layout.nodes)} nodes" * (len(layout.nodes) > 1)
        place += f" with root {root}" * algorithm.collective.rooted
        raise PlanError(f"{algorithm} is wrong on {place}: {error}") from None


class _Value:
    """An input block, or the reduction of two values. `weight` counts the input blocks in it.

    Equal expressions are one object. a + b equals b + a, as every op is bitwise commutative.
    """

    __slots__ = ("origin", "parts", "weight")

    def __init__(self, origin: Origin | None, parts: tuple["_Value", ...] = ()) -> None:
        self.origin, self.parts = origin, parts
        self.weight: int = sum(part.weight for part in parts) or 1

    def origins(self) -> Counter[Origin]:
        found: Counter[Origin] = Counter()
        pending = [self]
        while pending:
            value = pending.pop()
            pending += value.parts
            if value.origin:
                found[value.origin] += 1
        return found


class _Rank:
    def __init__(self, program: Program, widest: int) -> None:
        plan = compile_plan(program, widest)
        self.program, self.number = program, program.rank
        self.rows, self._needs = [Row(*row) for row in plan.rows.tolist()], plan.needs.tolist()
        self.done = [False] * len(self.rows)
        #: Each queue's steps run in order. Keys: ("send", peer), ("recv", peer), ("local", NONE).
        self.queues: defaultdict[tuple[str, int], deque[int]] = defaultdict(deque)
        for index, row in enumerate(self.rows):
            kind = "local" if row.peer == NONE else "send" if row.out_buffer == NONE else "recv"
            self.queues[kind, row.peer].append(index)
        self.memory: dict[tuple[int, int], _Value] = {}
        self.writers: dict[tuple[int, int], int] = {}

    def unmet(self, index: int) -> list[int]:
        """Returns the steps that this step depends on and that have not run yet."""
        start, end = self.rows[index - 1].needs_end if index else 0, self.rows[index].needs_end
        return [need for need in self._needs[start:end] if not self.done[need]]

    def name(self, index: int) -> str:
        number = self.rows[index].action
        action = self.program.actions[number]
        direction = "to" if action.name == "send" else "from"
        peer = "" if action.peer is None else f" {direction} rank {action.peer}"
        return f"step {number} of rank {self.number} ({action.name}{peer}, {action.place})"


class _Run:
    def __init__(self, programs: list[Program], widest: int) -> None:
        self._ranks = [_Rank(program, widest) for program in programs]
        self._units, self._collective = programs[0].units, programs[0].collective
        self._root, self._leaf = programs[0].root, functools.cache(_Value)
        self._sum = functools.cache(lambda a, b: _Value(None, (a, b)))
        self._origins = functools.cache(_Value.origins)

    def prove(self) -> None:
        self._require_pairs()
        runnable = deque(self._ranks)
        while runnable:
            runnable += self._advance(runnable.popleft())
        for rank in self._ranks:
            if not all(rank.done):
                raise PlanError(f"it deadlocks: {self._cycle(rank, rank.done.index(False))}")
        for rank in self._ranks:
            for unit in range(rank.program.output.stop * self._units):
                self._require_result(rank, unit)

    def _require_pairs(self) -> None:
        for rank in self._ranks:
            for (kind, peer), ours in rank.queues.items():
                if kind != "local" and len(ours) > (paired := len(self._partner(rank, kind, peer))):
                    verb = "receives" if kind == "send" else "sends"
                    step = rank.name(ours[paired])
                    raise PlanError(f"{step} has no partner: rank {peer} never {verb} it")

    def _partner(self, rank: _Rank, kind: str, peer: int) -> deque[int]:
        opposite = "recv" if kind == "send" else "send"
        return self._ranks[peer].queues.get((opposite, rank.number), deque())

    def _advance(self, rank: _Rank) -> Iterator[_Rank]:
        """Runs the rank's steps that are ready, and returns the ranks that this may unblock."""
        woken = set()
        for (kind, peer), queue in rank.queues.items():
            while queue and not rank.unmet(queue[0]):
                if kind == "local":
                    index = queue.popleft()
                    self._write(rank, index, self._read(rank, index, "right"))
                else:
                    other, theirs = self._ranks[peer], self._partner(rank, kind, peer)
                    if other.unmet(theirs[0]):
                        break
                    ends = [(rank, queue.popleft()), (other, theirs.popleft())]
                    self._transfer(*ends[kind == "recv"], *ends[kind == "send"])
                    woken.add(peer)
                woken.add(rank.number)
        return (self._ranks[number] for number in sorted(woken))

    def _transfer(self, sender: _Rank, send: int, receiver: _Rank, receive: int) -> None:
        ours, theirs = sender.rows[send], receiver.rows[receive]
        if ours.width != theirs.width or (ours.right_unit - theirs.out_unit) % self._units:
            raise PlanError(
                f"{sender.name(send)} meets {receiver.name(receive)}, "
                "but their chunks differ in size or place"
            )
        self._write(receiver, receive, self._read(sender, send, "right"))
        sender.done[send] = True

    def _read(self, rank: _Rank, index: int, operand: str) -> list[_Value]:
        row = rank.rows[index]
        buffer, first = getattr(row, f"{operand}_buffer"), getattr(row, f"{operand}_unit")
        values = [self._value_at(rank, buffer, unit) for unit in range(first, first + row.width)]
        known = [value for value in values if value]
        if len(known) < len(values):
            raise PlanError(f"{rank.name(index)} reads a chunk that nothing has written")
        if len({value.weight for value in known}) > 1:
            raise PlanError(
                f"{rank.name(index)} reads parts with different numbers of contributions, "
                "which cannot be averaged as one"
            )
        return known

    def _value_at(self, rank: _Rank, buffer: int, unit: int) -> _Value | None:
        value = rank.memory.get((buffer, unit))
        if not value and buffer == (INPUT if self._collective.input else OUTPUT):
            return self._leaf((rank.number, unit // self._units))
        return value

    def _write(self, rank: _Rank, index: int, values: list[_Value]) -> None:
        row = rank.rows[index]
        if row.left_buffer != NONE:
            pairs = zip(self._read(rank, index, "left"), values, strict=True)
            values = [self._sum(*sorted(pair, key=id)) for pair in pairs]
            self._require_no_repeat(rank, index, values[0])
        for unit, value in enumerate(values, row.out_unit):
            rank.memory[row.out_buffer, unit], rank.writers[row.out_buffer, unit] = value, index
        rank.done[index] = True

    def _require_no_repeat(self, rank: _Rank, index: int, value: _Value) -> None:
        if self._collective.name == "barrier":
            return
        if not self._collective.reduces:
            raise PlanError(f"{rank.name(index)} reduces, but {self._collective.name} has no op")
        (origin, _), times = value.origins().most_common(1)[0]
        if times > 1:
            raise PlanError(f"{rank.name(index)} counts the contribution of rank {origin} twice")

    def _cycle(self, rank: _Rank, index: int) -> str:
        """Follows what a blocked step waits for, and describes the cycle that this leads to."""
        trail: list[tuple[_Rank, int]] = []
        while (rank, index) not in trail:
            trail.append((rank, index))
            (kind, peer), queue = next(item for item in rank.queues.items() if index in item[1])
            if unmet := rank.unmet(index) or [queue[0]] * (queue[0] != index):
                index = unmet[0]
            else:
                rank, index = self._ranks[peer], self._partner(rank, kind, peer)[0]
        cycle = [*trail[trail.index((rank, index)) :], (rank, index)]
        names = [each.name(step) for each, step in cycle]
        return " waits for ".join(names if len(names) < 8 else [*names[:5], "... which", names[-1]])

    def _require_result(self, rank: _Rank, unit: int) -> None:
        value, writer = self._value_at(rank, OUTPUT, unit), rank.writers.get((OUTPUT, unit))

        def error(problem: str) -> PlanError:
            cause = "no step writes it"
            if writer is not None:
                cause = f"it is last written by {rank.name(writer)}"
            return PlanError(f"part {unit} of the output of rank {rank.number} {problem}; {cause}")

        size, collective = len(self._ranks), self._collective
        wanted = set(collective.origins(rank.number, unit // self._units, size, self._root))
        got = set(self._origins(value)) if value else set()
        if wanted != got:
            verb = "lacks" if wanted - got else "should not have"
            origin, block = min(wanted - got or got - wanted)
            what = f"block {block}" if block else "the contribution"
            raise error(f"{verb} {what} of rank {origin}")
        at_rank_0 = self._value_at(self._ranks[0], OUTPUT, unit)
        if collective.name == "allreduce" and value is not at_rank_0:
            raise error("is added up in another order than rank 0's, so their bits can differ")
