"""Some of a job's ranks, with the calls that have been prepared for them."""

import functools
import operator
from collections.abc import Sequence

from bpcm.engine.calls import Geometry, lay_out
from bpcm.engine.layout import Call
from bpcm.errors import ArgumentError
from bpcm.job.fingerprint import fingerprint
from bpcm.job.job import Job
from bpcm.kernels.dtypes import require_op
from bpcm.kernels.reductions import kernel
from bpcm.plan.collectives import COLLECTIVES, Blocks
from bpcm.plan.compiler import Plan, compile_plan, widest_step
from bpcm.plan.cost import Workload
from bpcm.plan.program import Layout, Program
from bpcm.plan.registry import Algorithm, estimates

#: Segment size and slices in flight. Within a node they should fit the cache; between nodes they
#: must cover the rails' queues.
LOCAL_PIPELINE = 128 * 1024, 8
NETWORK_PIPELINE = 256 * 1024, 32


class Group:
    def __init__(self, job: Job, ranks: Sequence[int], stream: int) -> None:
        self.job, self.ranks = job, ranks
        self.rank, self.size = ranks.index(job.rank), len(ranks)
        self.layout = Layout.of([job.layout.node_of[rank] for rank in ranks])
        self.stream = job.runner.stream(stream).address
        #: The call for (collective, bytes of a block, dtype, op, root).
        self.call = functools.lru_cache(1024)(self._prepare)
        self._program = functools.lru_cache(64)(self._record)
        self._plan = functools.lru_cache(64)(compile_plan)
        job.on_end.append(self.call.cache_clear)

    def _record(self, algorithm: Algorithm, root: int) -> tuple[Program, int]:
        program = algorithm.record(self.rank, self.layout, root)
        return program, widest_step(program)

    def _prepare(self, name: str, nbytes: int, dtype: str, op: str, root: int) -> Call:
        self.job.require_open()
        collective, root = COLLECTIVES[name], self.checked_rank(root, "root")
        if collective.reduces:
            require_op(op, dtype)
        algorithm = estimates(name, Workload(self.layout, nbytes))[0][1]
        segment, window = LOCAL_PIPELINE if len(self.layout.nodes) == 1 else NETWORK_PIPELINE
        program, widest = self._program(algorithm, root)
        geometry = Geometry(nbytes, program.units, segment)
        plan: Plan = self._plan(program, geometry.widest(widest))

        self.job.connect({self.ranks[a.peer] for a in program.actions if a.peer is not None})
        blocks = 1 if {collective.input, collective.output} <= {None, Blocks.ONE} else self.size
        peers = self.job.runner.peers
        call = lay_out(plan, geometry, blocks, window, lambda rank: peers[self.ranks[rank]])
        method = f"{algorithm.name} {geometry}"
        call.signature.fingerprint = fingerprint(name, dtype, op, root, method)
        call.signature.nbytes, call.ranks = nbytes, self.size
        call.input_bytes, call.output_bytes = (
            program.input.stop * nbytes,
            program.output.stop * nbytes,
        )
        call.kernel = kernel(dtype, op) if collective.reduces and nbytes and self.size > 1 else 0
        return call

    def checked_rank(self, rank: int, role: str) -> int:
        if not hasattr(rank, "__index__") or not 0 <= operator.index(rank) < self.size:
            raise ArgumentError(f"{role}={rank!r} is not one of the ranks 0 to {self.size - 1}")
        return operator.index(rank)
