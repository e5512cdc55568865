"""Turns usage reports and the operator's caps into each rank's rate limits and core."""

import asyncio
import math
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

import psutil

from bpcm.config import Cap, Config
from bpcm.daemon import cores, protocol
from bpcm.daemon.registry import ClientRegistry, Rank, user_name
from bpcm.daemon.shares import LEAST_RATE, Demand, RailShares, divide
from bpcm.topology.sysfs import cores_near_interface

PERIOD_SECONDS = 0.2
#: Cores are assigned once in this many periods.
CORE_PERIODS = 5
#: A progress thread that uses less than this fraction of a core is not pinned.
LEAST_LOAD = 0.05
Job = tuple[int, str]


class Scheduler:
    def __init__(self, registry: ClientRegistry, config: Callable[[], Config]) -> None:
        self._registry, self._config = registry, config
        self._shares: defaultdict[str, RailShares] = defaultdict(RailShares)

    async def run(self) -> None:
        """Updates the policies periodically, and sleeps while all ranks are idle."""
        while True:
            await self._registry.changed.wait()
            psutil.cpu_percent(percpu=True)  # the next call measures from here
            for _ in range(CORE_PERIODS):
                self._registry.changed.clear()
                self._publish_limits()
                await asyncio.sleep(PERIOD_SECONDS)
            self._publish_placements()

    def _publish_limits(self) -> None:
        ranks, now = list(self._registry.ranks.values()), time.monotonic()
        limits: dict[Rank, dict[str, float]] = {rank: {} for rank in ranks}
        demands: defaultdict[str, dict[Job, dict[Rank, Demand]]] = defaultdict(dict)
        for rank in ranks:
            caps = (cap.max_weight for cap in self._config().cap if _matches(cap, rank))
            rank.cap_weight(filter(None, caps))
            for rail in {*rank.info.rails, *rank.usage.rails}:
                demands[rail].setdefault(rank.job, {})[rank] = _demand(rank, rail)
        for rail in demands.keys() & {name for _, name in socket.if_nameindex()}:
            jobs = demands[rail]
            for job, limit in self._job_limits(rail, jobs, now).items():
                for rank, share in divide(limit, jobs[job]).items():
                    limits[rank][rail] = max(share, LEAST_RATE)
        for rank in ranks:
            rank.send_policy(protocol.Policy(limits[rank], rank.policy.cores, rank.policy.spins))

    def _job_limits(
        self, rail: str, jobs: dict[Job, dict[Rank, Demand]], now: float
    ) -> dict[Job, float]:
        first = {job: next(iter(ranks)) for job, ranks in jobs.items()}
        demands = {job: _job_demand(first[job].weight, [*jobs[job].values()]) for job in jobs}
        limits = self._shares[rail].limits(demands, now)
        for cap in self._config().cap:
            capped = {job: demands[job] for job in jobs if _matches(cap, first[job])}
            for job, limit in divide(cap.rate, capped).items() if cap.rate else ():
                limits[job] = min(limits.get(job, math.inf), limit)
        return limits

    def _publish_placements(self) -> None:
        threads = {
            rank: cores.Thread(
                rank.usage.load,
                rank.usage.work,
                rank.info.cores,
                {core for rail in rank.usage.rails for core in cores_near_interface(rail)},
                rank.policy.cores[0] if rank.policy.cores else None,
            )
            for rank in self._registry.ranks.values()
            if rank.usage.load >= LEAST_LOAD
        }
        busy = [percent / 100 for percent in psutil.cpu_percent(percpu=True)]
        placements = cores.place(threads, busy, self._config().cores)
        for rank in self._registry.ranks.values():
            core, spins = placements.get(rank, cores.Placement())
            rank.send_policy(
                protocol.Policy(rank.policy.limits, [] if core is None else [core], spins)
            )
        if placements:
            self._registry.changed.set()  # run again, to unpin the threads if their ranks go silent


def _matches(cap: Cap, rank: Rank) -> bool:
    uid = rank.client.uid
    return cap.user in (None, str(uid), user_name(uid)) and fnmatchcase(rank.info.name, cap.job)


def _demand(rank: Rank, rail: str) -> Demand:
    use = rank.usage.rails.get(rail, protocol.RailUsage(0, 0, 0))
    rate_limited = use.paced > 0.5
    congested = use.busy > 0.5 and not rate_limited
    return Demand(1, use.bytes_per_second, congested, rate_limited)


def _job_demand(weight: float, ranks: Sequence[Demand]) -> Demand:
    rate_limited = any(rank.rate_limited for rank in ranks)
    congested = any(rank.congested for rank in ranks) and not rate_limited
    return Demand(weight, sum(rank.rate for rank in ranks), congested, rate_limited)
