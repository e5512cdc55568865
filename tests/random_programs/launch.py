"""Runs the programs of some seeds on real ranks."""

import faulthandler
import os

from testbed.ranks import Ranks
from tests.random_programs.generator import generate
from tests.random_programs.on_numpy import OnNumpy
from tests.random_programs.program import FEATURES
from tests.random_programs.rank import Rank

#: In seconds. It leaves a busy machine the time to compile a kernel.
TIMEOUT = 15


def interface_named(name):
    if name == "numpy":
        return OnNumpy
    from tests.random_programs.on_torch import OnGloo, OnTorch

    return {"torch": OnTorch, "gloo": OnGloo}[name]


def run_programs(name, layout, seeds, features=tuple(FEATURES), timeout=TIMEOUT):
    """`layout` is a number of ranks on one node, or each rank's node, as in "aab".

    Returns each rank's number of checks, or raises an AssertionError with the ranks' reports.
    """
    seeds = list(seeds)
    with Ranks(_as_rank, layout, name, layout, seeds, list(features), timeout) as ranks:
        # Ranks report their own hangs. This limit is for the start, which may compile the engine.
        return ranks.results(timeout=240 + timeout * len(seeds))


def _as_rank(name, layout, seeds, features, timeout):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    interface, checks = interface_named(name)(rank, size), 0
    only = "" if set(features) == set(FEATURES) else f" --only {' '.join(features)}"
    faulthandler.enable()
    for seed in seeds:
        replay = f"python -m tests.random_programs {name} {layout} --seed {seed}{only}"
        print(replay, flush=True)  # for a crash, which leaves no other report
        program = generate(seed, size, interface, features)
        checks += Rank(rank, interface, program, replay).run(timeout)
    return checks
