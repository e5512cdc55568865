"""Opens a fallback path over the management network when all rails to a peer have failed.

The lane handles a failed path by itself, as long as another one answers. When all are silent it
cannot tell dead rails from a stopped peer, so the peer is asked over the control channel:

1. After SILENCE without an acknowledgement, this rank sends "ask", and the peer replies "here".
2. If the rails stay silent for GRACE after that, they count as failed. This rank opens a rail on
   its management interface, and sends an "offer" of it.
3. A rank that gets an offer adds the path to its lane, and makes its own offer if it has not yet.
"""

import logging
import time
from collections.abc import Callable
from typing import Literal

from bpcm.background import log_failures
from bpcm.control.channel import Channel
from bpcm.control.protocol import Fallback, RailEndpoint
from bpcm.errors import BpcmError
from bpcm.world.network import Network
from bpcm_transport.lane import TransportError
from bpcm_transport.native.system import MILLISECOND

SILENCE = 500 * MILLISECOND
#: The second applies while the lane has never had an answer, as connecting may take long.
GRACE, FIRST_GRACE = 300 * MILLISECOND, 5000 * MILLISECOND
log = logging.getLogger("bpcm")


class FallbackPaths:
    def __init__(
        self,
        channel: Channel,
        network: Network,
        connect: Callable[[int], None],
        wake_engine: Callable[[], None],
    ) -> None:
        self._channel, self._network, self._transport = channel, network, network.transport
        self._connect, self._wake_engine = connect, wake_engine
        #: For each peer that has been asked: when, and when it answered.
        self._asked: dict[int, tuple[int, int]] = {}
        self._offered: set[int] = set()

    def tick(self) -> None:
        now = time.monotonic_ns()
        for peer in self._transport.troubled() | set(self._asked):
            asked_at, answered_at = self._asked.get(peer, (0, 0))
            silent_since = self._transport.silent_since(peer)
            grace = GRACE if self._transport.has_answered(peer) else FIRST_GRACE
            if not silent_since or now - silent_since < SILENCE:
                self._asked.pop(peer, None)
            elif answered_at > silent_since and now - answered_at > grace:
                self._transport.confirm_alive(peer)
                self._wake_engine()
                self._offer(peer)
                del self._asked[peer]
            elif answered_at < silent_since and now - asked_at > SILENCE:
                self._asked[peer] = now, 0
                self._send(peer, "ask")

    def on_message(self, message: Fallback) -> None:
        with log_failures("falling back on the management network"):
            if not self._channel.member.failure:
                self._handle(message)

    def _handle(self, message: Fallback) -> None:
        peer = message.source
        if peer not in self._transport.lanes:
            self._connect(peer)  # the peer asks again if that does not help
        elif message.step == "ask":
            self._send(peer, "here")
        elif message.step == "here" and peer in self._asked:
            self._asked[peer] = self._asked[peer][0], time.monotonic_ns()
        elif message.rail and not self._network.has_fallback(peer) and (ours := self._offer(peer)):
            self._network.add_fallback(peer, ours, message.rail)
            self._wake_engine()

    def _offer(self, peer: int) -> RailEndpoint | None:
        try:
            rail = self._network.open_management_rail()
        except (BpcmError, TransportError, ValueError) as error:
            me = self._channel.job.describe(self._channel.rank)
            log.warning("%s cannot fall back on the management network: %s", me, error)
            return None
        if rail and peer not in self._offered:
            self._offered.add(peer)
            self._send(peer, "offer", rail)
        return rail

    def _send(
        self, peer: int, step: Literal["ask", "here", "offer"], rail: RailEndpoint | None = None
    ) -> None:
        self._channel.member.send(Fallback(self._channel.rank, peer, step, rail))
