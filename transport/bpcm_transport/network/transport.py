"""The Python side of the network transport: it owns the rails, and builds lanes over them."""

import os
import select
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from bpcm_transport.lane import Receiver, TransportError
from bpcm_transport.native.jit import callback, entry_point
from bpcm_transport.native.structs import Array
from bpcm_transport.native.system import MILLISECOND
from bpcm_transport.network import layout, progress, receiving, scheduler, sending
from bpcm_transport.network.layout import WINDOW_FRAGMENTS, Network, Path, Rail, StripedLane

MOST_RAILS = 63
#: How long the peer must answer elsewhere before a failed, or never working, path counts as dead.
DEAD_AFTER, NEVER_UP_AFTER = 300 * MILLISECOND, 2000 * MILLISECOND


class RailBinding(NamedTuple):
    """The fields of `Rail` that tie a rail to its transport. A driver is opened with them."""

    arrive: int
    network: int
    bit: int


class RailDriver(Protocol):
    """Owns one rail. See `ucx.rail` and `ethernet.rail`."""

    @property
    def state(self) -> Rail: ...

    #: What a peer passes to its own rail's `connect`.
    address: bytes
    #: One of these becomes readable when the armed rail has work.
    descriptors: set[int]
    transport: str
    #: The TCP addresses that it listens on.
    listeners: list[tuple[str, int]]

    @property
    def reaches_devices(self) -> bool:
        """Whether it can send from GPU memory and receive into it."""

    def register(self, address: int, nbytes: int) -> None:
        """Register memory with the NIC ahead of its use."""

    def receive_into_device(self, address: int, nbytes: int) -> None:
        """Use this GPU memory as receive buffers for payloads from peers' GPUs."""

    def close(self) -> None: ...


class Route(NamedTuple):
    """Describes a path. Both ends of a lane must list its routes in the same order."""

    rail: str
    remote: bytes
    bytes_per_second: float | None = None  # the initial bandwidth estimate
    standby: bool = False


class PathReport(NamedTuple):
    peer: int
    rail: str
    transport: str
    up: bool
    dead: bool  # the path has stayed down while the peer answered on another
    failures: int
    bytes_sent: int
    bytes_per_second: float | None  # None until the path has carried enough to be measured


class NetworkTransport:
    def __init__(
        self, job: int, rank: int, size: int, skips_zeros: bool, receiver: Receiver
    ) -> None:
        self.rails: dict[str, RailDriver] = {}
        self.lanes: dict[int, StripedLane] = {}
        self.routes: dict[int, list[Route]] = {}
        self._receiver = receiver
        self._remote_addresses: list[object] = []  # kept alive for the paths that point to them
        #: An eventfd that rings when `connecting_peers` has a new one.
        self.connection_doorbell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._troubled = np.zeros(size, np.int64)
        self._connecting = np.zeros(size, np.int64)
        self._events = select.epoll()
        self.state = Network.new(
            poll=callback(progress.poll),
            arm=callback(progress.arm),
            abort=callback(progress.abort),
            descriptor=self._events.fileno(),
            job=job,
            rank=rank,
            size=size,
            rails=Array.new(int, MOST_RAILS),
            lanes=Array.new(int, size),
            connecting=Array.over(int, self._connecting),
            connection_doorbell=self.connection_doorbell,
            troubled=Array.over(int, self._troubled),
            padding=Array.new(int, scheduler.SMALLEST_FRAGMENT // 8),
            skips_zeros=skips_zeros,
            unpacked=Array.new(int, layout.LARGEST_FRAGMENT // 8),
        )
        self._send, self._arrive = callback(sending.send), callback(receiving.arrive)
        self._add_lane = entry_point(progress.add_lane)

    def add_rail(self, name: str, open_driver: Callable[[RailBinding], RailDriver]) -> None:
        index = len(self.rails)
        driver = open_driver(RailBinding(self._arrive, self.state.address, 1 << index))
        if index == MOST_RAILS:
            driver.close()
            raise TransportError(f"a rank can use at most {MOST_RAILS} rails")
        self.rails[name] = driver
        for descriptor in driver.descriptors:
            self._events.register(descriptor, select.EPOLLIN)
        self.state.rails[index] = driver.state.address
        self.state.rail_count = index + 1

    def make_lane(self, peer: int, routes: Sequence[Route]) -> StripedLane:
        """The lane begins to connect when it is passed to `start`."""
        send_window = np.zeros(WINDOW_FRAGMENTS * layout.FRAGMENT_BYTES, np.uint8)
        lane = StripedLane.new(
            peer=peer,
            send=self._send,
            receiver=self._receiver,
            network=self.state.address,
            paths=Array.new(Path, len(routes) + 1),
            largest_fragment=min(rail.state.largest_fragment for rail in self.rails.values()),
            send_window=Array.over(int, send_window),
            reorder_buffer=Array.new(int, WINDOW_FRAGMENTS),
        )
        self.lanes[peer], self.routes[peer] = lane, []
        for route in routes:
            self.add_path(peer, route)
        return lane

    def add_path(self, peer: int, route: Route) -> None:
        """A started lane has room for one more path. Pass it to `start` again afterwards."""
        lane, remote = self.lanes[peer], np.frombuffer(route.remote, np.uint8).copy()
        self._remote_addresses.append(remote)
        path = lane.paths[lane.path_count]
        path.rail, path.remote = self.rails[route.rail].state, remote.ctypes.data
        path.estimate.rate = (route.bytes_per_second or 0) / 1e9 or scheduler.FIRST_RATE
        path.estimate.recent_ns = scheduler.FIRST_GUESS_WEIGHT
        path.estimate.recent_bytes = path.estimate.rate * path.estimate.recent_ns
        path.standby = route.standby
        self.routes[peer].append(route)
        lane.path_count += 1

    def start(self, lane: StripedLane) -> None:
        self._add_lane(lane.address)

    def connecting_peers(self) -> list[int]:
        """The peers that are trying to connect to this rank, which has no lane to them yet."""
        return [
            peer for peer in np.flatnonzero(self._connecting).tolist() if peer not in self.lanes
        ]

    def troubled(self) -> set[int]:
        """The peers to which a path is down, or from which an answer is outstanding."""
        return set(np.flatnonzero(self._troubled).tolist())

    def undelivered(self) -> list[int]:
        """The peers that have not yet acknowledged all that was sent to them."""
        return [peer for peer, lane in list(self.lanes.items()) if lane.acknowledged < lane.sent]

    def is_settled(self) -> bool:
        """Whether closing now would lose no acknowledgement on a rail that retransmits itself."""
        lanes = list(self.lanes.values())
        paths = (lane.paths[index] for lane in lanes for index in range(lane.path_count))
        retransmitting = (path for path in paths if path.up and path.rail.retransmits)
        return not any(path.ack_at or path.rail.unacked_packets for path in retransmitting)

    def confirm_alive(self, peer: int) -> None:
        """Record that the peer is known to be running, so that its silent paths count as failed."""
        self.lanes[peer].confirmed_alive_at = time.monotonic_ns()

    def silent_since(self, peer: int) -> int:
        """Since when (`time.monotonic_ns`) an answer from the peer has been outstanding; or 0."""
        return self.lanes[peer].silent_since

    def has_answered(self, peer: int) -> bool:
        return self.lanes[peer].heard_at != 0

    def has_working_rail(self, peer: int) -> bool:
        """Whether a path to the peer is up, other than a standby path."""
        return self.lanes[peer].paths_up > 0

    def has_hung_up(self, peer: int) -> bool:
        return self.has_answered(peer) and not any(path.up for path in self.report([peer]))

    def report(self, peers: Iterable[int] | None = None) -> list[PathReport]:
        return [
            PathReport(
                peer,
                route.rail,
                self.rails[route.rail].transport,
                bool(path.up),
                _is_dead(self.lanes[peer], path),
                path.failures,
                path.payload_bytes_sent,
                path.estimate.rate * 1e9
                if path.estimate.timed_ns > scheduler.AVERAGING_TIME
                else None,
            )
            for peer in list(self.routes if peers is None else peers)
            for index, route in enumerate(self.routes[peer])
            for path in [self.lanes[peer].paths[index]]
        ]

    def close(self) -> None:
        """Call it after the transport's `abort`, when no thread polls any more."""
        self._events.close()
        for rail in self.rails.values():
            rail.close()
        os.close(self.connection_doorbell)


def _is_dead(lane: StripedLane, path: Path) -> bool:
    if path.failures:
        return not path.up and lane.heard_at > path.failed_at + DEAD_AFTER
    return not path.up and lane.heard_at > lane.first_heard_at + NEVER_UP_AFTER
