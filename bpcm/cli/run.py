"""`bpcm run`"""

import os
import shutil
import sys
from typing import Annotated

import typer
from typer import Argument, Option

from bpcm.cli.launcher import launch
from bpcm.cli.placing import placement
from bpcm.errors import StartupError
from bpcm.topology.machine import read_machine


def run(
    command: Annotated[
        list[str], Argument(help="A Python script or a program, and its arguments.")
    ],
    ranks: Annotated[int, Option("--ranks", "-n", min=1, help="Ranks on this node.")] = 1,
    nodes: Annotated[int, Option(min=1, help="Nodes in the job; run this on each.")] = 1,
    node_rank: Annotated[int, Option(min=0, help="This node's number, from 0.")] = 0,
    master_addr: Annotated[str | None, Option(envvar="MASTER_ADDR", help="Node 0's host.")] = None,
    master_port: Annotated[int | None, Option(envvar="MASTER_PORT", min=1, max=65535)] = None,
    place: Annotated[bool, Option(help="Choose GPUs, cores and rails by the topology.")] = True,
) -> None:
    """Start ranks, with the variables that bpcm.init() and torch.distributed read."""
    if node_rank >= nodes:
        raise StartupError(f"--node-rank {node_rank} needs --nodes {node_rank + 1} or more")
    if nodes > 1 and not master_addr:
        raise StartupError("a job on several nodes needs --master-addr, the host of node 0")
    if command[0].endswith(".py") and os.path.exists(command[0]):
        command = [sys.executable, *command]
    if not shutil.which(command[0]):
        raise StartupError(f"{command[0]}: no such script or program")
    places = placement(read_machine(), ranks, os.environ) if place else []
    raise typer.Exit(launch(command, ranks, nodes, node_rank, master_addr, master_port, places))
