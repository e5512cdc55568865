"""Listens on the daemon's sockets, and dispatches each request to the part that answers it."""

import asyncio
import os
import socket
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import closing, contextmanager
from typing import Any

import msgspec
import zmq.asyncio

from bpcm.config import Config
from bpcm.daemon import protocol
from bpcm.daemon.admission import AdmissionControl, Client
from bpcm.daemon.broker import send_packet_socket
from bpcm.daemon.cluster import Cluster
from bpcm.daemon.rails import Interfaces, require_interfaces
from bpcm.daemon.registry import ClientRegistry
from bpcm.daemon.reports import NodeStatus
from bpcm.daemon.service import NodeService
from bpcm.errors import ConfigError

#: A status is reused for this long, so that many clients cannot flood ranks and peer daemons.
FRESH_SECONDS = 0.2


class Node:
    def __init__(self, config: Config, router: zmq.asyncio.Socket) -> None:
        self.service, self.registry = NodeService(config, keeps_history=True), ClientRegistry()
        self.status = _CachedStatus(self._ask_ranks)
        self._cluster_status = _CachedStatus(self._ask_peers)
        self._cluster: Cluster | None = None
        self.admission = AdmissionControl(
            router, f"ipc://{config.socket}", protocol.Request, self.handle, self.registry.remove
        )

    @contextmanager
    def open_cluster(self) -> Iterator[Cluster]:
        """Listens for other daemons. A reload closes this listener and opens a new one."""
        with closing(Cluster(self.service.config, self.handle)) as self._cluster:
            try:
                yield self._cluster
            finally:
                self._cluster = None

    def handle(
        self, request: protocol.Request, client: Client
    ) -> protocol.Reply | Awaitable[protocol.Reply] | None:
        match request:
            case protocol.Attach() | protocol.Usage() | protocol.Answer():
                return self.registry.handle(request, client)
            case protocol.Deregister():
                self.registry.remove(client)
                return protocol.Done()
            case protocol.GetStatus(cluster=True) if not (self._cluster and self._cluster.peers):
                return protocol.Refused("the daemon knows no others: set its key_file and peers")
            case protocol.GetStatus(cluster):
                return self._cluster_status() if cluster and client.is_local else self.status()
            case protocol.GetTrace():
                return self._trace(request, client)
            case protocol.OpenPort():
                return self._open_port(request, client.uid)
        return self.service.handle(request, client.uid)

    async def _open_port(self, request: protocol.OpenPort, uid: int) -> protocol.Reply:
        config = self.service.config
        try:
            # Only the daemon's config counts. Otherwise a job could get raw access to any NIC.
            require_interfaces([*(config.rails or ()), *config.link_rails])
            allowed = Interfaces().ethernet_rails(config.rails or (), config.link_rails)
            if request.rail not in allowed:
                raise ConfigError(f"{request.rail} is not one of the daemon's link-layer rails")
            await asyncio.to_thread(send_packet_socket, request, uid)
        except ConfigError as error:
            return protocol.Refused(str(error))
        return protocol.Done()

    async def _ask_ranks(self) -> protocol.Status:
        ranks = self.registry.ranks.values()
        jobs = await self.registry.status(ranks)
        rails = self.service.rail_status(rail for rank in ranks for rail in rank.info.rails)
        refused = self.admission.refused + (self._cluster.refused if self._cluster else 0)
        return protocol.Status([NodeStatus(self._host, None, rails, jobs, refused)])

    async def _ask_peers(self) -> protocol.Status:
        assert self._cluster
        peers = self._cluster.ask(range(len(self._cluster.peers)), protocol.GetStatus())
        ours, theirs = await asyncio.gather(self.status(), peers)
        # Nodes usually share one config file, so this node is likely to be among its own peers.
        return protocol.Status([*ours.nodes, *(n for n in theirs if n.host != self._host)])

    async def _trace(self, request: protocol.GetTrace, client: Client) -> protocol.Reply:
        uid = client.uid if client.is_local else request.uid
        ranks = [rank for rank in self.registry.ranks.values() if rank.info.job == request.job]
        allowed = [rank for rank in ranks if uid in (rank.client.uid, 0, os.geteuid())]
        if ranks and not allowed:
            return protocol.Refused(f"job {request.job} belongs to another user")
        jobs = self.registry.status(allowed, request)
        if not self._cluster or not client.is_local:
            return protocol.Status([NodeStatus(self._host, jobs=await jobs)])
        forwarded = msgspec.structs.replace(request, peers=[], uid=uid)
        peers = {peer for peer in request.peers if peer < len(self._cluster.peers)}
        ours, theirs = await asyncio.gather(jobs, self._cluster.ask(peers, forwarded))
        return protocol.Status([NodeStatus(self._host, jobs=ours), *theirs])

    @property
    def _host(self) -> str:
        return self.service.config.node or socket.gethostname()


class _CachedStatus:
    """Callers within FRESH_SECONDS of each other share one query and its result."""

    def __init__(self, make: Callable[[], Coroutine[Any, Any, protocol.Status]]) -> None:
        self._make, self._made_at = make, 0.0
        self._task: asyncio.Task[protocol.Status] | None = None

    async def __call__(self) -> protocol.Status:
        is_stale = time.monotonic() > self._made_at + FRESH_SECONDS
        if not self._task or (self._task.done() and is_stale):
            self._task, self._made_at = asyncio.create_task(self._make()), time.monotonic()
        return await asyncio.shield(self._task)
