"""Proves an algorithm right for one layout, by running all ranks' plans on symbols.

Sends are unbuffered: a send and its receive happen together or not at all. A step's result does not
depend on when it runs, so one schedule stands for all.
"""

import functools
from collections import Counter, defaultdict, deque
from collections.abc import Iterator

from bpcm.errors import ConfigError
from bpcm.plan.collectives import Collective, Origin
from bpcm.plan.compiler import NONE, Row, compile_plan, widest_step
from bpcm.plan.program import INPUT, OUTPUT, Layout, Program
from bpcm.plan.registry import Algorithm

#: Checking takes all ranks' plans, so a larger job checks a plug-in on its first ranks only.
MOST_RANKS_VETTED = 32


class PlanError(ConfigError):
    """An algorithm is wrong."""


@functools.lru_cache(256)
def vet(algorithm: Algorithm, layout: Layout, root: int) -> None:
    """Before an outside plug-in is first used."""
    check(algorithm, sample_of(layout), root % MOST_RANKS_VETTED)


def sample_of(layout: Layout) -> Layout:
    return Layout(layout.node_of[:MOST_RANKS_VETTED])


def check(algorithm: Algorithm, layout: Layout, root: int = 0) -> None:
    programs = [algorithm.record(rank, layout, root) for rank in range(layout.size)]
    try:
        for program in programs:
            if program.units != programs[0].units:
                raise PlanError(
                    f"rank 0 splits a block into {programs[0].units} parts and rank {program.rank} "
                    f"into {program.units}; every rank must split equally finely"
                )
        # A step on several units runs whole when they are small, and a unit at a time otherwise.
        for widest in sorted({1, max(map(widest_step, programs))}, reverse=True):
            _Run(programs, widest).prove(algorithm.collective, root)
    except PlanError as error:
        place = f"{layout.size} ranks" + f" on {len(layout.nodes)} nodes" * (len(layout.nodes) > 1)
        place += f" with root {root}" * algorithm.collective.rooted
        raise PlanError(f"{algorithm} is wrong on {place}: {error}") from None


class _Value:
    """Values that were computed alike are one object. Every op is commutative, to the bit."""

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
        #: Steps run in order within each: ("send", peer), ("recv", peer) and ("local", NONE).
        self.queues: defaultdict[tuple[str, int], deque[int]] = defaultdict(deque)
        for index, row in enumerate(self.rows):
            kind = "local" if row.peer == NONE else "send" if row.out_buffer == NONE else "recv"
            self.queues[kind, row.peer].append(index)
        self.memory: dict[tuple[int, int], _Value] = {}
        self.writers: dict[tuple[int, int], int] = {}

    def unmet(self, index: int) -> list[int]:
        first = self.rows[index - 1].needs_end if index else 0
        return [
            need for need in self._needs[first : self.rows[index].needs_end] if not self.done[need]
        ]

    def name(self, index: int) -> str:
        number = self.rows[index].action
        action = self.program.actions[number]
        peer = (
            ""
            if action.peer is None
            else f" {'to' if action.name == 'send' else 'from'} rank {action.peer}"
        )
        return f"step {number} of rank {self.number} ({action.name}{peer}, {action.place})"


class _Run:
    def __init__(self, programs: list[Program], widest: int) -> None:
        self._ranks = [_Rank(program, widest) for program in programs]
        self._units, self._collective = programs[0].units, programs[0].collective
        self._leaf = functools.cache(_Value)
        self._sum = functools.cache(lambda a, b: _Value(None, (a, b)))

    def prove(self, collective: Collective, root: int) -> None:
        self._require_pairs()
        agenda = deque(self._ranks)
        while agenda:
            agenda += self._advance(agenda.popleft())
        for rank in self._ranks:
            if not all(rank.done):
                raise PlanError(f"it deadlocks: {self._circle(rank, rank.done.index(False))}")
        self._require_results(collective, root)

    def _require_pairs(self) -> None:
        for rank in self._ranks:
            for (kind, peer), ours in list(rank.queues.items()):
                if kind != "local":
                    theirs = self._partner(rank, kind, peer)
                    if len(ours) > len(theirs):
                        lack = "receives" if kind == "send" else "sends"
                        raise PlanError(
                            f"{rank.name(ours[len(theirs)])} has no partner: "
                            f"rank {peer} never {lack} it"
                        )

    def _partner(self, rank: _Rank, kind: str, peer: int) -> deque[int]:
        return self._ranks[peer].queues.get(
            ("recv" if kind == "send" else "send", rank.number), deque()
        )

    def _advance(self, rank: _Rank) -> Iterator[_Rank]:
        """Run what it can, and yield the ranks that may now be able to go on."""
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
        given = buffer == (INPUT if self._collective.input else OUTPUT)
        return rank.memory.get((buffer, unit)) or (
            self._leaf((rank.number, unit // self._units)) if given else None
        )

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

    def _circle(self, rank: _Rank, index: int) -> str:
        trail: list[tuple[_Rank, int]] = []
        while (rank, index) not in trail:
            trail.append((rank, index))
            (kind, peer), queue = next(item for item in rank.queues.items() if index in item[1])
            if unmet := rank.unmet(index) or [queue[0]] * (queue[0] != index):
                index = unmet[0]
            else:
                rank, index = self._ranks[peer], self._partner(rank, kind, peer)[0]
        circle = [*trail[trail.index((rank, index)) :], (rank, index)]
        names = [each.name(step) for each, step in circle]
        return " waits for ".join(names if len(names) < 8 else [*names[:5], "... which", names[-1]])

    def _require_results(self, collective: Collective, root: int) -> None:
        origins = functools.cache(_Value.origins)
        for rank in self._ranks:
            for unit in range(rank.program.output.stop * self._units):
                value, writer = self._value_at(rank, OUTPUT, unit), rank.writers.get((OUTPUT, unit))
                history = (
                    "no step writes it"
                    if writer is None
                    else f"it is last written by {rank.name(writer)}"
                )
                part = f"part {unit} of the output of rank {rank.number}"
                wanted = set(
                    collective.origins(rank.number, unit // self._units, len(self._ranks), root)
                )
                got = set(origins(value)) if value else set()
                for problem, wrong in (("lacks", wanted - got), ("should not have", got - wanted)):
                    for origin, block in sorted(wrong)[:1]:
                        source = (
                            f"block {block} of rank {origin}"
                            if block
                            else f"the contribution of rank {origin}"
                        )
                        raise PlanError(f"{part} {problem} {source}; {history}")
                if collective.name == "allreduce" and value is not self._value_at(
                    self._ranks[0], OUTPUT, unit
                ):
                    raise PlanError(
                        f"{part} is added up in another order than rank 0's, "
                        f"so their bits can differ; {history}"
                    )
