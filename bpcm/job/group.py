"""Some of a job's ranks, with the calls that have been prepared for them."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from bpcm.cuda import kernels as gpu_kernels
from bpcm.cuda.gpu import Gpu
from bpcm.engine.calls import Geometry, Setting, lay_out
from bpcm.engine.layout import SLAB_PAGE, Call, Role, Way
from bpcm.errors import ArgumentError, ConfigError
from bpcm.job.fingerprint import fingerprint
from bpcm.kernels.coding import JOBS, codec_kernels
from bpcm.kernels.dtypes import require_op
from bpcm.kernels.reductions import kernel
from bpcm.plan.checker import vet
from bpcm.plan.codecs import Codec
from bpcm.plan.collectives import COLLECTIVES
from bpcm.plan.compiler import compile_plan, widest_step
from bpcm.plan.program import Layout, Program
from bpcm.plan.registry import Algorithm
from bpcm.tuning.choice import Choice, Tuned, choose, require_codec
from bpcm.tuning.space import is_worth_tuning
from bpcm_transport.lane import GRAIN
from bpcm_transport.native.float_mode import default_float_mode

if TYPE_CHECKING:
    from bpcm.job.devices import Devices
    from bpcm.job.job import Job


MOST_CALLS = 1024
#: The collective, the op, the root, and the `likeness` of the arrays.
Repeat = tuple[str, str, int, bytes]


class Request(NamedTuple):
    """An operation as the program has asked for it."""

    name: str
    #: Of one block.
    nbytes: int
    dtype: str
    op: str
    root: int
    #: Of its GPU.
    ordinal: int | None
    codec: str | None
    has_residual: bool


class Group:
    def __init__(
        self, job: "Job", devices: "Devices", ranks: Sequence[int], rank: int | None = None
    ) -> None:
        """`rank` is needed for the two ends of a send to oneself."""
        self.job, self.devices, self.ranks = job, devices, ranks
        self.rank, self.size = ranks.index(job.rank) if rank is None else rank, len(ranks)
        self.layout = Layout.of([job.layout.node_of[rank] for rank in ranks])
        self.local_ranks = self.layout.nodes[self.layout.node_of[self.rank]]
        self.rules, self.is_tuned = job.config.rule, job.config.tune != "off"
        self.call = functools.lru_cache(MOST_CALLS)(self.prepare)
        #: The calls of blocking operations on plain NumPy arrays, whose checks need no repeating.
        self.repeats: dict[Repeat, tuple[Call, object]] = {}
        self.blocks_of = functools.lru_cache(256, typed=True)(self._count_blocks)
        self._program = functools.lru_cache(64)(self._record)
        self._plan = functools.lru_cache(64)(compile_plan)
        job.groups.add(self)

    def remember(self, repeat: Repeat, call: Call, *arrays: Any) -> None:
        if len(self.repeats) >= MOST_CALLS:
            self.repeats.clear()
        self.repeats[repeat] = call, [array.dtype for array in arrays if array is not None]

    def forget_calls(self) -> None:
        self.call.cache_clear()
        self.repeats.clear()

    def checked_rank(self, rank: int, role: str) -> int:
        if not hasattr(rank, "__index__") or not 0 <= operator.index(rank) < self.size:
            raise ArgumentError(f"{role}={rank!r} is not one of the ranks 0 to {self.size - 1}")
        return operator.index(rank)

    def _count_blocks(self, name: str, root: int) -> tuple[int, int]:
        """How many this rank's input and output have."""
        collective, at_root = COLLECTIVES[name], self.checked_rank(root, "root") == self.rank
        assert collective.input
        inputs = collective.input.count(self.size, at_root)
        return inputs, collective.output.count(self.size, at_root)

    def prepare(
        self,
        name: str,
        nbytes: int,
        dtype: str,
        op: str,
        root: int,
        ordinal: int | None,
        codec: str | None = None,
        has_residual: bool = False,
        tuned: Tuned | None = None,
        way: Way | None = None,
    ) -> Call:
        """`way` overrides how data in GPU memory gets to every peer."""
        job, collective = self.job, COLLECTIVES[name]
        job.require_running()
        root = self.checked_rank(root, "root")
        request = Request(name, nbytes, dtype, op, root, ordinal, codec, has_residual)
        if collective.reduces:
            require_op(op, dtype)
        choice, on_device = self.choice_for(request, tuned, way is not None)
        device = None if ordinal is None else self.devices.gpu(ordinal)
        gpu = device if on_device else None
        call, geometry = self._lay_out(request, choice, on_device, way)

        method = f"{choice.algorithm.name} {geometry} {choice.codec and choice.codec.name}"
        call.signature.fingerprint = fingerprint(name, dtype, op, root, bool(device), method)
        call.signature.nbytes, call.ranks = nbytes, self.size
        if name == "message":
            call.role = Role.RECEIVE if self.rank else Role.SEND
        if job.network:
            rails = choice.rails or self._preferred_rails(choice.algorithm, root, tuned)
            call.shunned_rails = job.network.rails_other_than(rails) if rails else 0
        if collective.reduces and nbytes and self.size > 1:
            call.kernel = gpu.kernel(gpu_kernels.source(dtype, op)) if gpu else kernel(dtype, op)
        if choice.codec:
            _set_codec(call, choice.codec, gpu, has_residual)
        if gpu:
            _set_device(call, choice, gpu)
        elif device:
            call.mirror = device.state
        if self.is_tuned and is_worth_tuning(collective, self.layout, nbytes):
            call.timed, call.request = True, request
        return call

    @default_float_mode()  # or ranks in different rounding modes could break a tie differently
    def choice_for(
        self, request: Request, tuned: Tuned | None = None, never_mirrored: bool = False
    ) -> tuple[Choice, bool]:
        """And whether its steps run on the GPU."""
        collective, codec = COLLECTIVES[request.name], request.codec
        if codec is not None:
            require_codec(codec, ArgumentError)
        if request.dtype != "float32" or request.op not in ("sum", "avg"):
            codec = "none"
        what = self.rules, collective, self.layout, request.nbytes
        choice = choose(*what, False, codec, tuned or Tuned(), self.job.has_one_rail)
        large = request.nbytes * collective.most_blocks(self.size) >= self.job.config.gpu_paths_from
        if request.ordinal is not None and (large or never_mirrored or choice.codec):
            return choose(*what, True, codec, tuned or Tuned()), True
        return choice, False

    def _lay_out(
        self, request: Request, choice: Choice, on_device: bool, way: Way | None
    ) -> tuple[Call, Geometry]:
        job, nbytes = self.job, request.nbytes
        program, widest = self._program(choice.algorithm, request.root)
        grain = math.lcm(GRAIN, choice.codec.plain_bytes) if choice.codec else GRAIN
        segment = max(choice.segment // grain, 1) * grain
        geometry = Geometry(nbytes, program.units, segment, grain).evened()
        partners = {a.peer: self.ranks[a.peer] for a in program.actions if a.peer is not None}
        job.connect(partners.values())
        peers = {rank: job.runner.peers[peer] for rank, peer in partners.items()}
        ways = coded = None
        if on_device:
            # A send must not wait for its receiver, so it makes do until the best way is known.
            wait = request.name != "message"
            known = {} if way is not None else self.devices.ways(partners.values(), wait)
            ways = {rank: known.get(peer, way or Way.STAGED) for rank, peer in partners.items()}
        if choice.codec:
            coded = {peer for rank, peer in partners.items() if rank not in self.local_ranks}
        blocks = program.collective.most_blocks(self.size)
        spans_nodes = len(self.layout.nodes) > 1
        setting = Setting(blocks, job.layout.size, spans_nodes, choice.window, peers, ways, coded)
        call = lay_out(self._plan(program, geometry.widest(widest)), geometry, setting)
        call.input_bytes = program.input.stop * nbytes
        call.output_bytes = program.output.stop * nbytes
        return call, geometry

    def _preferred_rails(
        self, algorithm: Algorithm, root: int, tuned: Tuned | None
    ) -> Sequence[str]:
        assert self.job.network
        if tuned and tuned.rails == "fast":
            slowest = self.job.network.slowest_rail()[0]
            return [name for name in self.job.network.striping.rails if name != slowest]
        if not self.job.config.near_rails or (tuned and tuned.rails == "all"):
            return ()
        # Or the rails of the ranks that send nothing to other nodes would stay idle.
        programs = (algorithm.record(rank, self.layout, root) for rank in self.local_ranks)
        here = {None, *self.local_ranks}
        all_send = all(any(a.peer not in here and not a.out for a in p.actions) for p in programs)
        return self.job.config.near_rails if all_send and len(self.local_ranks) > 1 else ()

    def _record(self, algorithm: Algorithm, root: int) -> tuple[Program, int]:
        if not algorithm.is_built_in:
            vet(algorithm, self.layout, root)
        program = algorithm.record(self.rank, self.layout, root)
        return program, widest_step(program)


def _set_codec(call: Call, codec: Codec, gpu: Gpu | None, has_residual: bool) -> None:
    kernels = codec_kernels(codec.name, codec.body, codec.values)
    if gpu:
        if not codec.cuda:
            raise ArgumentError(f"the codec {codec.name} has no CUDA code")
        sources = {job: gpu_kernels.codec_source(codec.cuda, codec.values, job) for job in JOBS}
        kernels = {job: gpu.kernel(source) for job, source in sources.items()}
    coding = call.coding
    coding.encode, coding.decode, coding.round = (kernels[job] for job in JOBS)
    coding.plain_bytes, coding.feeds_back = codec.plain_bytes, has_residual


def _set_device(call: Call, choice: Choice, gpu: Gpu) -> None:
    call.device, slab, pinned = gpu.state, gpu.state.slab, gpu.state.pinned
    if call.scratch_bytes > slab.pages * SLAB_PAGE or call.pinned_bytes > pinned.pages * SLAB_PAGE:
        raise ConfigError(
            f"{choice.algorithm} needs a segment below {choice.segment} bytes on a GPU"
        )
