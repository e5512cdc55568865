"""Turns a program's actions into steps with dependencies. The result holds for any byte count.

Each block is cut into `units` equal units, the finest part that the algorithm uses.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bpcm.plan.program import Chunk, Program

Table = np.ndarray[Any, np.dtype[np.int64]]
NONE = -1


class Row(NamedTuple):
    """The columns of a plan. An operand that a step lacks has the buffer NONE."""

    action: int  # its index in the program
    peer: int
    width: int  # in units
    out_buffer: int
    out_unit: int
    left_buffer: int
    left_unit: int
    left_writer: int  # the step that last wrote it
    right_buffer: int
    right_unit: int
    right_writer: int
    needs_end: int  # it waits for needs[end of the step before : needs_end]


@dataclass(frozen=True)
class Plan:
    rows: Table
    needs: Table
    units: int
    #: First unit and width of each scratch buffer.
    scratches: list[tuple[int, int]]

    def column(self, name: str) -> Table:
        return self.rows[:, Row._fields.index(name)]


def widest_step(program: Program) -> int:
    """In units."""
    chunks = (action.out or action.right for action in program.actions)
    return max(((c.stop - c.start) * program.units // c.scale for c in chunks if c), default=1)


def compile_plan(program: Program, widest: int) -> Plan:
    """Actions on more than `widest` units become several steps."""
    units = program.units
    rows: list[tuple[int, ...]] = []
    needs: list[int] = []
    # By unit * buffers + buffer: the step that last wrote it, and those that have read it since.
    buffers = 2 + len(program.scratches)
    writers: dict[int, int] = {}
    readers: dict[int, list[int]] = {}

    def read(chunk: Chunk | None, skip: int, width: int, waits: set[int]) -> tuple[int, int, int]:
        if chunk is None:
            return NONE, 0, NONE
        unit = chunk.start * units // chunk.scale + skip
        first = unit * buffers + chunk.buffer
        for key in range(first, first + width * buffers, buffers):
            waits.add(writers.get(key, NONE))
            readers.setdefault(key, []).append(len(rows))
        return chunk.buffer, unit, writers.get(first, NONE)

    def write(chunk: Chunk | None, skip: int, width: int, waits: set[int]) -> tuple[int, int]:
        if chunk is None:
            return NONE, 0
        unit = chunk.start * units // chunk.scale + skip
        first = unit * buffers + chunk.buffer
        for key in range(first, first + width * buffers, buffers):
            waits.add(writers.get(key, NONE))
            waits.update(readers.pop(key, ()))
            writers[key] = len(rows)
        return chunk.buffer, unit

    for index, (_, peer, out, left, right, _) in enumerate(program.actions):
        shape = out or right
        assert shape
        total = (shape.stop - shape.start) * units // shape.scale
        for skip in range(0, total, widest):
            width = min(widest, total - skip)
            waits: set[int] = set()
            sources = read(left, skip, width, waits) + read(right, skip, width, waits)
            target = write(out, skip, width, waits)
            needs += waits - {NONE, len(rows)}
            rows.append(
                (index, NONE if peer is None else peer, width, *target, *sources, len(needs))
            )

    return Plan(
        np.array(rows, np.int64).reshape(len(rows), len(Row._fields)),
        np.array(needs, np.int64),
        units,
        [
            (like.start * units // like.scale, (like.stop - like.start) * units // like.scale)
            for like in program.scratches
        ],
    )
