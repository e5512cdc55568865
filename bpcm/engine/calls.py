"""Lays a plan out for one byte count: offsets, queues, and how much may be in flight."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bpcm.engine.layout import MEMORY_IN_FLIGHT, NONE, Call, Link, Peer, Step, Way
from bpcm.plan.compiler import Plan, Table
from bpcm.plan.program import FIRST_SCRATCH, OUTPUT
from bpcm_transport.lane import GRAIN
from bpcm_transport.native.structs import Array

#: Operations with buffers up to this size start sending without waiting for the receiver.
EAGER_BYTES = 64 * 1024
#: Half of what a stream may claim, so that two large operations overlap.
CLAIM_BYTES = MEMORY_IN_FLIGHT // 2
CREDIT_BYTES = 512 * 1024
#: What all ranks together may send to one that has not started the operation.
HEAD_START_BYTES = 2 * 1024 * 1024
#: Buffers of this size are written past the cache: on one node only those that cannot fit it, and
#: between nodes sooner, as the kernel's buffers need it more.
STREAM_FROM, STREAM_BETWEEN_NODES_FROM = 64 * 1024 * 1024, 16 * 1024 * 1024
PINNED = FIRST_SCRATCH + 1


@dataclass(frozen=True)
class Geometry:
    """How a block of `nbytes` is cut. Every rank of an operation must use the same."""

    nbytes: int
    units: int
    segment: int
    #: Units and segments start at its multiples.
    grain: int = GRAIN

    @property
    def unit(self) -> int:
        """In bytes; the last units of a block may be short or empty."""
        return -(-self.nbytes // (self.units * self.grain)) * self.grain

    @property
    def slices(self) -> int:
        return max(-(-self.unit // self.segment), 1)

    def evened(self) -> "Geometry":
        """With as many slices, all of one size: a sliver costs as many messages as any other."""
        segment = -(-self.unit // (self.slices * self.grain)) * self.grain
        return replace(self, segment=segment) if self.slices > 1 else self

    def widest(self, needed: int) -> int:
        """How many units a step may cover. A power of two, so that plans serve many sizes."""
        fitting = 1 << max(self.segment // max(self.unit, 1), 1).bit_length() - 1
        return min(fitting, 1 << (needed - 1).bit_length())

    def offset(self, unit: Table) -> Table:
        block, within = np.divmod(unit, self.units)
        return block * self.nbytes + np.minimum(within * self.unit, self.nbytes)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Setting:
    """What a plan is laid out for, besides its geometry."""

    #: The most blocks that any rank's buffer has.
    blocks: int
    #: All ranks of the job, whichever of its groups they send in.
    senders: int
    spans_nodes: bool
    window: int
    #: By the plan's ranks: each peer, and on a device the way to it.
    peers: Mapping[int, Peer]
    ways: Mapping[int, Way] | None = None
    #: With a codec: the job's ranks on the other side of a link that uses it.
    coded: Collection[int] | None = None


def lay_out(plan: Plan, geometry: Geometry, setting: Setting) -> Call:
    steps = Step.table(len(plan.rows))
    scratch_bytes, pinned_bytes = _place_operands(steps, plan, geometry), 0
    steps["end_need"] = plan.column("needs_end")
    steps["first_need"][1:] = steps["end_need"][:-1]
    links = _link_table(setting.peers)
    first_local = _chain_queues(steps, links, plan, setting.peers)
    steps["answer"] = NONE
    if setting.coded is None:  # a sum that is written back is not rounded
        _pair_answers(steps, plan)
    links["coded"] = [rank in (setting.coded or ()) for rank in links["rank"].tolist()]

    largest = geometry.nbytes * setting.blocks
    stream_from = STREAM_BETWEEN_NODES_FROM if setting.spans_nodes else STREAM_FROM
    if largest >= stream_from and setting.ways is None:
        steps["streams"] = _is_lone_copy(steps, plan)
    piece = min(geometry.segment, max(largest + -largest % GRAIN, GRAIN))
    decoded_at, scratch_bytes = scratch_bytes, scratch_bytes + piece * bool(setting.coded)
    if setting.ways or setting.coded:
        scratch_bytes, pinned_bytes = _place_stages(links, setting, scratch_bytes, piece)
    credit = max(CREDIT_BYTES // piece, 2)
    # What comes by IPC is held as a mere reference.
    held = np.minimum(links["receives"], credit)[links["way"] != Way.IPC].sum()
    per_slice = max(scratch_bytes + int(held) * piece, pinned_bytes, 1)
    window = max(min(setting.window, geometry.slices, CLAIM_BYTES // per_slice), 1)
    call = Call.new(
        steps=Array.over(Step, steps),
        step_count=len(steps),
        needs=Array.over(int, plan.needs),
        links=Array.over(Link, links),
        link_count=len(links),
        first_local=first_local,
        writes_output=bool((plan.column("out_buffer") == OUTPUT).any()),
        segment=geometry.segment,
        slice_count=geometry.slices,
        window=window,
        credit=credit,
        eager=geometry.slices == 1 and largest <= EAGER_BYTES,
        head_start=not setting.ways and (setting.senders - 1) * piece <= HEAD_START_BYTES,
        scratch_bytes=scratch_bytes,
        pinned_bytes=pinned_bytes,
        claim=window * per_slice,
    )
    call.coding.decoded.buffer, call.coding.decoded.offset = FIRST_SCRATCH, decoded_at
    return call


def _link_table(peers: Mapping[int, Peer]) -> np.ndarray[Any, Any]:
    links = Link.table(len(peers))
    ordered = sorted((peer.rank, peer.address) for peer in peers.values())
    links["rank"], links["peer"] = np.array(ordered, np.int64).reshape(-1, 2).T
    links["first_send"] = links["first_receive"] = NONE
    return links


def _place_stages(
    links: np.ndarray[Any, Any], setting: Setting, scratch_bytes: int, piece: int
) -> tuple[int, int]:
    """Returns the bytes of the slab and of pinned memory that one slice needs."""
    ways = {setting.peers[rank].rank: way for rank, way in (setting.ways or {}).items()}
    ends = {FIRST_SCRATCH: scratch_bytes, PINNED: 0}
    for link in links:
        link["way"] = ways.get(link["rank"], Way.STAGED)
        if link["first_send"] != NONE and (ways or link["coded"]):
            buffer = PINNED if ways and link["way"] == Way.STAGED else FIRST_SCRATCH
            link["stage"] = buffer, ends[buffer], NONE
            ends[buffer] += piece
    return ends[FIRST_SCRATCH], ends[PINNED]


def _place_operands(steps: np.ndarray[Any, Any], plan: Plan, geometry: Geometry) -> int:
    """Returns the bytes of scratch that one slice needs."""
    stride = min(geometry.unit, geometry.segment)
    first_units, widths = np.array([(0, 0)] * FIRST_SCRATCH + plan.scratches, np.int64).T
    scratch_starts = (np.cumsum(widths) - widths) * stride
    for name in ("out", "left", "right"):
        buffer, unit = plan.column(f"{name}_buffer"), plan.column(f"{name}_unit")
        offset = geometry.offset(unit)
        length = geometry.offset(unit + plan.column("width")) - offset
        steps["nbytes"] = np.where(buffer == NONE, steps["nbytes"], length)
        if geometry.slices > 1:
            within = (unit - first_units[buffer]) * stride
        else:
            within = offset - geometry.offset(first_units[buffer])
        in_scratch = buffer >= FIRST_SCRATCH
        steps[name]["offset"] = np.where(in_scratch, scratch_starts[buffer] + within, offset)
        steps[name]["buffer"] = np.minimum(buffer, FIRST_SCRATCH)
        if name != "out":
            steps[name]["writer"] = plan.column(f"{name}_writer")
    return int(widths.sum()) * stride


def _is_lone_copy(steps: np.ndarray[Any, Any], plan: Plan) -> Any:
    """Whether each step copies to a part of the output that no other step touches."""
    copies = (steps["out"]["buffer"] == OUTPUT) & (steps["left"]["buffer"] == NONE)
    is_needed = np.isin(np.arange(len(steps)), plan.needs)
    return copies & ~is_needed & (steps["end_need"] == steps["first_need"])


def _pair_answers(steps: np.ndarray[Any, Any], plan: Plan) -> None:
    remote, is_send = steps["link"] != NONE, steps["out"]["buffer"] == NONE
    reduces = steps["left"]["buffer"] != NONE

    def same_place(sends: Table, receives: Table) -> Any:
        sent, received = steps[sends], steps[receives]
        alike = (sent["link"] == received["link"]) & (sent["nbytes"] == received["nbytes"])
        for field in ("buffer", "offset"):
            alike &= sent["right"][field] == received["out"][field]
        return alike

    # A receive that waits for nothing but one send: no other step has any use for what was sent.
    alone = steps["end_need"] - steps["first_need"] == 1
    receives = np.flatnonzero(remote & ~is_send & ~reduces & alone)
    sends = plan.needs[steps["first_need"][receives]]
    paired = is_send[sends] & same_place(sends, receives)
    steps["answer"][sends[paired]] = receives[paired]

    sends = np.flatnonzero(is_send & (steps["right"]["writer"] != NONE))
    receives = steps["right"]["writer"][sends]
    paired = reduces[receives] & same_place(sends, receives)
    steps["answer"][receives[paired]] = sends[paired]


def _chain_queues(
    steps: np.ndarray[Any, Any], links: np.ndarray[Any, Any], plan: Plan, peers: Mapping[int, Peer]
) -> int:
    """Returns the first local step."""
    partners = plan.column("peer")
    link_of = np.full(max(peers, default=0) + 2, NONE)  # the last entry serves NONE
    link_of[list(peers)] = np.searchsorted(links["rank"], [peer.rank for peer in peers.values()])
    steps["link"] = link_of[partners]

    # Queue 2k holds link k's sends, 2k + 1 its receives, and the last one the local steps.
    queue_count = 2 * len(links) + 1
    receives = steps["out"]["buffer"] != NONE
    queue = np.where(partners == NONE, queue_count - 1, 2 * steps["link"] + receives)
    order = np.argsort(queue, kind="stable")
    lengths = np.bincount(queue, minlength=queue_count)
    starts = np.cumsum(lengths) - lengths
    ordinal = np.arange(len(steps)) - starts[queue[order]]
    following = np.append(order, NONE)
    steps["ordinal"][order] = ordinal
    steps["next"][order] = np.where(ordinal + 1 < lengths[queue[order]], following[1:], NONE)
    firsts = np.where(lengths > 0, following[starts], NONE)
    links["first_send"], links["first_receive"] = firsts[0:-1:2], firsts[1::2]
    links["receives"] = lengths[1::2]
    return int(firsts[-1])
