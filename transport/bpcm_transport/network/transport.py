"""Builds striped lanes over a set of rails."""

import select
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from bpcm_transport.native.jit import callback, entry_point
from bpcm_transport.native.structs import Array
from bpcm_transport.network import forecast, receiving, sending, tending
from bpcm_transport.network.layout import (
    FRAGMENT_BYTES,
    WINDOW_FRAGMENTS,
    Network,
    Path,
    Rail,
    StripedLane,
)


class RailDriver(Protocol):
    """What a network transport provides for each rail."""

    @property
    def state(self) -> Rail: ...

    #: What a peer passes to its own rail's `connect`.
    address: bytes
    #: Readable when the armed rail has work.
    descriptor: int
    transport: str

    def close(self) -> None: ...


class Route(NamedTuple):
    """Both ends of a lane must list its routes in the same order."""

    rail: str
    remote: bytes


class PathReport(NamedTuple):
    peer: int
    rail: str
    transport: str
    up: bool
    bytes_sent: int
    bytes_per_second: float


class Striping:
    def __init__(self, job: int, rank: int, size: int, rails: Mapping[str, RailDriver]) -> None:
        self.rails = rails
        self.lanes: dict[int, StripedLane] = {}
        self._routes: dict[int, Sequence[Route]] = {}
        self._memory: list[object] = []
        self._events = select.epoll()
        self.state = Network.new(
            poll=callback(tending.poll),
            arm=callback(tending.arm),
            descriptor=self._events.fileno(),
            job=job,
            rank=rank,
            size=size,
            rails=Array.over(int, np.array([r.state.address for r in rails.values()], np.int64)),
            rail_count=len(rails),
            lanes=Array.new(int, size),
        )
        for rail in rails.values():
            rail.state.arrive, rail.state.network = callback(receiving.arrive), self.state.address
            self._events.register(rail.descriptor, select.EPOLLIN)
        self._send = callback(sending.send)
        self._add_lane = entry_point(tending.add_lane)
        self._acknowledge_all = entry_point(tending.acknowledge_all)
        self._close_lane = entry_point(tending.close_lane)

    def make_lane(self, peer: int, routes: Sequence[Route]) -> StripedLane:
        """It connects once it has a receiver and is passed to `start`."""
        outgoing = np.zeros(WINDOW_FRAGMENTS * FRAGMENT_BYTES, np.uint8)
        lane = StripedLane.new(
            peer=peer,
            send=self._send,
            network=self.state.address,
            paths=Array.new(Path, len(routes)),
            path_count=len(routes),
            outgoing=Array.over(int, outgoing),
            early=Array.new(int, WINDOW_FRAGMENTS),
        )
        for index, route in enumerate(routes):
            remote = np.frombuffer(route.remote, np.uint8).copy()
            self._memory.append(remote)
            path = lane.paths[index]
            path.rail, path.remote = self.rails[route.rail].state, remote.ctypes.data
            path.forecast.rate = forecast.FIRST_RATE
        self.lanes[peer], self._routes[peer] = lane, routes
        return lane

    def start(self, lane: StripedLane) -> None:
        self._add_lane(lane.address)

    def undelivered(self) -> list[int]:
        """The peers that have not yet taken all that was sent to them."""
        return [peer for peer, lane in self.lanes.items() if lane.released < lane.sent]

    def report(self) -> list[PathReport]:
        return [
            PathReport(
                peer,
                route.rail,
                self.rails[route.rail].transport,
                bool(path.up),
                path.payload_bytes_sent,
                path.forecast.rate * 1e9,
            )
            for peer, routes in list(self._routes.items())
            for index, route in enumerate(routes)
            for path in [self.lanes[peer].paths[index]]
        ]

    def close(self) -> None:
        """Nothing may be polling."""
        for lane in self.lanes.values():
            self._acknowledge_all(lane.address)
            self._close_lane(lane.address)
        self.lanes.clear()
        self._routes.clear()
        self._events.close()
        for rail in self.rails.values():
            rail.close()
