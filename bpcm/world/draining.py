"""Before a world closes, sees everything through that was started, even if nobody waits for it."""

import time

from bpcm.control.channel import Channel
from bpcm.engine.schedule import Role
from bpcm.engine.work import Work
from bpcm.errors import NetworkError, name_ranks
from bpcm.world.message_watch import MessageWatch
from bpcm.world.ordering import Ordering
from bpcm_transport.network.transport import NetworkTransport

#: Once rank 0 has left, a peer counts as gone if all connections to it are broken after this long.
HANG_UP_SECONDS = 2.0
#: For how long the last acknowledgements are sent again, if they are not confirmed.
LINGER_SECONDS = 0.5


def finish_pending(ordering: Ordering, messages: MessageWatch) -> bool:
    """Returns whether any asynchronous operation has failed, now or earlier."""
    works = ordering.pending.copy()
    for work, access in works.items():
        if access.label is Role.RECEIVE:
            _finish_receive(work, messages)
        else:
            work.settle()
    return ordering.has_failed or any(work.error for work in works)


def await_delivery(transport: NetworkTransport, channel: Channel, timeout: float) -> None:
    """Wait until peers on other nodes have acknowledged all data, or have left."""
    started, member = time.monotonic(), channel.member
    while not member.failure:
        waited, peers = time.monotonic() - started, transport.undelivered()
        if peers and waited > 0.05:
            peers = channel.thread.run(member.still_here(peers))
        if waited > HANG_UP_SECONDS and member.has_lost_coordinator:
            peers = [peer for peer in peers if not transport.has_hung_up(peer)]
        if not peers and (transport.is_settled() or waited > LINGER_SECONDS):
            return
        if peers and waited > timeout:
            raise NetworkError(
                f"{name_ranks(peers, channel.job.describe)} did not take the last data of "
                f"rank {channel.rank} within {timeout:g} s"
            )
        time.sleep(min(0.001 + waited / 4, 0.2))


def _finish_receive(work: Work, messages: MessageWatch) -> None:
    """Wait for a receive, unless no rank is left that could send to it."""
    while not work.done():
        if running := work.blocker():
            if messages.has_given_up(running):
                return
            running.wait_a_while()
