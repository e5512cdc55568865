"""Makes a rail's traffic leave by that rail where several interfaces share a subnet.

Linux picks the outgoing interface by destination, so all of a subnet's traffic would leave by one.
The rules added here match only TCP from the rail's address on BPCM's data ports.
"""

import ipaddress
import json
import socket
import subprocess
from pathlib import Path

from bpcm.daemon.protocol import RailInfo
from bpcm.daemon.rails import usable_interfaces
from bpcm_transport.ucx.verbs import verbs_device

#: A rail's routing table is this plus its interface index.
FIRST_TABLE = 610_000
PRIORITY = 30_000


def steer(rails: list[RailInfo], ports: tuple[int, int]) -> tuple[list[RailInfo], list[str]]:
    """The rails whose traffic does leave by them, and what the operator should know."""
    steered, notes = [], []
    interfaces = usable_interfaces()
    for rail in rails:
        own = ipaddress.ip_interface(rail.address)
        siblings = {
            name: address
            for name, addresses in interfaces.items()
            for address in map(ipaddress.ip_interface, addresses)
            if name != rail.name and address.ip in own.network
        }
        local = {own.ip, *(address.ip for address in siblings.values())}
        elsewhere = (
            next((ip for ip in own.network.hosts() if ip not in local), None) if siblings else None
        )
        if elsewhere and not _leaves_by(rail, str(elsewhere), ports[0]):
            commands = _commands(rail, ports)
            for command in commands:
                _ip(command)
            # Verbs send by their own device, whatever the routes say.
            if not _leaves_by(rail, str(elsewhere), ports[0]) and not verbs_device(rail.name):
                fix = "; ".join(f"ip {command}" for command in commands)
                notes.append(
                    f"does not use {rail.name}, whose traffic would leave by {', '.join(siblings)} "
                    f"on the same subnet. Run the daemon with CAP_NET_ADMIN, or as root: {fix}"
                )
                continue
        if elsewhere and own.version == 4 and not _answers_only_for_itself(rail.name):
            notes.append(
                "has interfaces on one subnet that answer ARP for each other, so on a shared "
                "switch all data may come in by one. Set net.ipv4.conf.all.arp_ignore=1."
            )
        steered.append(rail)
    return steered, list(dict.fromkeys(notes))


def _commands(rail: RailInfo, ports: tuple[int, int]) -> list[str]:
    own = ipaddress.ip_interface(rail.address)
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
    routes = json.loads(
        _ip(f"-json route get {destination} from {source} ipproto tcp dport {port}") or "[]"
    )
    return [route.get("dev") for route in routes] == [rail.name]


def _answers_only_for_itself(interface: str) -> bool:
    settings = (
        Path("/proc/sys/net/ipv4/conf", scope, "arp_ignore") for scope in ("all", interface)
    )
    return any(setting.exists() and int(setting.read_text()) for setting in settings)


def _ip(arguments: str) -> str:
    """What it printed; nothing if it failed."""
    try:
        return subprocess.run(["ip", *arguments.split()], capture_output=True, text=True).stdout
    except FileNotFoundError:
        return ""
