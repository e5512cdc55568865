"""Pacing: keeps a rank to the rate limit that the daemon has set for each rail.

Each fragment advances `Rail.paced_until` by its size over the limit, and bulk fragments wait until
that time. It is a token bucket of depth BURST. The daemon sets limits by the totals counted here.
"""

from bpcm_transport.native.jit import compiled
from bpcm_transport.native.system import MILLISECOND
from bpcm_transport.network.layout import Network, Path, Rail

#: A rank that has sent less than its limit may catch up by this much.
BURST = 20 * MILLISECOND
#: Small messages may run this far ahead of the limit, because other ranks wait for them.
SMALL_MESSAGE_ALLOWANCE = 100 * MILLISECOND


@compiled
def pacing_delay(rail: Rail, is_bulk: bool, time: int) -> int:
    """How long a fragment must wait."""
    allowance = 0 if is_bulk else SMALL_MESSAGE_ALLOWANCE
    return max(rail.paced_until - time - allowance, 0) if rail.limit else 0


@compiled
def resume_by(network: Network, time: int) -> None:
    network.resume_at = min(network.resume_at or time, time)


@compiled
def charge(path: Path, nbytes: int, time: int) -> None:
    """Account for a fragment that was just sent on the path."""
    rail, limit = path.rail, path.rail.limit
    rail.sent_bytes += nbytes
    if limit:
        rail.paced_until = max(rail.paced_until, time - BURST) + int(nbytes / limit)
        rail.paced_bytes += nbytes if rail.paced_until > time - BURST // 2 else 0
    drained_at = path.estimate.drained_at
    rail.busy_ns += max(drained_at - max(rail.busy_until, time), 0)
    rail.busy_until = max(rail.busy_until, drained_at)
