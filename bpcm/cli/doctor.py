"""`bpcm doctor`"""

import ipaddress
import json
from contextlib import suppress
from typing import Annotated

import typer
from typer import Option

from bpcm.addresses import resolve
from bpcm.cli.options import AsJson, Socket, query_daemon
from bpcm.cli.view import printable
from bpcm.config import load_config
from bpcm.daemon.protocol import GetStatus
from bpcm.daemon.reports import NodeStatus, RailStatus
from bpcm.daemon.service import NodeService
from bpcm.doctor import Result
from bpcm.doctor.node import check_node
from bpcm.doctor.reach import check_reach
from bpcm.errors import BpcmError


def doctor(
    peer: Annotated[
        list[str] | None, Option(help="Another node's address on a rail. By default, all `peers`.")
    ] = None,
    as_json: AsJson = False,
    socket: Socket = None,
) -> None:
    """Check this node's rails, UCX, RDMA and GPUDirect, and its reach to other nodes."""
    config, nodes = load_config(socket=socket), []
    with suppress(BpcmError):
        nodes = query_daemon(socket, GetStatus())
        nodes = nodes if peer else query_daemon(socket, GetStatus(cluster=True))
    rails = nodes[0].rails if nodes and not config.rails else NodeService(config).rail_status()
    others = [_node_at(each) for each in peer] if peer else nodes[1:]
    results = [*check_node(config, rails), *check_reach(rails, others, config.ports)]
    if not others:
        fix = "Give --peer, or set the daemon's key_file and peers."
        results.append(Result("warning", "reach", "no other node is known to try", fix))
    if as_json:
        print(json.dumps([result._asdict() for result in results], indent=2))
    else:
        for result in results:
            print(printable(f"{result.level:<8} {result.subject}: {result.finding}"))
            if result.fix:
                print(printable(f"{'':<8} {result.fix}"))
    raise typer.Exit(any(result.level == "problem" for result in results))


def _node_at(peer: str) -> NodeStatus:
    address = ipaddress.ip_interface(resolve(peer))
    return NodeStatus(peer, rails=[RailStatus("", str(address), 0, None, None)])
