"""What a rank's control thread keeps an eye on, a few times a second."""

from bpcm.config import Config
from bpcm.daemon import protocol
from bpcm.daemon.client import DaemonClient
from bpcm.job.health import Health
from bpcm.job.network import Network
from bpcm.job.watch.attachment import Attachment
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

    async def start(self) -> None:
        await self._attachment.start()
        self._health.on_tick = [self._attachment.tick]
        if self._network:
            detours = Detours(self._network, self._health.channel.member.send)
            self._health.on_tick += [PathWatch(self._network).tick, detours.tick]
            self._health.on_detour = detours.on_detour

    async def stop(self) -> None:
        self._health.on_tick, self._health.on_detour = [], lambda _: None
        await self._attachment.stop()
