"""Reads the rank, the job's size and rank 0's address from the launcher's variables."""

import os
import re
from dataclasses import dataclass

from bpcm.errors import StartupError

DEFAULT_PORT = 29500
#: Each launcher's variables for the rank, the job's size, and the number of ranks on this node.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"),
)


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    host: str
    port: int


def read_launch(rank: int | None, size: int | None, host: str | None, port: int | None) -> Launch:
    """An argument that is not None overrides the corresponding variable."""
    names = next((names for names in _LAUNCHERS if names[1] in os.environ), _LAUNCHERS[0])
    rank = _number(names[0]) if rank is None else rank
    size = _number(names[1]) if size is None else size
    if not 0 <= rank < size:
        raise StartupError(f"there is no rank {rank} in a job of {size} ranks")
    if host is None and (size == 1 or os.environ.get(names[2]) == str(size)):
        host = "127.0.0.1"
    host = host or os.environ.get("MASTER_ADDR", "").strip() or _first_slurm_host()
    port = port or _number("MASTER_PORT", _slurm_port() or DEFAULT_PORT)
    if not 0 < port < 2**16:
        raise StartupError(f"MASTER_PORT={port} is not a port")
    return Launch(rank, size, host, port)


def _number(name: str, default: int | None = None) -> int:
    text = os.environ.get(name, "").strip()
    if not text and default is None:
        raise StartupError(
            f"{name} is not set. Start the program with `bpcm run`, torchrun, srun or mpirun, or "
            "set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT."
        )
    try:
        return int(text or str(default))
    except ValueError:
        raise StartupError(f"{name}={text!r} is not a whole number") from None


def _first_slurm_host() -> str:
    nodes = os.environ.get("SLURM_STEP_NODELIST")
    if not nodes:
        raise StartupError("MASTER_ADDR is not set; it names the host of rank 0")
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _slurm_port() -> int:
    """Derives a port from the job step, so that jobs on one node do not join each other."""
    step = _number("SLURM_JOB_ID", 0) * 16 + _number("SLURM_STEP_ID", 0)
    return step and 20000 + step % 9000
