"""Rail discovery: finds the node's network interfaces that can carry a job's data."""

import socket
from collections.abc import Sequence
from pathlib import Path

import psutil

from bpcm.addresses import parse_cidr
from bpcm.daemon.protocol import RailInfo
from bpcm.errors import ConfigError, suggest
from bpcm_transport.ethernet.ports import mac_of

#: Bridges and tunnels of containers, virtual machines and VPNs. They add no bandwidth, because they
#: either stay within the node or run over another interface.
VIRTUAL_PREFIXES = (
    *("docker", "br-", "podman", "cni", "flannel", "cali", "cilium", "kube", "weave", "vxlan"),
    *("nodelocaldns", "virbr", "vmnet", "vboxnet", "lxc", "lxd", "tun", "wg", "tailscale", "zt"),
    *("usb", "idrac"),  # these lead to the baseboard management controller
)


class Interfaces:
    """A snapshot of the node's interfaces. Take a new one for each request, as NICs come and go."""

    def __init__(self) -> None:
        self.stats = psutil.net_if_stats()
        self._up = {name for name, stats in self.stats.items() if stats.isup}
        #: The CIDR addresses of each interface that is up. IPv4 comes first, as UCX prefers it.
        self.addresses: dict[str, list[str]] = {}
        for name, entries in psutil.net_if_addrs().items():
            for family, address, netmask, *_ in entries:
                is_ip = family in (socket.AF_INET, socket.AF_INET6)
                if name in self._up and is_ip and netmask and "%" not in address:
                    prefix = int.from_bytes(socket.inet_pton(family, netmask)).bit_count()
                    self.addresses.setdefault(name, []).append(f"{address}/{prefix}")

    def ip_rails(self, names: Sequence[str]) -> list[RailInfo]:
        """Skips interfaces that are down or have no address: one dead NIC must not stop a job."""
        return [RailInfo(name, self.addresses[name][0]) for name in names if name in self.addresses]

    def ethernet_rails(self, rails: Sequence[str], link_rails: Sequence[str]) -> list[str]:
        """The working rails for raw frames: all `link_rails`, and `rails` without an address."""
        wanted = dict.fromkeys([*(n for n in rails if n not in self.addresses), *link_rails])
        with socket.socket(socket.AF_UNIX) as sock:
            ethernet = [name for name in wanted if mac_of(sock, name)]
        if others := sorted(set(link_rails).difference(ethernet)):
            raise ConfigError(f"link_rails has {others[0]}, which is not an Ethernet interface")
        return [name for name in ethernet if name in self._up]

    def spare_rails(self, control_address: str = "") -> list[RailInfo]:
        """Every working interface that is not virtual, loopback, or on the management network."""
        management = {rail.name for rail in self.with_address(control_address)}
        spare = sorted(self.addresses.keys() - management - _default_route_interfaces())
        rails = self.ip_rails([name for name in spare if not name.startswith(VIRTUAL_PREFIXES)])
        return [rail for rail in rails if not parse_cidr(rail.address).is_loopback]

    def with_address(self, ip: str) -> list[RailInfo]:
        return [
            RailInfo(name, address)
            for name, addresses in self.addresses.items()
            for address in addresses
            if address.partition("/")[0] == ip
        ]


def require_interfaces(names: Sequence[str]) -> None:
    for name in names:
        try:
            socket.if_nametoindex(name)
        except (OSError, ValueError):
            known = [known for _, known in socket.if_nameindex()]
            raise ConfigError(
                f"rail {name!r} does not exist on {socket.gethostname()}; {suggest(name, known)}"
            ) from None


def management_rail(control_address: str) -> list[RailInfo]:
    """The interface that control traffic leaves by, as a rail. Empty if that interface is down."""
    return Interfaces().with_address(control_address)


def management_address() -> str:
    for rail in Interfaces().ip_rails(sorted(_default_route_interfaces())):
        return rail.address.partition("/")[0]
    raise ConfigError("this node has no default route, so set listen to the address to listen on")


def _default_route_interfaces() -> set[str]:
    routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines()[1:])
    return {name for name, destination, *rest in routes if destination == rest[5] == "00000000"}
