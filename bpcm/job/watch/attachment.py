"""A rank's lasting connection to its daemon: policy comes down it, and reports go up.

No operation waits for it. ZeroMQ connects again whenever there is a daemon, and the rank then says
anew who it is, so the daemon need remember nothing.
"""

import asyncio
import logging
import os
import time
from contextlib import suppress

import zmq
from zmq.utils.monitor import parse_monitor_message

from bpcm.background import contained
from bpcm.config import Config
from bpcm.daemon import protocol
from bpcm.daemon.client import DaemonClient
from bpcm.job.health import Health
from bpcm.job.network import Network
from bpcm.job.watch.meter import Meter
from bpcm.job.watch.reporting import report_of
from bpcm.job.watch.tracing import Tracer

log = logging.getLogger("bpcm")


class Attachment:
    def __init__(
        self,
        health: Health,
        network: Network | None,
        daemon: DaemonClient,
        config: Config,
        who: protocol.Register,
    ) -> None:
        self._health, self._network, self._daemon = health, network, daemon
        self._path = os.path.abspath(config.socket)
        self._rails = network.striping.rails if network else {}
        self._allowed = sorted(os.sched_getaffinity(0))
        self._attach = protocol.Attach(
            who.job, who.name, who.rank, who.size, config.weight, list(self._rails), self._allowed
        )
        self._meter, self._tracer = Meter(health.runner, self._rails), Tracer(health)
        self._policy = protocol.Policy()
        self._connected = self._refused = False

    async def start(self) -> None:
        self._link = link = self._health.channel.context.socket(zmq.DEALER)
        link.linger, link.immediate, link.sndhwm = 0, True, 16
        link.reconnect_ivl, link.reconnect_ivl_max, link.handshake_ivl = 100, 1000, 0
        events = zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self._monitor = link.get_monitor_socket(events)
        with suppress(zmq.ZMQError):  # no daemon can listen on such a path either
            link.connect(f"ipc://{self._path}")
        supervise = self._health.channel.supervise
        self._tasks = [
            supervise("the daemon's connection", f()) for f in (self._follow, self._listen)
        ]
        # Or a child that is forked at once would keep a connection that is not yet known of.
        deadline = time.monotonic() + 0.5
        while self._daemon.present and not self._connected and time.monotonic() < deadline:
            await asyncio.sleep(0.001)

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        self._send(protocol.Deregister(self._attach.job, self._attach.rank))
        self._obey(protocol.Policy(self._policy.limits))
        self._health.channel.other_connections.clear()
        self._link.disable_monitor()
        self._monitor.close(0)
        self._link.close()

    def tick(self) -> None:
        self._tracer.tick()
        if usage := self._meter.tick():
            self._send(usage)
        if self._refused:
            self._refused = not self._send(self._attach)

    async def _follow(self) -> None:
        connections = self._health.channel.other_connections
        while True:
            event = parse_monitor_message(await self._monitor.recv_multipart())
            if event["event"] == zmq.EVENT_CONNECTED:
                connections[:] = [event["value"]]
            elif event["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._connected = True
                self._refused = not self._send(self._attach)
            else:
                connections.clear()
                if self._connected:
                    log.info("the daemon has gone; carrying on until it is back")
                self._connected = self._daemon.present = False
                self._obey(protocol.Policy())

    async def _listen(self) -> None:
        while True:
            data = await self._link.recv()
            # A message that cannot be read is from a later daemon.
            with contained("answering the daemon"), suppress(ValueError):
                match protocol.unpack(data, protocol.Reply):
                    case protocol.Policy() as policy if self._connected:
                        self._daemon.present = True
                        self._obey(policy)
                    case protocol.Ask(number, wants_timeline, cursor):
                        report = report_of(self._health, self._network, self._meter, self._policy)
                        timeline = self._tracer.read(cursor) if wants_timeline else None
                        self._send(protocol.Answer(number, report, timeline))
                    case protocol.Refused(try_again=True):
                        self._refused = True

    def _obey(self, policy: protocol.Policy) -> None:
        runner, before, self._policy = self._health.runner, self._policy, policy
        for name, rail in self._rails.items():
            rail.state.limit = policy.limits.get(name, 0) / 1e9
        if policy.limits != before.limits:
            runner.wake()
        runner.allow_spinning(policy.spins)
        if policy.cores != before.cores:
            with suppress(OSError):  # its cpuset has changed
                thread = runner.progress_thread.native_id or 0
                os.sched_setaffinity(thread, policy.cores or self._allowed)

    def _send(self, message: protocol.Message) -> bool:
        if not self._connected:
            return False
        sending = asyncio.ensure_future(self._link.send(protocol.pack(message), zmq.DONTWAIT))
        return not sending.exception()
