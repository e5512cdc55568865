"""What a rank's control thread keeps an eye on, a few times a second."""

import asyncio
from collections.abc import Callable

from bpcm.config import Config
from bpcm.control.protocol import EndpointInfo
from bpcm.daemon import protocol
from bpcm.daemon.client import DaemonClient
from bpcm.job.health import Health
from bpcm.job.network import Network
from bpcm.job.watch.attachment import Attachment
from bpcm.job.watch.callers import Callers
from bpcm.job.watch.detours import Detours
from bpcm.job.watch.paths import PathWatch


class Watch:
    """Start and stop it on the control thread, so that this is not in the middle of a tick."""

    def __init__(
        self,
        health: Health,
        network: Network | None,
        daemon: DaemonClient,
        config: Config,
        who: protocol.Register,
    ) -> None:
        self._health, self._network = health, network
        self._attachment = Attachment(health, network, daemon, config, who)
        self._accepting: asyncio.Task[None] | None = None

    async def start(self, add_lanes: Callable[[dict[int, EndpointInfo]], None]) -> None:
        await self._attachment.start()
        self._health.on_tick = [self._attachment.tick]
        if self._network:
            channel = self._health.channel
            callers = Callers(self._network.striping, channel.member, add_lanes)
            self._accepting = channel.supervise("accepting a peer", callers.serve())
            detours = Detours(self._network, channel.member.send, callers.want)
            self._health.on_tick += [PathWatch(self._network).tick, detours.tick]
            self._health.on_detour = detours.on_detour

    async def stop(self) -> None:
        self._health.on_tick, self._health.on_detour = [], lambda _: None
        if self._accepting:
            self._accepting.cancel()
            await asyncio.wait([self._accepting])
        await self._attachment.stop()
