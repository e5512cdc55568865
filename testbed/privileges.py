"""Lets root act as if it lacked a capability."""

import ctypes

NET_ADMIN, NET_RAW, IPC_LOCK, SYS_ADMIN = 12, 13, 14, 21


def drop_capability(number: int) -> None:
    """For this thread, and for what it starts."""
    libc = ctypes.CDLL(None)
    header = (ctypes.c_uint32 * 2)(0x20080522, 0)
    sets = (ctypes.c_uint32 * 6)()
    libc.capget(header, sets)
    sets[0] &= ~(1 << number)
    assert libc.capset(header, sets) == libc.prctl(24, number, 0, 0, 0) == 0  # PR_CAPBSET_DROP
