"""Turns the ranks' reports and the operator's settings into each rank's policy."""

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
from bpcm.daemon.registry import Rank, Roster, user_name
from bpcm.daemon.shares import LEAST_RATE, Demand, RailShares, divide
from bpcm.topology.sysfs import cores_near_interface

PERIOD_SECONDS = 0.2
#: Cores are given out once in this many periods.
CORE_PERIODS = 5
#: A progress thread that takes less of a core is left where it is.
LEAST_LOAD = 0.05
Job = tuple[int, str]


class Scheduler:
    def __init__(self, roster: Roster, config: Callable[[], Config]) -> None:
        self._roster, self._config = roster, config
        self._shares: defaultdict[str, RailShares] = defaultdict(RailShares)
        self._placements: dict[Rank, cores.Placement] = {}

    async def run(self) -> None:
        """It sleeps for as long as all ranks are idle."""
        while True:
            await self._roster.news.wait()
            psutil.cpu_percent(percpu=True)  # the next call measures from here
            for _ in range(CORE_PERIODS):
                self._roster.news.clear()
                self._publish()
                await asyncio.sleep(PERIOD_SECONDS)
            self._place_threads()
            self._publish_placements()

    def _publish(self) -> None:
        ranks, now = list(self._roster.ranks.values()), time.monotonic()
        limits: dict[Rank, dict[str, float]] = {rank: {} for rank in ranks}
        users: defaultdict[str, defaultdict[Job, list[Rank]]] = defaultdict(
            lambda: defaultdict(list)
        )
        for rank in ranks:
            most = (cap.max_weight for cap in self._config().cap if _matches(cap, rank))
            rank.weight = min([rank.about.weight, *filter(None, most)])
            for rail in {*rank.about.rails, *rank.usage.rails}:
                users[rail][rank.job].append(rank)
        for _, rail in socket.if_nameindex():
            jobs = {job: {r: _demand(r, rail) for r in rs} for job, rs in users[rail].items()}
            for job, limit in self._job_limits(rail, jobs, now).items() if jobs else ():
                for rank, share in divide(limit, jobs[job]).items():
                    limits[rank][rail] = max(share, LEAST_RATE)
        for rank in ranks:
            rank.adopt(protocol.Policy(limits[rank], rank.policy.cores, rank.policy.spins))

    def _job_limits(
        self, rail: str, jobs: dict[Job, dict[Rank, Demand]], now: float
    ) -> dict[Job, float]:
        first = {job: next(iter(ranks)) for job, ranks in jobs.items()}
        demands = {job: _together(first[job].weight, [*jobs[job].values()]) for job in jobs}
        limits = self._shares[rail].limits(demands, now)
        for cap in self._config().cap:
            capped = {job: demands[job] for job in jobs if _matches(cap, first[job])}
            for job, limit in divide(cap.rate, capped).items() if cap.rate else ():
                limits[job] = min(limits.get(job, math.inf), limit)
        return limits

    def _place_threads(self) -> None:
        threads = {
            rank: cores.Thread(
                rank.usage.load,
                rank.usage.work,
                rank.about.cores,
                {core for rail in rank.usage.rails for core in cores_near_interface(rail)},
                self._placements.get(rank, cores.Placement()).core,
            )
            for rank in self._roster.ranks.values()
            if rank.usage.load >= LEAST_LOAD
        }
        busy = [percent / 100 for percent in psutil.cpu_percent(percpu=True)]
        self._placements = cores.place(threads, busy, self._config().cores)
        if self._placements:
            self._roster.news.set()  # so that they are taken back even if no more is heard

    def _publish_placements(self) -> None:
        for rank in list(self._roster.ranks.values()):
            core, spins = self._placements.get(rank, cores.Placement())
            rank.adopt(protocol.Policy(rank.policy.limits, [] if core is None else [core], spins))


def _matches(cap: Cap, rank: Rank) -> bool:
    uid = rank.client.uid
    return cap.user in (None, str(uid), user_name(uid)) and fnmatchcase(rank.about.name, cap.job)


def _demand(rank: Rank, rail: str) -> Demand:
    use = rank.usage.rails.get(rail, protocol.RailUsage(0, 0, 0))
    by_limit = use.paced > 0.5
    return Demand(1, use.bytes_per_second, use.busy > 0.5 and not by_limit, by_limit)


def _together(weight: float, ranks: Sequence[Demand]) -> Demand:
    by_limit = any(rank.by_limit for rank in ranks)
    by_network = any(rank.by_network for rank in ranks) and not by_limit
    return Demand(weight, sum(rank.rate for rank in ranks), by_network, by_limit)
