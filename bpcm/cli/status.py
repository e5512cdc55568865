"""`bpcm status` and `bpcm top`"""

import time
from contextlib import suppress
from typing import Annotated

import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text
from typer import Option

from bpcm.cli.options import AsJson, Socket, WholeCluster, query_daemon
from bpcm.cli.view import draw, printable
from bpcm.daemon.protocol import GetStatus
from bpcm.errors import BpcmError


def status(cluster: WholeCluster = False, as_json: AsJson = False, socket: Socket = None) -> None:
    """Show rails, jobs, and the ranks that others wait for."""
    nodes = query_daemon(socket, GetStatus(cluster))
    if as_json:
        Console().print_json(data={"nodes": msgspec.to_builtins(nodes)}, ensure_ascii=True)
    else:
        console = Console()
        console.width = console.width if console.is_terminal else 200
        console.print(draw(nodes))


def top(
    cluster: WholeCluster = False,
    interval: Annotated[float, Option(min=0.2, help="Seconds between updates.")] = 1.0,
    socket: Socket = None,
) -> None:
    """Show the same as `status`, live, until Ctrl-C."""
    picture: RenderableType = draw(query_daemon(socket, GetStatus(cluster)))
    with suppress(KeyboardInterrupt), Live(screen=True, auto_refresh=False) as live:
        while True:
            heading = Text(time.strftime("%X; Ctrl-C quits"), "dim")
            live.update(Group(heading, picture), refresh=True)
            time.sleep(interval)
            try:
                picture = draw(query_daemon(socket, GetStatus(cluster)))
            except BpcmError as error:  # the daemon may be restarting
                picture = Text(printable(error), "red")
