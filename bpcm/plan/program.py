"""The interface that algorithms are written against. Its calls only record one rank's actions."""

import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from bpcm.errors import ConfigError
from bpcm.plan.collectives import Collective

INPUT, OUTPUT, FIRST_SCRATCH = range(3)


@dataclass(frozen=True, eq=False)
class Layout:
    """Which ranks of a communicator share a node."""

    #: The node of each rank. Nodes are numbered in the order of their lowest ranks.
    node_of: tuple[int, ...]

    @classmethod
    def of(cls, places: Sequence[object]) -> "Layout":
        numbers: dict[object, int] = {}
        return cls(tuple(numbers.setdefault(place, len(numbers)) for place in places))

    @property
    def size(self) -> int:
        return len(self.node_of)

    @cached_property
    def nodes(self) -> tuple[tuple[int, ...], ...]:
        """The ranks of each node."""
        nodes: list[list[int]] = [[] for _ in range(max(self.node_of) + 1)]
        for rank, node in enumerate(self.node_of):
            nodes[node].append(rank)
        return tuple(map(tuple, nodes))


class Chunk:
    """A part of a buffer: from `start / scale` to `stop / scale`, counted in blocks."""

    __slots__ = ("buffer", "program", "scale", "start", "stop")

    def __init__(self, program: "Program", buffer: int, start: int, stop: int, scale: int) -> None:
        self.program, self.buffer = program, buffer
        self.start, self.stop, self.scale = start, stop, scale

    def split(self, parts: int) -> "Parts":
        """Splits into equal parts. The finest split must be the same on every rank."""
        if parts < 1:
            raise ConfigError(f"a chunk cannot be split into {parts} parts")
        start, width, scale = self.start * parts, self.stop - self.start, self.scale * parts
        common = math.gcd(start, width, scale)
        self.program.units = math.lcm(self.program.units, scale // common)
        return Parts(self, parts, start // common, width // common, scale // common)

    def in_units(self) -> tuple[int, int]:
        """Returns the first unit and the width. Later splits change the program's unit."""
        units = self.program.units
        return self.start * units // self.scale, (self.stop - self.start) * units // self.scale


class Parts:
    """The parts of a chunk. `parts[i]` is one of them and `parts[i:j]` is several as one chunk."""

    def __init__(self, whole: Chunk, count: int, start: int, width: int, scale: int) -> None:
        self._whole, self._indices = whole, range(count)
        self._start, self._width, self._scale = start, width, scale

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int | slice) -> Chunk:
        chosen = self._indices[index]
        if isinstance(chosen, int):
            first, count = chosen, 1
        elif chosen and chosen.step == 1:
            first, count = chosen.start, len(chosen)
        else:
            raise ConfigError(f"{index} does not select adjacent parts out of {len(self)}")
        start = self._start + first * self._width
        whole = self._whole
        return Chunk(whole.program, whole.buffer, start, start + count * self._width, self._scale)


Operand = Chunk | None


class Action(NamedTuple):
    """`out = left (op) right`. A send has only `right`; a receive gets `right` from the peer."""

    name: str
    peer: int | None
    out: Operand
    left: Operand
    right: Operand
    line: tuple[str, int]

    @property
    def place(self) -> str:
        """The source line of the algorithm that recorded this action."""
        return f"{os.path.basename(self.line[0])} line {self.line[1]}"


class Program:
    """One rank's view of one collective.

    A step runs once the earlier steps that touch its chunks are done. Messages from one rank to
    another are received in the order sent.
    """

    def __init__(self, collective: Collective, rank: int, layout: Layout, root: int = 0) -> None:
        self.collective, self.layout = collective, layout
        self.rank, self.size, self.root = rank, layout.size, root
        #: The ranks of each node.
        self.nodes = layout.nodes
        #: The ranks of this rank's node.
        self.local_ranks = layout.nodes[layout.node_of[rank]]
        self.actions: list[Action] = []
        #: Units in a block. Every chunk starts and ends on a unit boundary.
        self.units = 1
        #: For each scratch buffer, the chunk whose size and alignment it has.
        self.scratches: list[Chunk] = []
        at_root = rank == root
        self.output = Chunk(self, OUTPUT, 0, collective.output.count(self.size, at_root), 1)
        #: For a collective that works in place, all three are the same.
        self.data = self.input = self.output
        if collective.input:
            self.input = Chunk(self, INPUT, 0, collective.input.count(self.size, at_root), 1)

    def ranks_from(self, first: int) -> list[int]:
        """Returns all ranks, starting at `first`, with the ranks of each node adjacent."""
        home = self.nodes[self.layout.node_of[first]]
        others = (rank for node in self.nodes if node is not home for rank in node)
        return [first, *(rank for rank in home if rank != first), *others]

    def scratch(self, like: Chunk) -> Chunk:
        """Temporary space of the same size and alignment as `like`."""
        self.scratches.append(like)
        buffer = FIRST_SCRATCH + len(self.scratches) - 1
        return Chunk(self, buffer, like.start, like.stop, like.scale)

    def send(self, peer: int, chunk: Chunk) -> None:
        self._record("send", self._checked(peer), None, None, chunk)

    def recv(self, peer: int, chunk: Chunk) -> None:
        self._record("recv", self._checked(peer), chunk, None, None)

    def recv_reduce(self, peer: int, chunk: Chunk, source: Chunk | None = None) -> None:
        """chunk = source (op) what the peer sends. `source` is `chunk` unless given."""
        self._record("recv_reduce", self._checked(peer), chunk, source or chunk, None)

    def copy(self, chunk: Chunk, other: Chunk) -> None:
        """chunk = other"""
        self._record("copy", None, chunk, None, other)

    def reduce(self, chunk: Chunk, other: Chunk, source: Chunk | None = None) -> None:
        """chunk = source (op) other. `source` is `chunk` unless given."""
        self._record("reduce", None, chunk, source or chunk, other)

    def _checked(self, peer: int) -> int:
        if peer == self.rank or not 0 <= peer < self.size:
            raise self._error(f"{peer} is not another of the {self.size} ranks")
        return peer

    def _record(
        self, name: str, peer: int | None, out: Operand, left: Operand, right: Operand
    ) -> None:
        if out and out.buffer == INPUT:
            raise self._error(f"{name} writes to the input, which is read-only")
        first = out or right
        assert first
        if first.start == first.stop:
            raise self._error(f"{name} uses a buffer that only the root has")
        for other in (left, right):
            if other and other is not first and not _same_shape(first, other):
                raise self._error(f"the chunks of {name} differ in size or in place in a block")
        caller = sys._getframe(2)
        line = caller.f_code.co_filename, caller.f_lineno
        self.actions.append(Action(name, peer, out, left, right, line))

    def _error(self, problem: str) -> ConfigError:
        return ConfigError(f"step {len(self.actions)} of rank {self.rank}: {problem}")


def _same_shape(a: Chunk, b: Chunk) -> bool:
    """Offsets in a block must match too: if it divides unevenly, its parts differ in bytes."""
    same_width = (a.stop - a.start) * b.scale == (b.stop - b.start) * a.scale
    return same_width and (a.start * b.scale - b.start * a.scale) % (a.scale * b.scale) == 0
