"""Gives an unprivileged rank a packet socket that can do no more than the rank needs.

Whoever holds a packet socket can bind it to any interface of the network namespace that it was made
in. So it is made in a namespace of its own, whose one way out is a macvlan on the rail. The
namespace ends with the socket, so the daemon has nothing to clear up.
"""

import socket
import subprocess
import sys

from bpcm.daemon import protocol
from bpcm.errors import ConfigError
from bpcm_transport.credentials import peer_of
from bpcm_transport.ethernet import ports

SECONDS = 30
_INSIDE = "bpcm0"
REPLY_PREFIX = "\0bpcm-lend-"
#: It makes the socket, and then loads the rules that it is sent, where nftables can.
_HELPER = """
import os, socket
parent = socket.socket(fileno=0)
link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
socket.send_fds(parent, [b"."], [link.fileno()])
if rules := parent.recv(4096):
    os.execvp("nft", ["nft", rules])
"""
_ONLY_OUR_FRAMES = (
    "table netdev bpcm {{ chain out {{ type filter hook egress device {} priority 0; policy drop; "
    "ether saddr {} ether type {} accept; }}; }}"
)


def lend(request: protocol.LendPort, uid: int) -> None:
    with socket.socket(socket.AF_UNIX) as rank:
        rank.settimeout(SECONDS)
        try:
            rank.connect(REPLY_PREFIX + request.reply_to)
            if peer_of(rank)[0] != uid:
                raise ConfigError("another user listens where the port was to go")
            with _confined_socket(request.rail, request.port) as link:
                socket.send_fds(rank, [request.token.encode()], [link.fileno()])
        except OSError as error:
            raise ConfigError(f"the daemon cannot open a port on {request.rail}: {error}") from None


def _confined_socket(rail: str, port: int) -> socket.socket:
    # In a user namespace of its own, the helper needs no privilege.
    for options in (["--net"], ["--user", "--map-root-user", "--net"]):
        ours, theirs = socket.socketpair()
        command = ["unshare", *options, sys.executable, "-ISc", _HELPER]
        with theirs:
            helper = subprocess.Popen(command, stdin=theirs.fileno(), stderr=subprocess.DEVNULL)
        with helper, ours:
            ours.settimeout(SECONDS)
            if descriptors := socket.recv_fds(ours, 1, 1)[1]:
                with socket.socket(fileno=descriptors[0]) as link:
                    _plug_in(rail, helper.pid)
                    ports.bind(link, _INSIDE, port)
                    mac = link.getsockname()[4].hex(":")
                    ours.send(_ONLY_OUR_FRAMES.format(_INSIDE, mac, ports.ETHERTYPE).encode())
                    return link.dup()
    raise ConfigError(
        "the daemon may not make a network namespace: allow it user namespaces, or grant it "
        "CAP_SYS_ADMIN"
    )


def _plug_in(rail: str, pid: int) -> None:
    command = ["ip", "link", "add", "link", rail, "name", _INSIDE, "up", "netns", str(pid)]
    done = subprocess.run(
        [*command, "type", "macvlan", "mode", "bridge"], capture_output=True, text=True
    )
    if done.returncode:
        raise ConfigError(
            f"the daemon cannot make a macvlan on {rail} ({done.stderr.strip()}); it needs "
            "CAP_NET_ADMIN, and the kernel's macvlan module"
        )
