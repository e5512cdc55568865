"""The one builder of schedules. It settles an operation's kernels, memory and flow control."""

import functools
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, cast

from bpcm.cuda import kernels as gpu_kernels
from bpcm.cuda.gpu import PINNED_BYTES, SLAB_BYTES, Gpu
from bpcm.engine.flow import MEMORY_IN_FLIGHT
from bpcm.engine.schedule import (
    Bounce,
    CodecKernels,
    Edge,
    FlowControl,
    GpuSteps,
    Operand,
    Role,
    Schedule,
    Signature,
    Step,
    TransferMode,
)
from bpcm.errors import ArgumentError, ConfigError
from bpcm.kernels.coding import KERNEL_KINDS, codec_kernels
from bpcm.kernels.reductions import kernel
from bpcm.ops.tables import PINNED, Partition, Tables
from bpcm.plan.codecs import Codec
from bpcm.plan.compiler import compile_plan, widest_step
from bpcm.plan.program import FIRST_SCRATCH, OUTPUT, Program
from bpcm.tuning.choice import KIB, MIB, Choice
from bpcm.world.fingerprint import fingerprint
from bpcm_transport.lane import GRAIN, Lane
from bpcm_transport.native.structs import Array

#: An operation is eager if no rank's buffer is larger than this.
EAGER_BYTES = 64 * KIB
#: The most memory for one operation. It is half of a sequence's, so that two large ones overlap.
OPERATION_BYTES = MEMORY_IN_FLIGHT // 2
#: What one slice's credits on one edge should add up to.
CREDIT_BYTES = 512 * KIB
#: The most that a rank may have to buffer of all other ranks' eager segments.
EAGER_SEGMENTS_BYTES = 2 * MIB
#: Outputs this large bypass the cache. On one node that pays only once they cannot fit it. Between
#: nodes it pays sooner, because the kernel's socket buffers need the cache more.
NON_TEMPORAL_FROM, NON_TEMPORAL_BETWEEN_NODES_FROM = 64 * MIB, 16 * MIB

_widest_step = functools.lru_cache(256)(widest_step)
_compile_plan = functools.lru_cache(256)(compile_plan)


class Request(NamedTuple):
    """An operation as the program has asked for it."""

    name: str
    nbytes: int  # of one block
    dtype: str
    op: str
    root: int
    ordinal: int | None  # of the arrays' GPU
    codec: str | None
    has_residual: bool


class Placement(NamedTuple):
    """Where an operation runs. The mappings are by the plan's ranks."""

    role: Role
    ranks: int
    world_size: int
    spans_nodes: bool
    lanes: Mapping[int, Lane]
    remote_peers: Collection[int]
    avoided_rails: int
    gpu: Gpu | None
    #: None unless the steps run on the GPU.
    transfer_modes: Mapping[int, TransferMode] | None


class BuiltSchedule(Schedule):
    """With what Python needs to know on each call, which would be slow to read from the struct."""

    #: The request, if the tuner may run it with another schedule.
    tunable = cast(Request | None, None)
    has_residual = False


def build_schedule(
    request: Request, choice: Choice, program: Program, place: Placement, is_tuned: bool
) -> BuiltSchedule:
    nbytes, codec, modes = request.nbytes, choice.codec, place.transfer_modes
    gpu = place.gpu if modes is not None else None
    grain = math.lcm(GRAIN, codec.plain_bytes) if codec else GRAIN
    cut = Partition(nbytes, program.units, max(choice.segment // grain, 1) * grain, grain).evened()
    plan = _compile_plan(program, cut.widest(_widest_step(program)))
    largest = nbytes * program.collective.most_blocks(place.ranks)
    message_bytes = min(cut.segment, max(largest + -largest % GRAIN, GRAIN))
    coded = place.remote_peers if codec else ()

    tables = Tables(plan, cut, place.lanes)
    if not (codec or gpu):  # a sum that is written back would be neither rounded nor staged
        tables.pair_replies()
    threshold = NON_TEMPORAL_BETWEEN_NODES_FROM if place.spans_nodes else NON_TEMPORAL_FROM
    if largest >= threshold and not gpu:
        tables.mark_non_temporal()
    decoded_at = tables.reserve(FIRST_SCRATCH, message_bytes * bool(coded))
    tables.place_staging(modes or {}, coded, message_bytes)
    scratch_bytes, pinned_bytes = tables.sizes[FIRST_SCRATCH], tables.sizes[PINNED]
    if gpu and (scratch_bytes > SLAB_BYTES or pinned_bytes > PINNED_BYTES):
        text = f"{choice.algorithm} needs a segment below {choice.segment} bytes on a GPU"
        raise ConfigError(text)

    credits = max(CREDIT_BYTES // message_bytes, 2)
    buffered = tables.most_buffered(credits) * message_bytes
    per_slice = max(scratch_bytes + buffered, pinned_bytes, 1)
    window = max(min(choice.window, cut.slices, OPERATION_BYTES // per_slice), 1)
    eager_segments = (place.world_size - 1) * message_bytes
    flow = FlowControl.new(
        window=window,
        credits=credits,
        is_eager=cut.slices == 1 and largest <= EAGER_BYTES,
        has_eager_segment=not gpu and eager_segments <= EAGER_SEGMENTS_BYTES,
        memory_bound=window * per_slice,
    )

    modes_used: dict[str, Any] = {}
    if codec:
        modes_used["codec"] = _codec_kernels(codec, gpu, request.has_residual, decoded_at)
    if gpu:
        modes_used["gpu"] = GpuSteps.new(device=gpu.state, pinned_bytes=pinned_bytes)
    elif place.gpu:
        modes_used["bounce"] = Bounce.new(
            device=place.gpu.state,
            input_bytes=program.input.stop * nbytes,
            output_bytes=program.output.stop * nbytes,
            writes_output=bool((plan.column("out_buffer") == OUTPUT).any()),
        )
    reduces = program.collective.reduces and nbytes and place.ranks > 1
    schedule = BuiltSchedule.new(
        signature=_signature(request, f"{choice.algorithm.name} {cut} {codec and codec.name}"),
        role=place.role,
        ranks=place.ranks,
        steps=Array.over(Step, tables.steps),
        step_count=len(tables.steps),
        dependencies=Array.over(int, plan.needs),
        edges=Array.over(Edge, tables.edges),
        edge_count=len(tables.edges),
        first_local=tables.first_local,
        kernel=_reduction(request, gpu) if reduces else 0,
        segment=cut.segment,
        slice_count=cut.slices,
        scratch_bytes=scratch_bytes,
        flow=flow,
        avoided_rails=place.avoided_rails,
        is_timed=is_tuned,
        **modes_used,
    )
    schedule.tunable = request if is_tuned else None
    schedule.has_residual = bool(codec) and request.has_residual
    return schedule


@functools.lru_cache(256)
def build_probe(nbytes: int, dtype: str, ordinal: int | None) -> Schedule:
    """A probe has no steps. Its signature serves only to name it in errors."""
    signature = _signature(Request("message", nbytes, dtype, "sum", 0, ordinal, None, False), "")
    flow = FlowControl.new(window=1)
    return Schedule.new(signature=signature, role=Role.PROBE, slice_count=1, flow=flow)


def _signature(request: Request, method: str) -> Signature:
    name, nbytes, dtype, op, root, ordinal, *_ = request
    word = fingerprint(name, dtype, op, root, ordinal is not None, method)
    return Signature.new(fingerprint=word, nbytes=nbytes)


def _reduction(request: Request, gpu: Gpu | None) -> int:
    what = request.dtype, request.op
    return gpu.context.kernel(gpu_kernels.source(*what)) if gpu else kernel(*what)


def _codec_kernels(codec: Codec, gpu: Gpu | None, has_residual: bool, at: int) -> CodecKernels:
    kernels = codec_kernels(codec.name, codec.body, codec.values)
    if gpu:
        if not codec.cuda:
            raise ArgumentError(f"the codec {codec.name} has no CUDA code")
        sources = {
            kind: gpu_kernels.codec_source(codec.cuda, codec.values, kind) for kind in KERNEL_KINDS
        }
        kernels = {kind: gpu.context.kernel(source) for kind, source in sources.items()}
    encode, decode, round_ = (kernels[kind] for kind in KERNEL_KINDS)
    return CodecKernels.new(
        plain_bytes=codec.plain_bytes,
        encode=encode,
        decode=decode,
        round=round_,
        has_residual=has_residual,
        decoded=Operand.new(buffer=FIRST_SCRATCH, offset=at),
    )
