"""What the functions that run as ranks share."""

import os
import threading
import time
from pathlib import Path

import numpy as np
import psutil

import bpcm


def rank():
    return int(os.environ["RANK"])


def ramp(rank, count, dtype=np.float32):
    """Small integers that differ by rank and position, so that sums are exact."""
    return np.resize(np.random.default_rng(rank).integers(0, 8, 1009), count).astype(dtype)


def ramp_sum(size, count, dtype=np.float32):
    return np.resize(sum(ramp(r, 1009, np.int64) for r in range(size)), count).astype(dtype)


def check_sum(comm, count, dtype=np.float32):
    x = ramp(comm.rank, count, dtype)
    comm.allreduce(x)
    np.testing.assert_array_equal(x, ramp_sum(comm.size, count, dtype))


def failure_of(action):
    """The error that `action` must raise, and when it did."""
    try:
        action()
    except bpcm.BpcmError as error:
        return {"type": type(error).__name__, "text": str(error), "at": time.time()}
    raise AssertionError("it did not fail")


def resources():
    """All that a communicator could leave behind in this process."""
    me = psutil.Process()
    maps = Path("/proc/self/maps").read_text().splitlines()
    return {
        "descriptors": me.num_fds(),
        "threads": sorted(thread.name for thread in threading.enumerate()),
        "children": len(me.children()),
        "shared memory": [line.split()[5] for line in maps if "bpcm-" in line and "memfd" in line],
    }
