"""The rendezvous: each rank sends a `Hello` to rank 0, which sends all of them the same outcome."""

import os
import sys
import time
from datetime import timedelta
from typing import Protocol

import zmq
from msgspec.structs import replace

from bpcm.addresses import endpoint, listening_address, resolve
from bpcm.control.launch import Launch
from bpcm.control.outcome import GRACE_SECONDS, Decide, Outcome, duplicate, missing, wrong_size
from bpcm.control.protocol import LARGEST_MESSAGE, ErrorReport, Hello, pack, unpack
from bpcm.control.store_rendezvous import StoreRendezvous
from bpcm.errors import StartupError

#: Ranks that start together often connect just before rank 0 listens, so retries begin quickly.
QUICK_RETRY_SECONDS = 0.25


class Rendezvous(Protocol):
    rank: int
    size: int
    #: A host on the management network. Ranks find their own address by the route to it.
    host: str

    def meet(self, hello: Hello, decide: Decide) -> Outcome:
        """Waits for all ranks. Rank 0 calls `decide` with their hellos, in the order of ranks."""


def for_launch(launch: Launch) -> Rendezvous:
    """Uses torch's store if there is one, because that store already occupies MASTER_PORT."""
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
    """Rank 0 listens on MASTER_PORT until the rendezvous is over."""

    def __init__(self, launch: Launch) -> None:
        self.rank, self.size = launch.rank, launch.size
        self.host, self._port = launch.host, launch.port

    def meet(self, hello: Hello, decide: Decide) -> Outcome:
        if self.size == 1:
            return decide([hello])
        kind, address = zmq.DEALER if self.rank else zmq.ROUTER, resolve(self.host)
        with zmq.Context() as context, context.socket(kind) as sock:
            sock.linger, sock.maxmsgsize, sock.ipv6 = 0, LARGEST_MESSAGE, ":" in address
            if self.rank:
                return self._join(sock, endpoint(address, self._port), hello)
            return self._serve(sock, hello, decide)

    def _join(self, sock: zmq.Socket[bytes], server: str, hello: Hello) -> Outcome:
        deadline = time.monotonic() + hello.seconds_left
        # The hello is sent only once connected, so that its `seconds_left` is current on arrival.
        if _connect(sock, server, deadline):
            seconds_left = max(deadline - time.monotonic(), 0)
            sock.send(pack(replace(hello, seconds_left=seconds_left)))
            if sock.poll(int((seconds_left + GRACE_SECONDS) * 1000)):
                outcome: Outcome | None = unpack(sock.recv(), Outcome)
                if outcome:
                    return outcome
        where = f"{self.host}:{self._port}"
        text = f"rank 0 did not answer at {where} within {hello.seconds_left:.3g} s"
        return ErrorReport.of(StartupError(text))

    def _serve(self, sock: zmq.Socket[bytes], hello: Hello, decide: Decide) -> Outcome:
        sock.backlog = self.size
        try:
            sock.bind(endpoint(listening_address(self.host), self._port))
        except zmq.ZMQError as error:
            raise StartupError(
                f"rank 0 cannot listen on MASTER_ADDR and MASTER_PORT: {error}"
            ) from None
        start = time.monotonic()
        deadline = start + hello.seconds_left
        hellos, clients = {0: hello}, []
        outcome: Outcome | None = None
        while not outcome and len(hellos) < self.size:
            if not sock.poll(_milliseconds_until(deadline)):
                absent = [rank for rank in range(self.size) if rank not in hellos]
                problems = (h.problem for h in hellos.values() if h.problem)
                outcome = next(problems, None) or missing(absent, deadline - start)
                break
            client, *_, data = sock.recv_multipart()
            if new := unpack(data, Hello):
                clients.append(client)
                deadline = min(deadline, time.monotonic() + new.seconds_left)
                old = hellos.get(new.rank)
                outcome = wrong_size(new, self.size) or (duplicate(old, new) if old else None)
                hellos[new.rank] = new
        outcome = outcome or decide([hellos[rank] for rank in range(self.size)])
        sock.linger, answer = 5000, zmq.Frame(pack(outcome))
        for client in clients:
            sock.send_multipart([client, answer], copy=False)
        return outcome


def _connect(sock: zmq.Socket[bytes], server: str, deadline: float) -> bool:
    """Retries every 1 to 4 ms at first, and then every 10 to 100 ms. False if time runs out."""
    quick_until = min(time.monotonic() + QUICK_RETRY_SECONDS, deadline)
    with sock.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED) as monitor:
        for intervals, until in (((1, 4), quick_until), ((10, 100), deadline)):
            sock.reconnect_ivl, sock.reconnect_ivl_max = intervals
            sock.connect(server)
            if connected := monitor.poll(_milliseconds_until(until)):
                break
            sock.disconnect(server)  # new intervals apply only to a new connect()
        sock.disable_monitor()
    return bool(connected)


def _milliseconds_until(deadline: float) -> int:
    return int(max(deadline - time.monotonic(), 0) * 1000)
