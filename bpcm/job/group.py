"""Some of a job's ranks, with the calls that have been prepared for them."""

import functools
import hashlib
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

from bpcm.engine.calls import Geometry, Setting, lay_out
from bpcm.engine.layout import SLAB_PAGE, Call, Way
from bpcm.errors import ArgumentError, ConfigError
from bpcm.job.fingerprint import fingerprint
from bpcm.kernels.dtypes import require_op
from bpcm.kernels.reductions import kernel
from bpcm.plan.checker import vet
from bpcm.plan.collectives import COLLECTIVES
from bpcm.plan.compiler import compile_plan, widest_step
from bpcm.plan.program import Layout, Program
from bpcm.plan.registry import Algorithm
from bpcm.tuning.choice import choose

if TYPE_CHECKING:
    from bpcm.job.devices import Devices
    from bpcm.job.job import Job


def stream_id(*name: object) -> int:
    """Every rank that names a stream alike gets the same id."""
    return int.from_bytes(hashlib.blake2b(repr(name).encode(), digest_size=8).digest(), signed=True)


class Group:
    def __init__(self, job: "Job", devices: "Devices", ranks: Sequence[int]) -> None:
        self.job, self.devices, self.ranks = job, devices, ranks
        self.rank, self.size = ranks.index(job.rank), len(ranks)
        self.layout = Layout.of([job.layout.node_of[rank] for rank in ranks])
        #: The call for (collective, bytes of a block, dtype, op, root, GPU ordinal or None).
        self.call = functools.lru_cache(1024)(self.prepare)
        self._program = functools.lru_cache(64)(self._record)
        self._plan = functools.lru_cache(64)(compile_plan)
        job.groups.add(self)

    def checked_rank(self, rank: int, role: str) -> int:
        if not hasattr(rank, "__index__") or not 0 <= operator.index(rank) < self.size:
            raise ArgumentError(f"{role}={rank!r} is not one of the ranks 0 to {self.size - 1}")
        return operator.index(rank)

    def prepare(
        self,
        name: str,
        nbytes: int,
        dtype: str,
        op: str,
        root: int,
        ordinal: int | None,
        way: Way | None = None,
    ) -> Call:
        """`way` overrides how data in GPU memory gets to every peer."""
        job, on_gpu = self.job, ordinal is not None
        job.require_open()
        collective, root = COLLECTIVES[name], self.checked_rank(root, "root")
        if collective.reduces:
            require_op(op, dtype)
        gpu = None if ordinal is None else self.devices.gpu(ordinal)
        largest, mirror = nbytes * collective.most_blocks(self.size), None
        if way is None and largest < job.config.gpu_paths_from:
            gpu, mirror = None, gpu
        choice = choose(job.config.rule, collective, self.layout, nbytes, bool(gpu))
        program, widest = self._program(choice.algorithm, root)
        geometry = Geometry(nbytes, program.units, choice.segment)

        partners = {a.peer: self.ranks[a.peer] for a in program.actions if a.peer is not None}
        job.connect(partners.values())
        peers = {rank: job.runner.peers[peer] for rank, peer in partners.items()}
        ways = None
        if gpu:
            # A send must not wait for its receiver, so it makes do until the best way is known.
            known = (
                {} if way is not None else self.devices.ways(partners.values(), name != "message")
            )
            ways = {rank: known.get(peer, way or Way.STAGED) for rank, peer in partners.items()}
        setting = Setting(collective.most_blocks(self.size), choice.window, peers, ways)
        call = lay_out(self._plan(program, geometry.widest(widest)), geometry, setting)

        method = f"{choice.algorithm.name} {geometry}"
        call.signature.fingerprint = fingerprint(name, dtype, op, root, on_gpu, method)
        call.signature.nbytes, call.ranks, call.announces = nbytes, self.size, name == "message"
        call.input_bytes, call.output_bytes = (
            program.input.stop * nbytes,
            program.output.stop * nbytes,
        )
        if choice.rails and job.network:
            call.shunned_rails = job.network.rails_other_than(choice.rails)
        if collective.reduces and nbytes and self.size > 1:
            call.kernel = gpu.kernel(dtype, op) if gpu else kernel(dtype, op)
        if mirror:
            call.mirror = mirror.state
        if gpu:
            call.device, slab, pinned = gpu.state, gpu.state.slab, gpu.state.pinned
            if (
                call.scratch_bytes > slab.pages * SLAB_PAGE
                or call.pinned_bytes > pinned.pages * SLAB_PAGE
            ):
                raise ConfigError(
                    f"{choice.algorithm} needs a segment below {choice.segment} bytes on a GPU"
                )
        return call

    def _record(self, algorithm: Algorithm, root: int) -> tuple[Program, int]:
        if not algorithm.is_built_in:
            vet(algorithm, self.layout, root)
        program = algorithm.record(self.rank, self.layout, root)
        return program, widest_step(program)
