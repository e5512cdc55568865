"""Starts a node's ranks, and ends them all if one fails."""

import ctypes
import functools
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from bpcm.control.launch import DEFAULT_PORT

#: After a rank fails, the others have this long to say why and exit, and again after SIGTERM.
GRACE_SECONDS = 3.0
_PR_SET_PDEATHSIG = 1


def launch(
    command: Sequence[str],
    ranks: int,
    nodes: int = 1,
    node_rank: int = 0,
    master_addr: str | None = None,
    master_port: int | None = None,
    places: Sequence[tuple[dict[str, str], list[int]]] = (),
) -> int:
    """`places` holds each rank's variables and cores. Returns the first failure's status, or 0."""
    environment = {
        "OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // ranks, 1)),
        **os.environ,
        "WORLD_SIZE": str(ranks * nodes),
        "LOCAL_WORLD_SIZE": str(ranks),
        "MASTER_ADDR": master_addr if nodes > 1 and master_addr else "127.0.0.1",
        "MASTER_PORT": str(master_port or (DEFAULT_PORT if nodes > 1 else _free_port())),
    }
    running: dict[int, subprocess.Popen[bytes]] = {}
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda number, _: received.append(number))
    for local in range(ranks):
        rank = node_rank * ranks + local
        variables, cores = places[local] if places else ({}, [])
        rank_variables = {"RANK": str(rank), "LOCAL_RANK": str(local)}
        # Without a new session, a rank would get Ctrl-C twice: from the terminal and from here.
        running[rank] = subprocess.Popen(
            command,
            env=variables | environment | rank_variables,
            start_new_session=True,
            preexec_fn=functools.partial(_prepare, cores),
        )
    return _supervise(running, received)


def _supervise(running: dict[int, subprocess.Popen[bytes]], received: list[int]) -> int:
    status, next_signal_at = 0, float("inf")
    escalation = iter((signal.SIGTERM, signal.SIGKILL))
    while running:
        time.sleep(0.02)
        for rank, process in list(running.items()):
            if (code := process.poll()) is not None:
                del running[rank]
                if code and not status:
                    print(f"bpcm: rank {rank} ended with {_describe_exit(code)}", file=sys.stderr)
                    status = code if code > 0 else 128 - code
                    next_signal_at = time.monotonic() + GRACE_SECONDS
        number = received.pop() if received else None
        if number:  # forward it and set no deadline, as a rank may be saving a checkpoint
            status = status or 128 + number
        elif time.monotonic() > next_signal_at:
            number = next(escalation, signal.SIGKILL)
            next_signal_at = time.monotonic() + GRACE_SECONDS
        for process in running.values() if number else ():
            os.killpg(process.pid, number or 0)
    return status


def _describe_exit(code: int) -> str:
    return f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"


def _prepare(cores: list[int]) -> None:
    if cores:
        os.sched_setaffinity(0, cores)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # die if the launcher dies


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
