"""The one meeting of all ranks: each says `Hello` to rank 0, which answers them all alike."""

import os
import sys
import time
from datetime import timedelta
from typing import Protocol

import zmq

from bpcm.addresses import endpoint, listening_address, resolve
from bpcm.control.launch import Launch
from bpcm.control.meeting import GRACE_SECONDS, Decide, Outcome, duplicate, missing, wrong_size
from bpcm.control.protocol import LARGEST_MESSAGE, ErrorReport, Hello, pack, unpack
from bpcm.control.store_rendezvous import StoreRendezvous
from bpcm.errors import StartupError


class Rendezvous(Protocol):
    rank: int
    size: int
    #: A host on the network that the ranks meet over.
    host: str

    def meet(self, hello: Hello, decide: Decide) -> Outcome:
        """`decide` runs on rank 0, and is given the ranks in order."""


def for_launch(launch: Launch) -> Rendezvous:
    """Where torch already listens on MASTER_PORT, the ranks meet in its store."""
    distributed = sys.modules.get("torch.distributed")
    if (
        distributed
        and distributed.is_initialized()
        and (distributed.get_rank(), distributed.get_world_size()) == (launch.rank, launch.size)
    ):
        return StoreRendezvous(distributed.group.WORLD.get_group_store(), launch.rank, launch.size)
    is_launchers_port = os.environ.get("MASTER_PORT", "").strip() == str(launch.port)
    if is_launchers_port and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        from torch.distributed import TCPStore

        store = TCPStore(launch.host, launch.port, timeout=timedelta(seconds=60))
        return StoreRendezvous(store, launch.rank, launch.size)
    return SocketRendezvous(launch)


class SocketRendezvous:
    """Rank 0 listens on MASTER_PORT for as long as the meeting lasts."""

    def __init__(self, launch: Launch) -> None:
        self.rank = launch.rank
        self.size = launch.size
        self.host = launch.host
        self._port = launch.port

    def meet(self, hello: Hello, decide: Decide) -> Outcome:
        if self.size == 1:
            return decide([hello])
        kind = zmq.DEALER if self.rank else zmq.ROUTER
        with zmq.Context() as context, context.socket(kind) as link:
            link.linger, link.maxmsgsize, link.ipv6 = 0, LARGEST_MESSAGE, ":" in resolve(self.host)
            return self._visit(link, hello) if self.rank else self._host(link, hello, decide)

    def _visit(self, link: zmq.Socket[bytes], hello: Hello) -> Outcome:
        link.reconnect_ivl, link.reconnect_ivl_max = 10, 100
        seconds = hello.seconds_left
        deadline = time.monotonic() + seconds
        with link.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor:
            link.connect(endpoint(resolve(self.host), self._port))
            connected = monitor.poll(int(seconds * 1000))
            link.disable_monitor()
        if connected:
            hello.seconds_left = max(deadline - time.monotonic(), 0)
            link.send(pack(hello))
            if link.poll(int((hello.seconds_left + GRACE_SECONDS) * 1000)):
                outcome: Outcome | None = unpack(link.recv(), Outcome)
                if outcome:
                    return outcome
        place = f"{self.host}:{self._port}"
        return ErrorReport.of(
            StartupError(f"rank 0 did not answer at {place} within {seconds:.3g} s")
        )

    def _host(self, link: zmq.Socket[bytes], hello: Hello, decide: Decide) -> Outcome:
        link.backlog = self.size
        try:
            link.bind(endpoint(listening_address(self.host), self._port))
        except zmq.ZMQError as error:
            raise StartupError(
                f"rank 0 cannot listen on MASTER_ADDR and MASTER_PORT: {error}"
            ) from None
        start = time.monotonic()
        deadline = start + hello.seconds_left
        hellos, guests = {0: hello}, []
        outcome: Outcome | None = None
        while not outcome and len(hellos) < self.size:
            if not link.poll(int(max(deadline - time.monotonic(), 0) * 1000)):
                absent = [rank for rank in range(self.size) if rank not in hellos]
                problems = (h.problem for h in hellos.values() if h.problem)
                outcome = next(problems, None) or missing(absent, deadline - start)
                break
            guest, *_, data = link.recv_multipart()
            if new := unpack(data, Hello):
                guests.append(guest)
                deadline = min(deadline, time.monotonic() + new.seconds_left)
                old = hellos.get(new.rank)
                outcome = wrong_size(new, self.size) or (duplicate(old, new) if old else None)
                hellos[new.rank] = new
        outcome = outcome or decide([hellos[rank] for rank in range(self.size)])
        link.linger, answer = 5000, zmq.Frame(pack(outcome))
        for guest in guests:
            link.send_multipart([guest, answer], copy=False)
        return outcome
