"""Runs a program's calls on `bpcm.init()`, with NumPy arrays."""

import contextlib

import numpy as np

import bpcm
from tests.random_programs.program import POOL_BYTES, Form
from tests.random_programs.reference import first_pools

_FLAT = "allreduce reduce broadcast allgather reduce_scatter alltoall gather scatter"


class OnNumpy:
    FORMS = (*map(Form, _FLAT.split()), Form("alltoall", listed=True, uneven=True))
    LACKS = frozenset({"premul"})

    def __init__(self, rank, size):
        self._rank = rank

    @contextlib.contextmanager
    def job(self, program, timeout):
        shared = program.shared[self._rank]
        with bpcm.init(timeout=timeout) as world:
            self.pools = first_pools(
                program.seed,
                self._rank,
                lambda pool: (world if pool in shared else np).empty(POOL_BYTES, np.uint8),
            )
            self._comms = [world]
            for number, members in enumerate(program.groups[1:]):
                self._comms.append(self._subgroup(world, number, members))
            yield
            if program.seed % 2:
                world.close()

    def _subgroup(self, world, number, members):
        if self._rank not in members:
            return world.split(None) if number % 2 else None
        if number % 2:
            return world.split(0, key=members.index(self._rank))
        return world.subgroup(members, f"group {number}")

    def collective(self, step, async_op):
        comm, name = self._comms[step.group], step.form.name
        if name == "barrier":
            return [comm.barrier(async_op=async_op)]
        (transfer,) = step.transfers
        outs, ins = (
            [view.of(self.pools) for view in side[comm.rank]]
            for side in (transfer.outs, transfer.ins)
        )
        if step.form.listed:
            if step.number % 2:
                outs, ins = ([x if len(x) else None for x in side] for side in (outs, ins))
            return [comm.alltoallv(outs, ins, async_op=async_op)]
        options = {"op": step.op} if step.op else {}
        if step.form.has_root:
            options["root"] = step.root
        arrays = (outs or ins) if step.form.is_in_place else (outs or [None]) + (ins or [None])
        return [getattr(comm, name)(*arrays, **options, async_op=async_op)]

    def message(self, step, direction, view, peer, tag, async_op):
        call = getattr(self._comms[step.group], direction)
        return call(view.of(self.pools), peer, tag, async_op=async_op)

    def batch(self, step, calls):
        return [self.message(step, *call, async_op=True) for call in calls]

    def sender(self, handle):
        return handle.wait()
