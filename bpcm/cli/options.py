"""Options and helpers that several commands share."""

import sys
from typing import Annotated, NoReturn

from typer import Exit, Option

from bpcm import parse
from bpcm.cli.launcher import launch
from bpcm.config import load_config
from bpcm.daemon import protocol
from bpcm.daemon.client import ask_daemon
from bpcm.daemon.reports import NodeStatus
from bpcm.errors import ArgumentError, BpcmError

Socket = Annotated[str | None, Option(help="The daemon's Unix socket.")]
WholeCluster = Annotated[bool, Option("--cluster", help="All of the daemon's peers too.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON document.")]
Local = Annotated[int | None, Option(min=1, help="Start this many ranks on this node.")]
Launched = Annotated[bool, Option(hidden=True)]
#: The timeout for requests that may reach other nodes, where each dead node adds a delay.
CLUSTER_SECONDS = 30


def relaunch(ranks: int) -> NoReturn:
    """Run this command again as each rank."""
    load_config()  # a mistake is then reported once, not by every rank
    raise Exit(launch([sys.executable, "-m", "bpcm", *sys.argv[1:], "--launched"], ranks))


def size_option(text: str) -> int:
    try:
        return parse.size(text)
    except ValueError as error:
        raise ArgumentError(f"{text!r} is not a size: {error}") from None


def query_daemon(socket: str | None, request: protocol.Message) -> list[NodeStatus]:
    seconds = CLUSTER_SECONDS if getattr(request, "cluster", True) else 5
    try:
        reply = ask_daemon(load_config(socket=socket).socket, request, seconds)
    except ConnectionError as error:
        raise BpcmError(str(error)) from None
    if not isinstance(reply, protocol.Status):
        raise BpcmError(getattr(reply, "reason", "the daemon sent an unexpected reply"))
    return reply.nodes
