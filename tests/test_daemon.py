"""Real daemons, and ranks that use them."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import msgspec
import pytest
import zmq.asyncio

import bpcm
from bpcm.config import Config
from bpcm.daemon import protocol
from bpcm.daemon.client import DaemonClient, is_listening
from bpcm.daemon.server import serve
from testbed.ranks import Ranks, clean_environment, run
from tests.support import check_sum, rank

DAEMON = [sys.executable, "-m", "bpcm", "daemon"]


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as short_enough_for_a_socket:
        yield Path(short_enough_for_a_socket)


@contextmanager
def daemon(path, *options, prefix=()):
    command = [*prefix, *DAEMON, "--socket", path, *options]
    with subprocess.Popen(command, env=clean_environment()) as process:
        try:
            while not is_listening(str(path)):
                assert process.poll() is None
                time.sleep(0.02)
            yield process
        finally:
            process.terminate()


def jobs_at(path):
    return DaemonClient(Config(socket=str(path))).ask(protocol.GetJobs(), protocol.Jobs).jobs


def join_and_wait():
    comm = bpcm.init()
    print("joined", comm.has_daemon, flush=True)
    time.sleep(100)


def test_it_knows_its_jobs_until_they_end(folder):
    with daemon(folder / "s") as process:
        with Ranks(join_and_wait, 2, env={"BPCM_SOCKET": str(folder / "s")}) as ranks:
            ranks.reached("joined True")
            [job] = jobs_at(folder / "s")
            assert job.pids == {rank: p.pid for rank, p in ranks.processes.items()}
        assert jobs_at(folder / "s") == []
    assert process.returncode == 0
    assert os.listdir(folder) == []


def rails_in_use(sockets):
    with bpcm.init(socket=sockets[rank()]) as comm:
        check_sum(comm, 1_000_000)
        return comm.has_daemon, [path.rail for path in comm.paths()]


def test_its_rails_are_the_jobs_rails(cluster, folder):
    hosts = cluster(2, [None] * 3).hosts
    sockets = [str(folder / "a"), str(folder / "b")]
    with (
        daemon(sockets[0], "--rails", "rail1,rail2", prefix=hosts[0].prefix),
        daemon(sockets[1], prefix=hosts[1].prefix),
    ):
        assert run(rails_in_use, hosts, sockets) == [[True, ["rail1", "rail2"]]] * 2


def test_a_job_starts_without_a_daemon_that_is_missing_or_frozen(folder):
    with daemon(folder / "frozen") as process:
        process.send_signal(signal.SIGSTOP)
        try:
            results = run(rails_in_use, "ab", [str(folder / "frozen"), str(folder / "missing")])
        finally:
            process.send_signal(signal.SIGCONT)
    assert results == [[False, ["lo"]]] * 2


def refusal(*options):
    done = subprocess.run([*DAEMON, *options], capture_output=True, text=True, timeout=30)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr


def test_it_refuses_to_start_wrongly(folder):
    (folder / "notes").write_text("mine")
    assert "is not a socket" in refusal("--socket", folder / "notes")
    assert "does not exist" in refusal("--socket", folder / "s", "--rails", "nosuch0")
    assert os.listdir(folder) == ["notes"]
    with daemon(folder / "s"):
        assert "already listening" in refusal("--socket", folder / "s")
        assert is_listening(str(folder / "s"))


def test_it_starts_again_after_being_killed(folder):
    with daemon(folder / "s") as process:
        process.kill()
    with daemon(folder / "s"):
        assert is_listening(str(folder / "s"))


async def test_bad_requests_are_refused(folder):
    server = asyncio.create_task(serve(Config(socket=str(folder / "s"))))
    bad_address = protocol.FindRoutes([protocol.RailInfo("a", "nonsense")], [], False)
    with zmq.asyncio.Context() as context, context.socket(zmq.REQ) as client:
        client.connect(f"ipc://{folder / 's'}")
        for request, cause in [
            (b"\xc1garbage", "cannot read"),
            (msgspec.msgpack.encode({"version": 99, "body": {}}), "version 99"),
            (protocol.pack(protocol.Done()), "cannot read"),
            (protocol.pack(bad_address), "nonsense"),
        ]:
            await client.send(request)
            assert cause in protocol.unpack(await client.recv(), protocol.Refused).reason
    assert not server.done()
    server.cancel()
    await asyncio.wait([server])
