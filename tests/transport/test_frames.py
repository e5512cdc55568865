"""Single raw Ethernet frames, given to the parser without a network."""

import socket
import struct

import numpy as np

from bpcm_transport.ethernet import callbacks
from bpcm_transport.ethernet.frames import TYPE_AND_VERSION
from bpcm_transport.ethernet.layout import EthernetRail, Kind
from bpcm_transport.ethernet.rail import new_state
from bpcm_transport.ethernet.receiving import receive
from bpcm_transport.native.jit import entry_point
from bpcm_transport.native.structs import view
from tests.transport import fuzz_frames


def receive_at(rail, frame, time):
    return receive(view(EthernetRail, rail), frame, 72, time).address


def test_a_peer_whose_epoch_has_wrapped_is_heard_after_an_outage():
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        address = struct.pack("3q", 0, fuzz_frames.OUR_PORT, 1514)
        rail = new_state(b"secret", sock.fileno(), address)
        peer = np.array([0, fuzz_frames.THEIR_PORT, 1514])
        entry_point(callbacks.connect)(rail.address, peer.ctypes.data)

        def is_heard(epoch, seconds):
            ports = fuzz_frames.OUR_PORT | fuzz_frames.THEIR_PORT << 32
            frame = np.array(
                [0, TYPE_AND_VERSION << 32, 0, ports, 0, 0, epoch, Kind.PROBE << 56, 0]
            )
            frame[2] = entry_point(fuzz_frames.sum_of)(rail.address, frame.ctypes.data, 72)
            return bool(entry_point(receive_at)(rail.address, frame.ctypes.data, seconds * 10**9))

        heard = [is_heard(*each) for each in [(5, 100), (4, 101), (40_000, 101), (40_000, 80_000)]]
        entry_point(callbacks.free_channels)(rail.address)
    assert heard == [True, False, False, True]
