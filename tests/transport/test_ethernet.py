"""The link-layer rail, between hosts whose rails have no address."""

import errno
import fcntl
import os
import random
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack, suppress

import pytest

import bpcm
from bpcm.daemon.broker_client import open_port
from bpcm_transport.ethernet import ports
from testbed.daemons import Daemon, sockets_of
from testbed.faults import sums_until_told
from testbed.privileges import NET_RAW, drop_capability
from testbed.ranks import ROOT, Ranks, run
from tests.cuda import fake_gpu
from tests.support import check_collectives, check_sum, eventually, failure_of
from tests.torch.test_ddp import compare_with_gloo
from tests.transport.test_failover import wait_for_traffic

MIB = 2**20


def every_collective(on_gpu=False):
    put = fake_gpu.install(delay=0).array if on_gpu else None
    with bpcm.init(management_fallback=False) as comm:
        for count in (0, 1, 3001, 200_003):
            check_collectives(comm, count, **{"put": put} if put else {})
        check_collectives(comm, 1001, "uint8")
        return sorted({(path.rail, path.transport) for path in comm.paths() if path.bytes_sent})


@pytest.mark.parametrize(("hosts", "mtu"), [(2, 9000), (4, 1500)])
def test_every_collective(cluster, hosts, mtu):
    net = cluster(hosts, [500] * 2, mtu, bare=[0, 1])
    results = run(every_collective, net.hosts, env={"BPCM_RAILS": "rail0,rail1"})
    assert results == [[["rail0", "link"], ["rail1", "link"]]] * hosts


def test_beside_ucx_and_from_a_gpu(cluster):
    first, second = cluster(2, [300] * 3, bare=[0]).hosts
    env = {"BPCM_RAILS": "rail0,rail1,rail2", "BPCM_LINK_RAILS": "rail2"}
    results = run(every_collective, [first, first, second], True, env=env)
    assert results[2] == [["rail0", "link"], ["rail1", "tcp"], ["rail2", "link"]]


def test_ddp_trains_through_loss(cluster):
    net = cluster(2, [500] * 2, 1500, bare=[0, 1])
    for rail in net.rails:
        net.cut(rail, loss=1)
    first, second = run(compare_with_gloo, net.hosts, env={"BPCM_RAILS": "rail0,rail1"})
    assert first[0] == second[0]
    assert min(net.hosts[0].sent_bytes()[rail] for rail in net.rails) > MIB


def short_jobs():
    for _ in range(12):
        with bpcm.init(timeout=20) as comm:
            check_sum(comm, 50_000)


def test_the_last_acknowledgements_of_a_job_get_through(cluster):
    net = cluster(2, [None], 1500, bare=[0])
    net.cut("rail0", loss=15)
    run(short_jobs, net.hosts, env={"BPCM_RAILS": "rail0"})


def bad_switch():
    """Passes frames between two interfaces, but loses, delays, repeats and damages some."""
    import select

    chance, held, links = random.Random(0), [], []
    for name in ("left", "right"):
        links.append(socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0))
        links[-1].setsockopt(socket.SOL_SOCKET, 33, 2**23)  # SO_RCVBUFFORCE
        links[-1].bind((name, ports.ETHERTYPE))
    print("switching", flush=True)
    while True:
        for link in select.select(links, [], [])[0]:
            frame = bytearray(link.recv(10_000))
            onward = links[link is links[0]]
            fate = chance.random()
            if fate < 0.03:
                frame[chance.randrange(14, 72 if fate < 0.015 else len(frame))] ^= (
                    1 << chance.randrange(8)
                )
            elif fate < 0.04:
                del frame[chance.randrange(14, len(frame)) :]
            if 0.04 < fate < 0.12:
                held.append((onward, frame))
            if not 0.08 < fate < 0.13:
                onward.send(frame)
            if len(held) > chance.randrange(5, 200):
                onward, frame = held.pop(chance.randrange(len(held)))
                onward.send(frame)


def sums_and_drops():
    with bpcm.init(management_fallback=False) as comm:
        for count in (1, 2, 3, 500, 70_001, 400_000) * 3:
            check_sum(comm, count)
        return comm._world.network.transport.rails["raw"].state.dropped


def test_frames_that_are_lost_reordered_repeated_and_damaged(cluster):
    net = cluster(2, [])
    for host, end in zip(net.hosts, ("left", "right"), strict=True):
        net.switch.ip(f"link add {end} up type veth peer name raw netns {host.namespace}")
        host.ip("link set raw up")
        eventually(lambda host=host: "state UP" in host.run("ip", "link", "show", "raw"))
    with Ranks(bad_switch, [net.switch]) as switch:
        switch.reached("switching")
        assert min(run(sums_and_drops, net.hosts, env={"BPCM_RAILS": "raw"})) > 30


def test_it_finds_the_paths_mtu_and_outlasts_outages(cluster, tmp_path):
    net = cluster(3, [300] * 2, bare=[0, 1])
    net.switch.ip("link set rail1p1 mtu 1500")
    settings = {"rails": net.rails, "management_fallback": False}
    with Ranks(sums_until_told, net.hosts, str(tmp_path), [5, 400_001], settings) as ranks:
        ranks.reached("running")
        wait_for_traffic(net.hosts[1], "rail1")
        for fail in (lambda: net.cut("rail0"), lambda: net.hosts[0].ip("link set rail0 down")):
            seen = ranks.log(0).count("is dead")
            fail()
            eventually(lambda seen=seen: ranks.log(0).count("is dead") > seen)
            net.repair("rail0")
            wait_for_traffic(net.hosts[0], "rail0")
            eventually(lambda: ranks.log(0).count("is dead") == ranks.log(0).count("works again"))
        net.switch.ip("link set rail0p0 mtu 1400")  # while large frames are on their way
        wait_for_traffic(net.hosts[0], "rail0", 12 * MIB)
        (tmp_path / "stop").touch()
        assert len({outcome["digest"] for outcome in ranks.results()}) == 1


def unprivileged_job(folder):
    drop_capability(NET_RAW)
    return sums_until_told(folder, [200_000], {})["paths"][0]["transport"]


def stranger(daemon):
    """What a user gets out of a socket from the daemon, while another job is busy on the rail."""
    os.seteuid(65534)  # which leaves it no capability
    with pytest.raises(bpcm.ConfigError, match="mgmt is not one of the daemon's link-layer rails"):
        open_port("mgmt", daemon)
    link, _ = open_port("rail0", daemon)
    names = set()
    for index in range(1, 50):
        with suppress(OSError):
            names.add(
                fcntl.ioctl(link, 0x8910, struct.pack("16si20x", b"", index))[:16].strip(b"\0")
            )
    assert b"bpcm0" in names
    assert not names & {b"mgmt", b"rail0", b"rail1"}
    with pytest.raises(PermissionError):
        link.setsockopt(socket.SOL_SOCKET, 27, 0)  # SO_DETACH_FILTER

    mac, everything = link.getsockname()[4], 3
    link.bind(("bpcm0", everything))
    link.settimeout(1)
    with pytest.raises(TimeoutError):
        link.recv(100)
    for source, kind, allowed in [
        (mac, ports.ETHERTYPE, 1),
        (mac, 0x806, 0),
        (b"\2" * 6, ports.ETHERTYPE, 0),
    ]:
        try:
            sent = link.send(b"\xff" * 6 + source + kind.to_bytes(2) + bytes(60))
        except OSError as error:
            sent = error.errno != errno.ENOBUFS
        assert bool(sent) == allowed
    os.seteuid(0)


def refused():
    drop_capability(NET_RAW)
    return failure_of(lambda: bpcm.init(rails="rail0"))["text"]


def test_the_daemon_holds_the_privilege(cluster, tmp_path):
    net = cluster(2, [200, None], bare=[0, 1])
    for text in run(refused, net.hosts):
        assert "grant this process CAP_NET_RAW" in text
    with ExitStack() as stack:
        daemons = [stack.enter_context(Daemon(host, 'rails = "rail0"')) for host in net.hosts]
        with Ranks(unprivileged_job, net.hosts, str(tmp_path), env=sockets_of(daemons)) as ranks:
            ranks.reached("running")
            run(stranger, net.hosts[:1], daemons[0].socket)
            assert daemons[0].jobs()[0].ranks[0].report.rails["rail0"].transport == "link"
            daemons[0].process.kill()
            wait_for_traffic(net.hosts[0], "rail0")
            (tmp_path / "stop").touch()
            assert ranks.results() == ["link"] * 2


def test_the_frame_parser_under_fuzzing():
    env = os.environ | {"LD_PRELOAD": "libc_malloc_debug.so.0", "MALLOC_CHECK_": "3"}
    command = [sys.executable, "-m", "tests.transport.fuzz_frames", "60000"]
    done = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    delivered, dropped = map(int, done.stdout.split())
    assert min(delivered, dropped) > 1000
