"""The search on described networks; the tuner in real jobs; its history; and `bpcm tune`."""

import hashlib
import math
import random
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import bpcm
from bpcm.config import load_config
from bpcm.daemon.history import History
from bpcm.daemon.protocol import Tuning
from bpcm.plan.cost import Workload
from bpcm.plan.program import Layout
from bpcm.tuning.choice import KIB, MIB, Tuned
from bpcm.tuning.search import search
from bpcm.tuning.space import Measurement, Space
from testbed.daemons import Daemon
from testbed.ranks import run
from tests.cli.test_commands import BPCM, call, succeed

SPACE = Space(Workload(Layout.of("ab"), 25 * MIB), 25 * MIB, ("ring", "direct"), 4 * MIB, False)
START = Tuned("ring", 256 * KIB, 32)
FOUND = Tuning("ring", 4096, 8, "all", 1e-9)


def network(segment, algorithm, rails="all"):
    """Seconds, which are least at these settings."""
    return lambda t: (
        0.05
        * (
            1
            + 0.08 * abs(math.log2(t.segment / segment))
            + 0.15 * (t.algorithm != algorithm)
            + 0.3 * (t.rails != rails)
        )
    )


def steps(networks, start=START, usual=None, seed=0):
    chance, taken = random.Random(seed), []
    turns = search(SPACE, start, usual, lambda *_: None)
    turn = next(turns)
    for seconds in networks:
        end = len(taken) + 300
        while len(taken) < end:
            taken += [turn.settings] * turn.steps
            turn = turns.send(Measurement(seconds(turn.settings) * chance.uniform(0.99, 1.02), 0.1))
    return taken


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("best", [(MIB, "direct", "fast"), (64 * KIB, "ring"), (256 * KIB, "ring")])
def test_the_search_finds_the_best_and_a_second_job_starts_there(best, seed):
    seconds = network(*best)
    taken = steps([seconds], seed=seed)
    found = max(taken[200:], key=taken[200:].count)
    assert seconds(found) == 0.05
    assert steps([seconds], found, 0.05, seed).count(found) > 290


def test_a_changed_network_starts_the_search_again():
    changed = network(MIB, "direct")
    taken = steps([network(64 * KIB, "ring", "fast"), lambda tuned: 2 * changed(tuned)])
    assert changed(taken[-1]) == 0.05


def tuned_sums(calls, settings, mixed=False):
    with bpcm.init(**settings) as comm:
        x = np.random.default_rng(comm.rank).normal(size=1_500_000).astype("f4")
        digests, tried = set(), []
        for number in range(calls):
            work = comm.allreduce(y := x.copy(), async_op=mixed and (number + comm.rank) % 7 == 0)
            work and work.wait()
            digests.add(hashlib.sha256(y).hexdigest())
            tried += comm.tuner.settings().values()
        return sorted(digests), tried


@pytest.mark.slow
def test_all_ranks_switch_together_and_no_bit_changes():
    [(expected, nothing), *_] = run(tuned_sums, "abc", 2, {"tune": "off"})
    first, *others = run(tuned_sums, "abc", 120, {}, True)
    assert others == [first] * 2
    assert (first[0], nothing) == (expected, [])
    assert len({tuple(settings) for settings, _ in first[1]}) > 1
    assert {settings[0] for settings, _ in first[1]} == {None}


def test_rules_win():
    [(_, tried), _] = run(tuned_sums, "ab", 60, {"rule": {"segment": "32KiB", "algorithm": "ring"}})
    assert {tuple(settings[:2]) for settings, _ in tried} == {(None, 32 * KIB)}


@pytest.mark.slow
def test_the_next_job_starts_tuned_and_damage_is_set_aside():
    with Daemon() as daemon:

        def job(calls):
            return run(tuned_sums, "ab", calls, {"socket": daemon.socket})[1][1]

        learnt = [settings for settings, settled in job(210) if settled]
        [(settings, settled)] = job(1)
        assert settled
        assert settings in learnt
        (daemon.folder / "history.db").write_bytes(b"damaged" * 1000)
        assert not job(1)[0][1]
        [aside] = daemon.folder.glob("history.db.damaged-*")
        assert aside.read_bytes() == b"damaged" * 1000


def hooked_steps():
    import torch

    import bpcm.torch

    torch.distributed.init_process_group("gloo")
    layers = torch.nn.Sequential(*(torch.nn.Linear(n, 1500) for n in (1700, 1500, 1500)))
    ddp = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1)
    comm, tried = bpcm.torch.register(ddp).comm, []
    for _ in range(30):
        ddp(torch.ones(1700)).sum().backward()
        tried.append([settings for settings, _ in comm.tuner.settings().values()][-2:])
    return tried


def test_the_hook_explores_for_several_buckets_in_one_step():
    first, second = run(hooked_steps, "ab")
    assert first == second
    assert any(a != first[3][0] and b != first[3][1] for a, b in first[4:])


def test_history_keeps_users_apart_and_files_that_are_not_its_own(tmp_path):
    history = History(tmp_path / "h.db")
    history.keep(1, "t", "'; DROP TABLE tuning; --", FOUND)
    assert history.read(1, "t") == {"'; DROP TABLE tuning; --": FOUND}
    assert history.read(2, "t") == history.read(1, "u") == {}
    for version in (2, 0):
        with closing(sqlite3.connect(tmp_path / "h.db")) as database:
            database.execute(f"PRAGMA user_version = {version}")
        before = (tmp_path / "h.db").read_bytes()
        history.keep(1, "t", "more", FOUND)
        assert (history.read(1, "t"), (tmp_path / "h.db").read_bytes()) == ({}, before)


def test_history_of_format_1_opens(tmp_path):
    with closing(sqlite3.connect(tmp_path / "h.db")) as database:
        database.executescript("""
            CREATE TABLE tuning (uid, topology, operation, found_at, algorithm, segment, window,
                rails, seconds_per_byte, PRIMARY KEY (uid, topology, operation));
            INSERT INTO tuning VALUES (1, 't', 'o', 0, 'ring', 4096, 8, 'all', 1e-9);
            PRAGMA user_version = 1;
        """)
    assert History(tmp_path / "h.db").read(1, "t") == {"o": FOUND}


@pytest.mark.slow
def test_bpcm_tune_writes_a_config_and_overwrites_none(tmp_path):
    command = *BPCM, "tune", "--local", "2", "--sizes", "4KiB,64KiB", "-o", tmp_path / "t.toml"
    assert "65536 bytes: " in succeed(*command)
    rules = load_config(tmp_path / "t.toml").rule
    assert [(rule.min_size, rule.max_size) for rule in rules] == [(1024, 16384), (16385, 262144)]
    assert "File exists" in call(*command).stderr
    assert load_config(tmp_path / "t.toml").rule == rules
