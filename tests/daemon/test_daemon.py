"""Real daemons, and ranks that use them."""

import os
import re
import signal
import subprocess
import time

import psutil
import pytest

import bpcm
from bpcm.config import load_config
from bpcm.daemon.server import check
from testbed.daemons import COMMAND, Daemon, sockets_of
from testbed.faults import sums_until_told
from testbed.ranks import Ranks, run
from tests.support import check_sum, eventually


def join_and_wait():
    comm = bpcm.init()
    if not os.fork():  # like a DataLoader's worker, which must not keep the rank alive
        time.sleep(20)
        os._exit(0)
    print("joined", comm.has_daemon, flush=True)
    time.sleep(100)


def test_it_knows_its_jobs_until_they_end():
    with Daemon() as daemon:
        with Ranks(join_and_wait, 2, env={"BPCM_SOCKET": daemon.socket}) as ranks:
            ranks.reached("joined True")
            pids = {rank: process.pid for rank, process in ranks.processes.items()}
            eventually(lambda: [{r.rank: r.pid for r in j.ranks} for j in daemon.jobs()] == [pids])
            children = [c for pid in pids.values() for c in psutil.Process(pid).children()]
            for process in ranks.processes.values():
                process.kill()
            eventually(lambda: daemon.jobs() == [], seconds=10)
            for child in children:
                child.kill()
        assert psutil.Process(daemon.process.pid).net_connections() == []
        daemon.process.terminate()
        assert daemon.process.wait() == 0
        assert sorted(os.listdir(daemon.folder)) == ["bpcm.toml", "log"]


def rails_in_use():
    with bpcm.init() as comm:
        check_sum(comm, 1_000_000)
        return comm.has_daemon, [path.rail for path in comm.paths()]


def test_its_rails_are_the_jobs_rails_and_a_reload_changes_them(cluster):
    hosts = cluster(2, [None] * 3).hosts
    with Daemon(hosts[0], 'rails = "rail1,rail2"') as first, Daemon(hosts[1]) as second:
        for config, outcome, rails in [
            ("rials = 1", r"not reloaded: .* did you mean 'rails'", ["rail1", "rail2"]),
            ('rails = "rail0"', "\nreloaded", ["rail0"]),
        ]:
            first.config.write_text(config)
            first.process.send_signal(signal.SIGHUP)
            eventually(lambda outcome=outcome: re.search(outcome, first.log))
            assert run(rails_in_use, hosts, env=sockets_of([first, second])) == [[True, rails]] * 2


@pytest.mark.slow
def test_a_job_starts_without_a_daemon_that_is_missing_or_frozen():
    with Daemon() as daemon:
        daemon.process.send_signal(signal.SIGSTOP)
        env = [{"BPCM_SOCKET": daemon.socket}, {"BPCM_SOCKET": f"{daemon.socket}-missing"}]
        assert run(rails_in_use, "ab", env=env) == [[False, ["lo"]]] * 2


@pytest.mark.slow
def test_a_job_outlives_its_daemon_and_attaches_again(tmp_path):
    with Daemon() as daemon:
        daemon.process.kill()  # the job even starts without it
        daemon.process.wait()
        env = {"BPCM_SOCKET": daemon.socket}
        with Ranks(sums_until_told, "aab", str(tmp_path), [100_000], {}, env=env) as ranks:
            ranks.reached("running")
            done = []
            for _ in range(2):
                daemon.start()
                eventually(lambda: [len(job.ranks) for job in daemon.jobs()] == [3])
                done.append(daemon.jobs()[0].ranks[0].report.operations)
                daemon.process.kill()
                daemon.process.wait()
            (tmp_path / "stop").touch()
            assert len({outcome["digest"] for outcome in ranks.results()}) == 1
        assert done[0] < done[1]


def refusal(*options):
    done = subprocess.run([*COMMAND, *options], capture_output=True, text=True, timeout=30)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    return done.stderr


def test_it_refuses_to_start_wrongly():
    with Daemon() as daemon:
        assert "is not a socket" in refusal("--socket", daemon.config)
        assert "does not exist" in refusal("--socket", daemon.folder / "t", "--rails", "nosuch0")
        assert "already listening" in refusal("--socket", daemon.socket)
        assert sorted(os.listdir(daemon.folder)) == ["bpcm.toml", "log", "s", "s.lock"]
        assert daemon.jobs() == []


@pytest.mark.parametrize(
    ("settings", "key", "mode", "cause"),
    [
        ({"listen": "127.0.0.1"}, "", 0o600, "need a key_file"),
        ({"metrics": "*:9000"}, "", 0o600, "only loopback is allowed"),
        ({}, "k" * 40, 0o644, "open to all users"),
        ({}, "password", 0o600, "needs 32 to 4096 random bytes"),
    ],
)
def test_it_stays_off_the_network_without_a_good_key(tmp_path, settings, key, mode, cause):
    (tmp_path / "key").write_text(key)
    (tmp_path / "key").chmod(mode)
    with pytest.raises(bpcm.ConfigError, match=cause):
        check(load_config(key_file=tmp_path / "key" if key else None, **settings))
