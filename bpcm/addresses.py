"""Host names and addresses, for the control sockets."""

import ipaddress
import socket

from bpcm.errors import StartupError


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
    with socket.socket(
        socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM
    ) as s:
        try:
            s.connect((address, 9))  # only consults the routing table
        except OSError as error:
            raise StartupError(f"there is no route to {host}: {error.strerror}") from None
        return str(s.getsockname()[0])


def listening_address(host: str) -> str:
    """Where to listen so that other machines, which know this one as `host`, can connect."""
    address = resolve(host)
    named = host not in (address, "localhost")
    # Debian maps a machine's own name to a loopback address.
    return "*" if named and ipaddress.ip_address(address).is_loopback else address
