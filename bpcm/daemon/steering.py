"""Policy routing, so that a rail's traffic leaves by that rail when interfaces share a subnet.

Linux picks the outgoing interface by destination, so all of a subnet's traffic would leave by one.
The rules added here match only TCP from the rail's address on BPCM's data ports.
"""

import json
import socket
import subprocess
from pathlib import Path

from bpcm.addresses import parse_cidr
from bpcm.daemon.protocol import RailInfo
from bpcm.daemon.rails import Interfaces
from bpcm_transport.ucx.verbs import verbs_device

#: A rail's routing table is this plus its interface index.
FIRST_TABLE = 610_000
PRIORITY = 30_000


def steer(
    rails: list[RailInfo], ports: tuple[int, int], interfaces: Interfaces
) -> tuple[list[RailInfo], list[str]]:
    """Adds any missing rules. Returns the rails that route correctly, and notes for operators."""
    steered, notes = [], []
    for rail in rails:
        own = parse_cidr(rail.address)
        siblings = {
            name: address
            for name, addresses in interfaces.addresses.items()
            for address in map(parse_cidr, addresses)
            if name != rail.name and address in own.network
        }
        local = {own.ip, *(address.ip for address in siblings.values())}
        # Any other host of the subnet will do as the destination of a route lookup.
        hosts = own.network.hosts() if siblings else ()
        remote = next((str(ip) for ip in hosts if ip not in local), None)
        if remote and not _leaves_by(rail, remote, ports[0]):
            commands = _commands(rail, ports)
            for command in commands:
                _ip(command)
            # RDMA sends through its own device whatever the routes say, so such a rail is kept.
            if not _leaves_by(rail, remote, ports[0]) and not verbs_device(rail.name):
                fix = "; ".join(f"ip {command}" for command in commands)
                notes.append(
                    f"does not use {rail.name}, whose traffic would leave by {', '.join(siblings)} "
                    f"on the same subnet. Run the daemon with CAP_NET_ADMIN, or as root: {fix}"
                )
                continue
        if remote and own.version == 4 and not _has_arp_ignore(rail.name):
            notes.append(
                "has interfaces on one subnet that answer ARP for each other, so on a shared "
                "switch all data may come in by one. Set net.ipv4.conf.all.arp_ignore=1."
            )
        steered.append(rail)
    return steered, list(dict.fromkeys(notes))


def _commands(rail: RailInfo, ports: tuple[int, int]) -> list[str]:
    own = parse_cidr(rail.address)
    table = FIRST_TABLE + socket.if_nametoindex(rail.name)
    rule = f"rule add priority {PRIORITY} from {own.ip} to {own.network} table {table} ipproto tcp"
    commands = [
        f"route replace {own.network} dev {rail.name} table {table}",
        f"route replace unreachable default table {table}",  # for when the rail is down
        *(f"{rule} {end} {ports[0]}-{ports[1]}" for end in ("sport", "dport")),
    ]
    return [f"-{own.version} {command}" for command in commands]


def _leaves_by(rail: RailInfo, destination: str, port: int) -> bool:
    source = rail.address.partition("/")[0]
    output = _ip(f"-json route get {destination} from {source} ipproto tcp dport {port}")
    return [route.get("dev") for route in json.loads(output or "[]")] == [rail.name]


def _has_arp_ignore(interface: str) -> bool:
    files = (Path("/proc/sys/net/ipv4/conf", scope, "arp_ignore") for scope in ("all", interface))
    return any(file.exists() and int(file.read_text()) for file in files)


def _ip(arguments: str) -> str:
    """Runs the `ip` command and returns its output, which is empty if it failed."""
    try:
        return subprocess.run(["ip", *arguments.split()], capture_output=True, text=True).stdout
    except FileNotFoundError:
        return ""
