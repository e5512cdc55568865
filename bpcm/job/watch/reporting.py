"""What a rank says of itself when the daemon asks."""

from collections.abc import Iterator
from itertools import islice

from bpcm.daemon.protocol import Policy
from bpcm.daemon.reports import Lag, RailUse, RankReport
from bpcm.job.health import Health
from bpcm.job.network import Network
from bpcm.job.watch.meter import Meter


def report_of(health: Health, network: Network | None, meter: Meter, policy: Policy) -> RankReport:
    member, pending, operation = health.channel.member, health.pending(), None
    pending = {stream: each for stream, each in pending.items() if not each.is_idle}
    stream = max(pending, key=member.stalled_for, default=0)
    if pending:
        number = pending[stream].number
        operation = health.position(stream, number).operation
        if stream not in health.messages.watched:
            operation = f"operation {number}, {operation}"
    rails = {}
    paths = network.striping.report() if network else []
    for name, rail in network.striping.rails.items() if network else ():
        own = [path for path in paths if path.rail == name]
        rails[name] = RailUse(
            rail.transport,
            rail.state.sent_bytes,
            0 if health.failure else meter.bytes_per_second(name),
            policy.limits.get(name),
            sum(path.up for path in own),
            sum(path.dead for path in own),
            sum(path.failures for path in own),
        )
    return RankReport(
        health.runner.state.finished.count,
        operation,
        member.stalled_for(stream) if pending else 0,
        meter.waiting,
        [] if health.failure else list(islice(_lagging(health), 16)),
        health.failure.text[:2048] if health.failure else None,
        rails,
        policy.cores,
    )


def _lagging(health: Health) -> Iterator[Lag]:
    """By the findings that still hold: this rank waits in the operation, or has yet to call it."""
    job, pending = health.info, health.pending()
    for found in health.channel.member.findings.values():
        absent, silent = found.absent, found.silent
        if health.position(found.stream, found.number).called <= found.number:
            absent, silent = [health.rank] * (health.rank in absent), []
        elif found.stream not in pending or pending[found.stream].number != found.number:
            continue
        else:
            absent = [rank for rank in absent if rank != health.rank]
        for ranks, problem in (
            (absent, "has not called"),
            (silent, "does not answer, and holds up"),
        ):
            for rank in ranks:
                yield Lag(rank, job.hosts[job.node_of[rank]][:256], f"{problem} {found.operation}")
