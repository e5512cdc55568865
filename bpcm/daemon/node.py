"""Answers each request that comes to the daemon."""

import asyncio
import os
import socket
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import msgspec

from bpcm.config import Config
from bpcm.daemon import protocol
from bpcm.daemon.admission import Client, Gate
from bpcm.daemon.broker import lend
from bpcm.daemon.cluster import Cluster
from bpcm.daemon.rails import Interfaces, require_interfaces
from bpcm.daemon.registry import Roster
from bpcm.daemon.reports import NodeStatus
from bpcm.daemon.service import NodeService
from bpcm.errors import ConfigError

#: However many ask, ranks and other daemons are asked no more often.
FRESH_SECONDS = 0.2


class Node:
    gate: Gate

    def __init__(self, config: Config) -> None:
        self.service, self.roster = NodeService(config, keeps_history=True), Roster()
        self.cluster: Cluster | None = None
        self.status, self._cluster_status = _Shared(self._ask_ranks), _Shared(self._ask_peers)

    def handle(
        self, request: protocol.Request, client: Client
    ) -> protocol.Reply | Awaitable[protocol.Reply] | None:
        match request:
            case protocol.Attach() | protocol.Usage() | protocol.Answer():
                return self.roster.handle(request, client)
            case protocol.Deregister():
                self.roster.forget(client)
                return protocol.Done()
            case protocol.GetStatus(cluster=True) if not (self.cluster and self.cluster.peers):
                return protocol.Refused("the daemon knows no others: set its key_file and peers")
            case protocol.GetStatus(cluster):
                return self._cluster_status() if cluster and client.uid >= 0 else self.status()
            case protocol.GetTrace():
                return self._trace(request, client)
            case protocol.LendPort():
                return self._lend(request, client.uid)
        return self.service.handle(request, client.uid)

    async def _lend(self, request: protocol.LendPort, uid: int) -> protocol.Reply:
        config = self.service.config
        try:
            # Only the daemon's config counts. Otherwise a job could get raw access to any NIC.
            require_interfaces([*(config.rails or ()), *config.link_rails])
            allowed = Interfaces().ethernet_rails(config.rails or (), config.link_rails)
            if request.rail not in allowed:
                raise ConfigError(f"{request.rail} is not one of the daemon's link-layer rails")
            await asyncio.to_thread(lend, request, uid)
        except ConfigError as error:
            return protocol.Refused(str(error))
        return protocol.Done()

    async def _ask_ranks(self) -> protocol.Status:
        ranks = self.roster.ranks.values()
        jobs = await self.roster.status(ranks, lambda number, _: protocol.Ask(number))
        rails = self.service.rail_status(rail for rank in ranks for rail in rank.about.rails)
        refused = self.gate.refused + (self.cluster.gate.refused if self.cluster else 0)
        return protocol.Status([NodeStatus(self._host, None, rails, jobs, refused)])

    async def _ask_peers(self) -> protocol.Status:
        assert self.cluster
        peers = self.cluster.ask(range(len(self.cluster.peers)), protocol.GetStatus())
        ours, theirs = await asyncio.gather(self.status(), peers)
        # One config file serves all nodes, so this one is likely among its own peers.
        return protocol.Status([*ours.nodes, *(n for n in theirs if n.host != self._host)])

    async def _trace(self, request: protocol.GetTrace, client: Client) -> protocol.Reply:
        uid = client.uid if client.uid >= 0 else request.uid
        ranks = [rank for rank in self.roster.ranks.values() if rank.about.job == request.job]
        allowed = [rank for rank in ranks if uid in (rank.client.uid, 0, os.geteuid())]
        if ranks and not allowed:
            return protocol.Refused(f"job {request.job} belongs to another user")
        jobs = self.roster.status(
            allowed,
            lambda number, rank: protocol.Ask(number, True, request.cursors.get(rank.about.rank)),
        )
        if not self.cluster or client.uid < 0:
            return protocol.Status([NodeStatus(self._host, jobs=await jobs)])
        onward = msgspec.structs.replace(request, peers=[], uid=uid)
        peers = {peer for peer in request.peers if peer < len(self.cluster.peers)}
        ours, theirs = await asyncio.gather(jobs, self.cluster.ask(peers, onward))
        return protocol.Status([NodeStatus(self._host, jobs=ours), *theirs])

    @property
    def _host(self) -> str:
        return self.service.config.node or socket.gethostname()


class _Shared:
    """Gives all who ask at about the same time one result."""

    def __init__(self, make: Callable[[], Coroutine[Any, Any, protocol.Status]]) -> None:
        self._make, self._made_at = make, 0.0
        self._task: asyncio.Task[protocol.Status] | None = None

    async def __call__(self) -> protocol.Status:
        if not self._task or (
            self._task.done() and time.monotonic() > self._made_at + FRESH_SECONDS
        ):
            self._task, self._made_at = asyncio.create_task(self._make()), time.monotonic()
        return await asyncio.shield(self._task)
