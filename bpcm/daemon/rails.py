"""Finds the node's rails."""

import ipaddress
import socket
from collections.abc import Sequence
from pathlib import Path

import psutil

from bpcm.daemon.protocol import RailInfo
from bpcm.errors import ConfigError, suggest
from bpcm_transport.ethernet.ports import mac_of

#: Bridges and tunnels of containers, virtual machines and VPNs. They lead nowhere, or over another
#: interface.
VIRTUAL_PREFIXES = (
    *("docker", "br-", "podman", "cni", "flannel", "cali", "cilium", "kube", "weave", "vxlan"),
    *("nodelocaldns", "virbr", "vmnet", "vboxnet", "lxc", "lxd", "tun", "wg", "tailscale", "zt"),
    *("usb", "idrac"),  # links to the baseboard controller
)


def require_interfaces(names: Sequence[str]) -> None:
    for name in names:
        try:
            socket.if_nametoindex(name)
        except (OSError, ValueError):
            known = [known for _, known in socket.if_nameindex()]
            raise ConfigError(
                f"rail {name!r} does not exist on {socket.gethostname()}; {suggest(name, known)}"
            ) from None


def named_rails(names: Sequence[str]) -> list[RailInfo]:
    """Those that work now: a job should start even though one of its NICs is down."""
    require_interfaces(names)
    usable = usable_interfaces()
    return [RailInfo(name, usable[name][0]) for name in names if name in usable]


def link_rails(listed: Sequence[str], chosen: Sequence[str]) -> list[str]:
    """Those that are up, of the chosen ones and the listed Ethernet ones that have no address."""
    require_interfaces([*listed, *chosen])
    addressed, links = usable_interfaces(), psutil.net_if_stats()
    with socket.socket(socket.AF_UNIX) as any_socket:
        ethernet = {name for name in (*listed, *chosen) if mac_of(any_socket, name)}
    if others := sorted(set(chosen) - ethernet):
        raise ConfigError(f"link_rails has {others[0]}, which is not an Ethernet interface")
    wanted = dict.fromkeys([*(name for name in listed if name not in addressed), *chosen])
    return [name for name in wanted if name in ethernet and links[name].isup]


def spare_rails(control_address: str) -> list[RailInfo]:
    """Every working interface but those of the main network."""
    main = _default_route_interfaces() | {rail.name for rail in management_rail(control_address)}
    return [
        RailInfo(name, addresses[0])
        for name, addresses in sorted(usable_interfaces().items())
        if name not in main
        and not name.startswith(VIRTUAL_PREFIXES)
        and not ipaddress.ip_interface(addresses[0]).is_loopback
    ]


def management_rail(control_address: str) -> list[RailInfo]:
    return [
        RailInfo(name, address)
        for name, addresses in usable_interfaces().items()
        for address in addresses
        if address.partition("/")[0] == control_address
    ]


def management_address() -> str:
    usable = usable_interfaces()
    for name in sorted(_default_route_interfaces() & usable.keys()):
        return usable[name][0].partition("/")[0]
    raise ConfigError("this node has no default route, so set listen to the address to listen on")


def usable_interfaces() -> dict[str, list[str]]:
    """Those with a link and an address; IPv4 addresses first, as UCX prefers them."""
    running = {name for name, link in psutil.net_if_stats().items() if link.isup}
    usable: dict[str, list[str]] = {}
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            is_ip = entry.family in (socket.AF_INET, socket.AF_INET6)
            if name in running and is_ip and entry.netmask and "%" not in entry.address:
                prefix = int(ipaddress.ip_address(entry.netmask)).bit_count()
                usable.setdefault(name, []).append(f"{entry.address}/{prefix}")
    return usable


def _default_route_interfaces() -> set[str]:
    routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:])
    return {name for name, destination, *rest in routes if destination == rest[5] == "00000000"}
