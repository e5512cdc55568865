"""The client registry: the ranks that are attached to the daemon, and queries of their status."""

import asyncio
import functools
import itertools
import pwd
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from bpcm.daemon import protocol
from bpcm.daemon.admission import Client
from bpcm.daemon.reports import JobStatus, RankStatus

ANSWER_SECONDS = 1.0
#: An older usage report counts as idle, because a stopped process cannot report that it is.
STALE_SECONDS = 0.7
_IDLE = protocol.Usage({}, 0, 0)


@functools.lru_cache(1024)
def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


@dataclass(eq=False)
class Rank:
    client: Client
    info: protocol.Attach
    #: The weight that the job asked for, lowered by the operator's caps.
    weight: float
    policy: protocol.Policy = field(default_factory=protocol.Policy)
    reported: protocol.Usage = field(default_factory=lambda: _IDLE)
    reported_at: float = 0
    answers: dict[int, asyncio.Future[protocol.Answer]] = field(default_factory=dict)

    @property
    def job(self) -> tuple[int, str]:
        """Includes the uid, so that nobody can pose as part of another user's job."""
        return self.client.uid, self.info.job

    @property
    def usage(self) -> protocol.Usage:
        return self.reported if time.monotonic() < self.reported_at + STALE_SECONDS else _IDLE

    def cap_weight(self, caps: Iterable[float]) -> None:
        self.weight = min([self.info.weight, *caps])

    def send_policy(self, policy: protocol.Policy) -> None:
        if policy != self.policy and self.client.send(policy):
            self.policy = policy


class ClientRegistry:
    def __init__(self) -> None:
        self.ranks: dict[Client, Rank] = {}
        #: Wakes the scheduler when a rank has attached, detached or reported its usage.
        self.changed = asyncio.Event()
        self._numbers = itertools.count()

    def handle(
        self, request: protocol.Attach | protocol.Usage | protocol.Answer, client: Client
    ) -> protocol.Reply | None:
        rank = self.ranks.get(client)
        match request:
            case protocol.Attach():
                self.ranks[client] = Rank(client, request, request.weight)
                self.changed.set()
                return protocol.Policy()
            case protocol.Usage() if rank:
                rank.reported, rank.reported_at = request, time.monotonic()
                self.changed.set()
            case protocol.Answer(number) if rank:
                if (answer := rank.answers.pop(number, None)) and not answer.done():
                    answer.set_result(request)
            case _:
                return protocol.Refused("this connection is not attached", try_again=True)
        return None

    def remove(self, client: Client) -> None:
        if self.ranks.pop(client, None):
            self.changed.set()

    async def status(
        self, ranks: Iterable[Rank], trace: protocol.GetTrace | None = None
    ) -> list[JobStatus]:
        """Asks each rank for its report, with its timeline for a `trace`. Groups them by job."""
        number, answers = next(self._numbers), {}
        for rank in list(ranks):
            answers[rank] = rank.answers[number] = asyncio.get_running_loop().create_future()
            cursor = trace.cursors.get(rank.info.rank) if trace else None
            rank.client.send(protocol.Ask(number, trace is not None, cursor))
        if answers:
            await asyncio.wait(answers.values(), timeout=ANSWER_SECONDS)
        jobs: dict[tuple[int, str], JobStatus] = {}
        for rank in sorted(answers, key=lambda rank: (rank.job, rank.info.rank)):
            rank.answers.pop(number, None)
            if rank.client in self.ranks:
                info, user = rank.info, user_name(rank.client.uid)
                job = JobStatus(info.job, info.name, user, info.size, rank.weight, [])
                jobs.setdefault(rank.job, job).ranks.append(_status_of(rank, answers[rank]))
        return list(jobs.values())


def _status_of(rank: Rank, answer: asyncio.Future[protocol.Answer]) -> RankStatus:
    if not answer.done():
        return RankStatus(rank.info.rank, rank.client.pid, None)
    reply = answer.result()
    return RankStatus(rank.info.rank, rank.client.pid, reply.report, reply.timeline)
