"""Feeds the link layer's parser frames that are nearly right, most with a valid checksum.

Each ends at a page that cannot be read, and none can be written to. Run it with glibc's malloc
checks on, which end the process if anything was written past an allocation.
"""

import ctypes
import mmap
import random
import socket
import struct
import sys
from contextlib import suppress

import numpy as np

from bpcm_transport.ethernet import callbacks
from bpcm_transport.ethernet.frames import TYPE_AND_VERSION, checksum
from bpcm_transport.ethernet.layout import LARGEST_FRAME, WINDOW, Channel, EthernetRail
from bpcm_transport.ethernet.rail import new_state
from bpcm_transport.ethernet.receiving import receive
from bpcm_transport.ethernet.sending import acknowledge
from bpcm_transport.native.jit import callback, entry_point
from bpcm_transport.native.structs import view
from bpcm_transport.network.layout import FRAGMENT_HEAD_BYTES, LARGEST_FRAGMENT

OUR_PORT, THEIR_PORT, ROOM = 5, 6, 4 * mmap.PAGESIZE
WORD = ctypes.c_int64


def parse(rail, frame, nbytes):
    channel = receive(view(EthernetRail, rail), frame, nbytes, 1)
    if channel:
        acknowledge(channel)
    return channel.address


def sum_of(rail, frame, nbytes):
    return checksum(view(EthernetRail, rail), frame, nbytes)


def frame_for(channel, chance, totals):
    def near(value, bits):
        odd = (0, 1, value - 1, value + 1, value + 8, value + WINDOW, -1, chance.getrandbits(bits))
        return (value if chance.random() < 0.96 else chance.choice(odd)) % 2**bits

    message = channel.delivered + chance.choice([0, 0, 0, 1, 2])
    sizes = 200, 1000, 3000, FRAGMENT_HEAD_BYTES + LARGEST_FRAGMENT
    total = totals.setdefault(message, chance.choices(sizes, [30, 30, 30, 0.2])[0])
    offset = chance.randrange(0, total, 1000)
    length = min(total - offset, 1000)
    words = (
        *(0, TYPE_AND_VERSION << 32, 0, OUR_PORT | THEIR_PORT << 32),
        near(channel.expected + chance.choice([0, 0, 0, 1, 900]), 32)
        | near(channel.acknowledged + 1, 32) << 32,
        near(channel.their_send_order + 1, 32) | near(channel.send_order, 32) << 32,
        near(channel.their_epoch, 16)
        | near(channel.epoch, 16) << 16
        | near(99, 16) << 32
        | near(1514, 16) << 48,
        near(message, 32)
        | near(length, 16) << 32
        | near(FRAGMENT_HEAD_BYTES, 8) << 48
        | near(chance.choice([0, 0, 1, 3]), 8) << 56,
        near(offset, 32) | near(total, 32) << 32,
    )
    return (struct.pack("9Q", *words) + chance.randbytes(length + 8))[
        : min(near(72 + length, 14), ROOM)
    ]


def main(count):
    libc, pages = ctypes.CDLL(None), mmap.mmap(-1, ROOM + mmap.PAGESIZE)
    start, delivered = np.frombuffer(pages, np.uint8).ctypes.data, []
    libc.mprotect(WORD(start + ROOM), WORD(mmap.PAGESIZE), 0)

    @ctypes.CFUNCTYPE(*[WORD] * 7)
    def arrive(network, head, head_bytes, payload, nbytes, ref):
        assert head_bytes <= FRAGMENT_HEAD_BYTES
        assert 0 <= nbytes <= LARGEST_FRAGMENT
        delivered.append(len(ctypes.string_at(head, head_bytes + nbytes)))
        return 0

    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)  # so that some frames are in flight
    address, peer = struct.pack("3q", 0, OUR_PORT, LARGEST_FRAME), np.array([0, THEIR_PORT, 1514])
    on_arrival = ctypes.cast(arrive, ctypes.c_void_p).value
    rail = new_state(b"secret", ours.fileno(), address, arrive=on_arrival)
    chance, totals, dropped = random.Random(0), {}, 0
    connect, send = (
        ctypes.CFUNCTYPE(*[WORD] * (1 + f.__code__.co_argcount))(callback(f))
        for f in (callbacks.connect, callbacks.send)
    )
    channel = Channel(connect(rail.address, peer.ctypes.data))
    for number in range(count):
        if number % 100 == 0:
            send(rail.address, channel.address, start, 64, start, 5000, 0)
            with suppress(BlockingIOError):
                while theirs.recv(10_000, socket.MSG_DONTWAIT):
                    pass
        frame = frame_for(channel, chance, totals)
        at, checked = ROOM - len(frame), 72 + int.from_bytes(frame[60:62], "little")
        libc.mprotect(WORD(start), WORD(ROOM), mmap.PROT_READ | mmap.PROT_WRITE)
        pages[at:ROOM] = frame
        if checked <= len(frame):
            pages[at + 16 : at + 24] = struct.pack(
                "q", entry_point(sum_of)(rail.address, start + at, checked)
            )
        libc.mprotect(WORD(start), WORD(ROOM), mmap.PROT_READ)
        dropped += not entry_point(parse)(rail.address, start + at, len(frame))
    entry_point(callbacks.free_channels)(rail.address)
    print(len(delivered), dropped)


if __name__ == "__main__":
    main(int(sys.argv[1]))
