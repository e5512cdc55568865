"""The socket broker: gives an unprivileged rank a confined packet socket for raw Ethernet frames.

The rank listens on an abstract Unix socket, and sends `OpenPort` with that socket's name and a
random token. The daemon connects to it, and passes the descriptor together with the token.

The holder of a packet socket can bind it to any interface of the network namespace that it was made
in. So it is made in a new namespace, whose only interface is a macvlan on the rail. The namespace
disappears when the socket is closed, so the daemon has nothing to clean up.
"""

import socket
import subprocess
import sys

from bpcm.daemon import protocol
from bpcm.errors import ConfigError
from bpcm_transport.credentials import peer_of
from bpcm_transport.ethernet import ports

TIMEOUT_SECONDS = 30
_MACVLAN = "bpcm0"
REPLY_PREFIX = "\0bpcm-lend-"  # part of the wire protocol
#: Runs in the new namespace. It sends back a packet socket, then loads the nftables rules it gets.
_HELPER = """
import os, socket
parent = socket.socket(fileno=0)
sock = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
socket.send_fds(parent, [b"."], [sock.fileno()])
if rules := parent.recv(4096):
    os.execvp("nft", ["nft", rules])
"""
_ONLY_OUR_FRAMES = (
    "table netdev bpcm {{ chain out {{ type filter hook egress device {} priority 0; policy drop; "
    "ether saddr {} ether type {} accept; }}; }}"
)


def send_packet_socket(request: protocol.OpenPort, uid: int) -> None:
    with socket.socket(socket.AF_UNIX) as rank:
        rank.settimeout(TIMEOUT_SECONDS)
        try:
            rank.connect(REPLY_PREFIX + request.reply_to)
            if peer_of(rank)[0] != uid:
                raise ConfigError("the request's reply socket belongs to another user")
            with _confined_socket(request.rail, request.port) as sock:
                socket.send_fds(rank, [request.token.encode()], [sock.fileno()])
        except OSError as error:
            raise ConfigError(f"the daemon cannot open a port on {request.rail}: {error}") from None


def _confined_socket(rail: str, port: int) -> socket.socket:
    # The first form needs CAP_SYS_ADMIN. The second needs only unprivileged user namespaces.
    for options in (["--net"], ["--user", "--map-root-user", "--net"]):
        ours, theirs = socket.socketpair()
        command = ["unshare", *options, sys.executable, "-ISc", _HELPER]
        with theirs:
            helper = subprocess.Popen(command, stdin=theirs.fileno(), stderr=subprocess.DEVNULL)
        with helper, ours:
            ours.settimeout(TIMEOUT_SECONDS)
            if descriptors := socket.recv_fds(ours, 1, 1)[1]:
                with socket.socket(fileno=descriptors[0]) as sock:
                    _add_macvlan(rail, helper.pid)
                    ports.bind(sock, _MACVLAN, port)
                    mac = sock.getsockname()[4].hex(":")
                    ours.send(_ONLY_OUR_FRAMES.format(_MACVLAN, mac, ports.ETHERTYPE).encode())
                    return sock.dup()
    raise ConfigError(
        "the daemon may not make a network namespace: allow it user namespaces, or grant it "
        "CAP_SYS_ADMIN"
    )


def _add_macvlan(rail: str, pid: int) -> None:
    command = ["ip", "link", "add", "link", rail, "name", _MACVLAN, "up", "netns", str(pid)]
    done = subprocess.run(
        [*command, "type", "macvlan", "mode", "bridge"], capture_output=True, text=True
    )
    if done.returncode:
        raise ConfigError(
            f"the daemon cannot make a macvlan on {rail} ({done.stderr.strip()}); it needs "
            "CAP_NET_ADMIN, and the kernel's macvlan module"
        )
