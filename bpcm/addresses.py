"""Resolves host names, and parses and formats IP addresses."""

import functools
import ipaddress
import socket

from bpcm.errors import StartupError

#: Parses an address such as "10.0.1.2/24". Parsing is slow, and each peer repeats the same ones.
parse_cidr = functools.lru_cache(1024)(ipaddress.ip_interface)


def resolve(host: str) -> str:
    try:
        addresses = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"the host {host!r} cannot be resolved: {error}") from None
    return str(min(addresses)[4][0])


def endpoint(address: str, port: int | str) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


def local_address_towards(host: str) -> str:
    address = resolve(host)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as sock:
        try:
            sock.connect((address, 9))  # UDP sends nothing here; this only looks up a route
        except OSError as error:
            raise StartupError(f"there is no route to {host}: {error.strerror}") from None
        return str(sock.getsockname()[0])


def listening_address(host: str) -> str:
    """Where to listen so that other machines, which know this one as `host`, can connect."""
    address = resolve(host)
    named = host not in (address, "localhost")
    # Debian maps a machine's own name to a loopback address.
    return "*" if named and ipaddress.ip_address(address).is_loopback else address
