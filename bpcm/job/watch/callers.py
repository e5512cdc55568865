"""Makes a lane to each peer that tries to connect, though this rank has not needed it yet."""

import asyncio
import os
from collections.abc import Callable
from contextlib import suppress

from bpcm.control.member import Member
from bpcm.control.protocol import EndpointInfo
from bpcm.errors import BpcmError
from bpcm_transport.network.transport import Striping


class Callers:
    def __init__(
        self,
        striping: Striping,
        member: Member,
        add_lanes: Callable[[dict[int, EndpointInfo]], None],
    ) -> None:
        self._striping, self._member, self._add_lanes = striping, member, add_lanes
        self._wanted: set[int] = set()
        self._news = asyncio.Event()

    def want(self, peer: int) -> None:
        """For a peer that has called over the control channel, as its rails do not get through."""
        self._wanted.add(peer)
        self._news.set()

    async def serve(self) -> None:
        loop, doorbell = asyncio.get_running_loop(), self._striping.state.callers_doorbell

        def answer() -> None:
            os.eventfd_read(doorbell)
            self._news.set()

        loop.add_reader(doorbell, answer)
        try:
            with suppress(BpcmError):  # the job has failed, and the program's next call says why
                while await self._news.wait():
                    self._news.clear()
                    peers, self._wanted = self._wanted.union(self._striping.callers()), set()
                    if peers:
                        self._add_lanes(await self._member.look_up(peers))
        finally:
            loop.remove_reader(doorbell)
