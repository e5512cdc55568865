"""Lays a plan out for one byte count: offsets, queues, and how much may be in flight."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bpcm.engine.layout import MEMORY_IN_FLIGHT, NONE, Call, Link, Peer, Step
from bpcm.plan.compiler import Plan, Table
from bpcm.plan.program import FIRST_SCRATCH, OUTPUT
from bpcm_transport.lane import GRAIN
from bpcm_transport.native.structs import Array

#: Operations with buffers up to this size start sending without waiting for the receiver.
EAGER_BYTES = 64 * 1024
#: Half of what a stream may claim, so that two large operations overlap.
CLAIM_BYTES = MEMORY_IN_FLIGHT // 2
CREDIT_BYTES = 512 * 1024


@dataclass(frozen=True)
class Geometry:
    """How a block of `nbytes` is cut. Every rank of an operation must use the same."""

    nbytes: int
    units: int
    segment: int

    @property
    def unit(self) -> int:
        """In bytes; the last units of a block may be short or empty."""
        return -(-self.nbytes // (self.units * GRAIN)) * GRAIN

    @property
    def slices(self) -> int:
        return max(-(-self.unit // self.segment), 1)

    def widest(self, needed: int) -> int:
        """How many units a step may cover. A power of two, so that plans serve many sizes."""
        fitting = 1 << max(self.segment // max(self.unit, 1), 1).bit_length() - 1
        return min(fitting, 1 << (needed - 1).bit_length())

    def offset(self, unit: Table) -> Table:
        block, within = np.divmod(unit, self.units)
        return block * self.nbytes + np.minimum(within * self.unit, self.nbytes)  # type: ignore[no-any-return]


def lay_out(
    plan: Plan, geometry: Geometry, blocks: int, window: int, peer_at: Callable[[int], Peer]
) -> Call:
    """`blocks` is the most that any rank's buffer has; `peer_at` resolves the plan's ranks."""
    steps = Step.table(len(plan.rows))
    scratch_bytes = _place_operands(steps, plan, geometry)
    steps["end_need"] = plan.column("needs_end")
    steps["first_need"][1:] = steps["end_need"][:-1]
    links, first_local = _chain_queues(steps, plan, peer_at)

    piece = min(geometry.segment, max(geometry.nbytes * blocks, 1))
    credit = max(CREDIT_BYTES // piece, 2)
    per_slice = scratch_bytes + int(np.minimum(links["receives"], credit).sum()) * piece
    window = max(min(window, geometry.slices, CLAIM_BYTES // max(per_slice, 1)), 1)
    return Call.new(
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
        eager=geometry.slices == 1 and geometry.nbytes * blocks <= EAGER_BYTES,
        scratch_bytes=scratch_bytes,
        claim=window * per_slice,
    )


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


def _chain_queues(
    steps: np.ndarray[Any, Any], plan: Plan, peer_at: Callable[[int], Peer]
) -> tuple[np.ndarray[Any, Any], int]:
    """Returns the links, and the first local step."""
    partners = plan.column("peer")
    peers = {rank: peer_at(rank) for rank in np.unique(partners[partners != NONE]).tolist()}
    links = Link.table(len(peers))
    link_of = np.full(max(peers, default=0) + 2, NONE)  # the last entry serves NONE
    for index, (rank, peer) in enumerate(sorted(peers.items(), key=lambda item: item[1].rank)):
        link_of[rank], links["peer"][index], links["rank"][index] = index, peer.address, peer.rank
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
    return links, int(firsts[-1])
