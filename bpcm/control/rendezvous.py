"""The one meeting of all ranks: each says `Hello` to rank 0, which answers them all alike."""

import os
import socket
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import zmq

from bpcm.addresses import endpoint, listening_address, resolve
from bpcm.control.launch import Launch
from bpcm.control.protocol import LARGEST_MESSAGE, Hello, Invitation, Verdict, pack, unpack
from bpcm.errors import StartupError, name_ranks

Outcome = Invitation | Verdict
Decide = Callable[[list[Hello]], Outcome]

#: How much longer than rank 0 the others wait, so that they hear from it who is missing.
GRACE_SECONDS = 1.0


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
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        from torch.distributed import TCPStore

        store = TCPStore(launch.host, launch.port, timeout=timedelta(seconds=60))
        return StoreRendezvous(store, launch.rank, launch.size)
    return SocketRendezvous(launch)


def _missing(ranks: list[int], seconds: float) -> Verdict:
    return Verdict.of(StartupError(f"{name_ranks(ranks)} did not join within {seconds:.3g} s"))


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
        return Verdict.of(StartupError(f"rank 0 did not answer at {place} within {seconds:.3g} s"))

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
                outcome = next(problems, None) or _missing(absent, deadline - start)
                break
            guest, *_, data = link.recv_multipart()
            if new := unpack(data, Hello):
                guests.append(guest)
                deadline = min(deadline, time.monotonic() + new.seconds_left)
                outcome = _conflict(new, hellos, self.size)
                hellos[new.rank] = new
        outcome = outcome or decide([hellos[rank] for rank in range(self.size)])
        link.linger, answer = 5000, zmq.Frame(pack(outcome))
        for guest in guests:
            link.send_multipart([guest, answer], copy=False)
        return outcome


def _conflict(new: Hello, hellos: dict[int, Hello], size: int) -> Verdict | None:
    if new.size != size or not 0 <= new.rank < size:
        problem = (
            f"rank {new.rank} on {new.host} expects {new.size} ranks, but rank 0 expects {size}"
        )
    elif new.rank in hellos:
        problem = f"two processes are rank {new.rank}: on {hellos[new.rank].host} and on {new.host}"
    else:
        return None
    return Verdict.of(StartupError(problem))


class StoreRendezvous:
    """The ranks meet in a torch.distributed store."""

    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self.rank, self.size = store, rank, size
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        self.host = (
            getattr(store, "host", None) or os.environ.get("MASTER_ADDR") or socket.gethostname()
        )

    def meet(self, hello: Hello, decide: Decide) -> Outcome:
        # The store outlives both a communicator and a restart of the job.
        prefix = f"bpcm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        prefix += f"/{self._store.add(f'{prefix}/visits/{self.rank}', 1)}"
        keys = [f"{prefix}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], pack(hello))
        if self.rank == 0 and self._appear(keys, hello.seconds_left):
            hellos = [unpack(self._store.get(key), Hello) for key in keys]
            outcome = decide(hellos) if all(hellos) else _UNREADABLE
            self._store.set(f"{prefix}/outcome", pack(outcome))
            return outcome
        if self.rank and self._appear([f"{prefix}/outcome"], hello.seconds_left):
            return unpack(self._store.get(f"{prefix}/outcome"), Outcome) or _UNREADABLE
        absent = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
        outcome = hello.problem or _missing(absent or [0], hello.seconds_left)
        self._store.set(f"{prefix}/outcome", pack(outcome))
        return outcome

    def _appear(self, keys: list[str], seconds: float) -> bool:
        """The store's own wait would ignore Ctrl-C."""
        deadline, pause = time.monotonic() + seconds, 0.001
        while not self._store.check(keys):
            if time.monotonic() > deadline:
                return False
            time.sleep(pause)
            pause = min(pause * 1.2, 0.2)
        return True


_UNREADABLE = Verdict.of(StartupError("the ranks run different versions of BPCM"))
