"""Compiles a program's actions into a plan: steps with dependencies, valid for any array size.

Each block is cut into `units` equal units, the finest split that the algorithm uses. A step waits
for the last writer of each unit that it touches, and for the readers of those that it overwrites.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bpcm.plan.program import Operand, Program

Table = np.ndarray[Any, np.dtype[np.int64]]
#: An operand's buffer, its first unit, and the step that last wrote that unit.
_Place = tuple[int, int, int]
NONE = -1


class Row(NamedTuple):
    """One step, `out = left (op) right`. An operand that the step lacks has the buffer NONE."""

    action: int  # the index of the program's action that this step comes from
    peer: int
    width: int  # in units
    out_buffer: int
    out_unit: int
    left_buffer: int
    left_unit: int
    left_writer: int  # the step that last wrote this operand, or NONE
    right_buffer: int
    right_unit: int
    right_writer: int
    needs_end: int  # the step waits for the steps `needs[previous step's needs_end : needs_end]`


@dataclass(frozen=True)
class Plan:
    rows: Table
    needs: Table
    units: int
    #: The first unit and the width of each scratch buffer.
    scratches: list[tuple[int, int]]

    def column(self, name: str) -> Table:
        return self.rows[:, Row._fields.index(name)]


def widest_step(program: Program) -> int:
    """Returns the width, in units, of the program's largest chunk."""
    chunks = (action.out or action.right for action in program.actions)
    return max((chunk.in_units()[1] for chunk in chunks if chunk), default=1)


def compile_plan(program: Program, widest: int) -> Plan:
    """Actions on more than `widest` units become several steps."""
    rows: list[tuple[int, ...]] = []
    needs: list[int] = []
    # For each unit, keyed by `unit * buffers + buffer`: its last writer, and its readers since.
    buffers = 2 + len(program.scratches)
    writers: dict[int, int] = {}
    readers: dict[int, list[int]] = {}

    def use(chunk: Operand, skip: int, width: int, waits: set[int], writes: bool = False) -> _Place:
        if chunk is None:
            return NONE, 0, NONE
        unit = chunk.start * program.units // chunk.scale + skip
        first = unit * buffers + chunk.buffer
        for key in range(first, first + width * buffers, buffers):
            waits.add(writers.get(key, NONE))
            if writes:
                waits.update(readers.pop(key, ()))
                writers[key] = len(rows)
            else:
                readers.setdefault(key, []).append(len(rows))
        return chunk.buffer, unit, writers.get(first, NONE)

    for index, (_, peer, out, left, right, _) in enumerate(program.actions):
        shape = out or right
        assert shape
        total, peer = shape.in_units()[1], NONE if peer is None else peer
        for skip in range(0, total, widest):
            width = min(widest, total - skip)
            waits: set[int] = set()
            sources = use(left, skip, width, waits) + use(right, skip, width, waits)
            target = use(out, skip, width, waits, writes=True)[:2]
            needs += waits - {NONE, len(rows)}
            rows.append((index, peer, width, *target, *sources, len(needs)))

    table = np.array(rows, np.int64).reshape(len(rows), len(Row._fields))
    scratches = [like.in_units() for like in program.scratches]
    return Plan(table, np.array(needs, np.int64), program.units, scratches)
