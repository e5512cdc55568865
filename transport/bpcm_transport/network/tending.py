"""Polls the rails, and does what falls due on a lane: connecting, probing and acknowledging."""

from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import compare_and_swap, invoke
from bpcm_transport.native.structs import view
from bpcm_transport.native.system import FOREVER, MILLISECOND, SECOND, free, now
from bpcm_transport.network.layout import WINDOW_FRAGMENTS, Network, Rail, StripedLane
from bpcm_transport.network.receiving import deliver_early, list_for_tending
from bpcm_transport.network.sending import ACKNOWLEDGEMENT, release, transmit

FIRST_PROBE_INTERVAL = 20 * MILLISECOND
LONGEST_PROBE_INTERVAL = SECOND
_NEW_LANES = Network.FIELDS["new_lanes"].offset


def add_lane(address: int) -> int:
    """Any thread may call this."""
    lane = view(StripedLane, address)
    network = lane.network
    while True:
        lane.next_new = view(StripedLane, network.new_lanes)
        if compare_and_swap(network.address + _NEW_LANES, lane.next_new.address, address):
            return 0


def poll(address: int) -> int:
    network = view(Network, address)
    while network.new_lanes:
        lane = view(StripedLane, network.new_lanes)
        if compare_and_swap(address + _NEW_LANES, lane.address, lane.next_new.address):
            network.lanes[lane.peer] = lane.address
            list_for_tending(lane)
    moved = False
    for index in range(network.rail_count):
        rail = view(Rail, network.rails[index])
        moved |= invoke(rail.poll, rail.address) != 0
    return _tend_listed(network) | moved if network.listed else moved


def arm(address: int) -> int:
    network = view(Network, address)
    for index in range(network.rail_count):
        rail = view(Rail, network.rails[index])
        if not invoke(rail.arm, rail.address):
            return 0
    if network.new_lanes:
        return 0
    return max(network.next_timer - now(), 0) if network.listed else FOREVER


def acknowledge_all(address: int) -> int:
    """Before leaving: peers that leave too wait for these."""
    lane = view(StripedLane, address)
    for index in range(lane.path_count):
        if lane.paths[index].ack_at:
            transmit(lane, index, ACKNOWLEDGEMENT, False, now())
    return 0


def close_lane(address: int) -> int:
    lane = view(StripedLane, address)
    lane.network.lanes[lane.peer] = 0
    for index in range(lane.path_count):
        path = lane.paths[index]
        if path.endpoint:
            invoke(path.rail.disconnect, path.rail.address, path.endpoint)
            path.endpoint = 0
    release(lane, lane.sent)
    for place in range(WINDOW_FRAGMENTS):
        free(lane.early[place])
    return 0


@compiled
def _tend_listed(network: Network) -> bool:
    time, moved = now(), False
    lane, network.listed = network.listed, view(StripedLane, 0)
    network.next_timer = time + FOREVER
    while lane:
        following, lane.listed = lane.next_listed, False
        if lane.early_count:
            moved |= deliver_early(lane)
        due = time + FOREVER
        for index in range(lane.path_count):
            due = min(due, _tend_path(lane, index, time))
        if lane.early_count or due < time + FOREVER:
            network.next_timer = min(network.next_timer, due)
            list_for_tending(lane)
        lane = following
    return moved


@compiled
def _tend_path(lane: StripedLane, index: int, time: int) -> int:
    """When the path next needs tending."""
    path = lane.paths[index]
    if not path.up and time >= path.next_probe_at:
        if not path.endpoint:
            path.endpoint = invoke(path.rail.connect, path.rail.address, path.remote)
        transmit(lane, index, ACKNOWLEDGEMENT, True, time)
        path.probe_interval = min(
            max(2 * path.probe_interval, FIRST_PROBE_INTERVAL), LONGEST_PROBE_INTERVAL
        )
        path.next_probe_at = time + path.probe_interval
    if path.ack_at and time >= path.ack_at:
        transmit(lane, index, ACKNOWLEDGEMENT, not path.up, time)
    due = time + FOREVER if path.up else path.next_probe_at
    return min(due, path.ack_at) if path.ack_at else due
