"""Opens the packet socket that is a rank's port on an Ethernet interface."""

import ctypes
import fcntl
import socket
import struct
from contextlib import suppress

#: IEEE's first type for local experiments.
ETHERTYPE = 0x88B5
_PORT_OFFSET = 24
_SO_ATTACH_FILTER, _SO_SNDBUFFORCE, _SO_LOCK_FILTER = 26, 32, 44
_SIOCGIFMTU, _SIOCGIFHWADDR, _ARPHRD_ETHER = 0x8921, 0x8927, 1
_SEND_BUFFER = 2 * 1024 * 1024


def new_socket() -> socket.socket:
    """It needs CAP_NET_RAW, and receives nothing until it is bound."""
    return socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)


def bind(sock: socket.socket, interface: str, port: int) -> None:
    """Bind it, with a locked BPF filter that passes only BPCM's frames for this MAC and port."""
    mac = mac_of(sock, interface)
    assert mac
    load_word, load_half, unless_equal, finish = 0x20, 0x28, 0x15, 0x06
    checks = [
        (load_half, 12, ETHERTYPE),
        (load_word, _PORT_OFFSET, int.from_bytes(port.to_bytes(4, "little"))),
        (load_word, 0, int.from_bytes(mac[:4])),
        (load_half, 4, int.from_bytes(mac[4:])),
    ]
    program = []
    for done, (load, offset, value) in enumerate(checks, 1):
        program += [(load, 0, 0, offset), (unless_equal, 0, 2 * (len(checks) - done) + 1, value)]
    program += [(finish, 0, 0, 2**16), (finish, 0, 0, 0)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    fprog = struct.pack("HP", len(program), ctypes.addressof(code))  # struct sock_fprog
    sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, fprog)
    sock.setsockopt(socket.SOL_SOCKET, _SO_LOCK_FILTER, 1)
    for option in (socket.SO_SNDBUF, _SO_SNDBUFFORCE):
        with suppress(PermissionError):
            sock.setsockopt(socket.SOL_SOCKET, option, _SEND_BUFFER)
    sock.bind((interface, ETHERTYPE))


def mac_of(sock: socket.socket, interface: str) -> bytes | None:
    """The interface's MAC address, in the socket's network namespace. None if not Ethernet."""
    family, mac = struct.unpack_from("H6s", _ask(sock, _SIOCGIFHWADDR, interface))
    return mac if family == _ARPHRD_ETHER else None


def mtu_of(sock: socket.socket, interface: str) -> int:
    return int(struct.unpack_from("i", _ask(sock, _SIOCGIFMTU, interface))[0])


def _ask(sock: socket.socket, request: int, interface: str) -> bytes:
    return fcntl.ioctl(sock, request, struct.pack("40s", interface.encode()))[16:]
