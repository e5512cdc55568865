"""Sets up shared-memory lanes to all other ranks of the node."""

import os
from collections.abc import Sequence
from contextlib import ExitStack

from bpcm_transport.lane import Lane
from bpcm_transport.native.jit import callback
from bpcm_transport.native.structs import Array
from bpcm_transport.shm import memory, rings
from bpcm_transport.shm.handshake import exchange_descriptors
from bpcm_transport.shm.layout import PAGE, RING_BYTES, ShmLane, ShmTransport, Status


class SharedMemory:
    def __init__(
        self,
        job: str,
        secret: bytes,
        rank: int,
        local_ranks: Sequence[int],
        doorbell: int,
        timeout: float,
    ) -> None:
        peers = [peer for peer in local_ranks if peer != rank]
        self.lanes: dict[int, Lane] = {}
        self._doorbells: list[int] = []
        with ExitStack() as memfds:
            ours = [
                memory.create("bpcm-outbox", PAGE + len(local_ranks) * RING_BYTES),
                memory.create("bpcm-arena", memory.arena_bytes(len(local_ranks))),
            ]
            for descriptor in ours:
                memfds.callback(os.close, descriptor)
            outbox, self.arena = memory.Mapping(ours[0], writable=True), memory.Arena(ours[1])
            self._mappings = [outbox]
            self.state = ShmTransport.new(
                poll=callback(rings.poll),
                arm=callback(rings.arm),
                abort=callback(rings.abort),
                descriptor=-1,
                status=Status(outbox.address),
                lanes=Array.new(ShmLane, len(peers)),
                lane_count=len(peers),
            )
            send = callback(rings.send)
            theirs = exchange_descriptors(job, secret, rank, peers, [*ours, doorbell], timeout)
            for index, peer in enumerate(peers):
                *descriptors, their_doorbell = theirs[peer]
                for descriptor in descriptors:
                    memfds.callback(os.close, descriptor)
                their_outbox = memory.Mapping(descriptors[0], writable=False)
                their_arena = memory.Mapping(descriptors[1], writable=True)
                self._mappings += [their_outbox, their_arena]
                self._doorbells.append(their_doorbell)
                lane = self.lanes[peer] = self.state.lanes[index]
                lane.peer, lane.send, lane.waits_in_place = peer, send, True
                lane.our_ring = outbox.address + PAGE + local_ranks.index(peer) * RING_BYTES
                lane.their_ring = their_outbox.address + PAGE + local_ranks.index(rank) * RING_BYTES
                lane.their_status = Status(their_outbox.address)
                lane.their_doorbell = their_doorbell
                lane.our_arena, lane.our_arena_bytes = self.arena.address, self.arena.nbytes
                lane.their_arena, lane.their_arena_bytes = their_arena.address, their_arena.nbytes

    def withdraw(self) -> None:
        """After a failure, and the transport's `abort`: peers can no longer change our arrays."""
        if self.lanes and self._mappings:
            self.arena.withdraw()

    def close(self) -> None:
        """Arrays from the arena stay valid."""
        while self._doorbells:
            os.close(self._doorbells.pop())
        self._mappings.clear()
        del self.arena
