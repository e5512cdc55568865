"""Runs seeds until one fails. If none does, prints what has happened in them, as JSON."""

import argparse
import ctypes
import gc
import hashlib
import json
import multiprocessing
import os
import signal
import sys
from collections import Counter
from pathlib import Path
from unittest import mock

from bpcm_transport.native.jit import callback, entry_point
from bpcm_transport.network import layout
from testbed.ranks import ROOT
from tests.simulation import libc, program, scheduler
from tests.simulation.layout import NEVER, Count, Violation
from tests.simulation.scenario import RAIL_CALLBACKS, Scenario

#: A seed that takes this much CPU time is stuck in a loop of compiled code.
STUCK_SECONDS = 120


def load_simulator():
    # The simulator reads the lane's structs, and the compile cache would not notice their change.
    digest = hashlib.sha256(Path(layout.__file__).read_bytes()).hexdigest()[:16]
    with mock.patch.dict(os.environ, BPCM_CACHE_DIR=str(ROOT / ".cache" / f"simulation-{digest}")):
        for function in (*RAIL_CALLBACKS, program.deliver, program.locate):
            callback(function)
        entry_point(scheduler.run)
        entry_point(scheduler.close)
        libc.install()


def simulate(scenario):
    world = scenario.world
    libc.current_world.value = world.address
    is_quiet = entry_point(scheduler.run)(world.address)
    paths = [path for transport in scenario.transports for path in transport.report()]
    world.counts[Count.FAILOVERS] = sum(path.failures for path in paths)
    world.counts[Count.HEDGES] = 0 if world.counts[Count.FAILOVERS] else world.counts[Count.RESENDS]
    world.counts[Count.ABORTS] = world.abort_at != NEVER
    if not world.violation and world.abort_at == NEVER:
        world.violation = what_is_unfinished(scenario.flows.values(), paths, is_quiet)
    if not world.violation:
        entry_point(scheduler.close)(world.address)
    return Violation(world.violation)


def what_is_unfinished(flows, paths, is_quiet):
    for flow in flows:
        sent = flow.message_count, flow.parts_sent, flow.bytes_sent
        if (flow.next_message, flow.parts_delivered, flow.bytes_delivered) != sent:
            return Violation.MESSAGE_NEVER_DELIVERED
    if any(flow.tickets_released < flow.tickets_given for flow in flows):
        return Violation.TICKET_NEVER_RELEASED
    if not all(path.up for path in paths):
        return Violation.PATH_NEVER_RECOVERED
    return Violation.NONE if is_quiet else Violation.LANES_NEVER_QUIET


def run_seeds(seeds, current):
    load_simulator()
    gc.freeze()
    totals, trace = Counter(), 0
    for seed in seeds:
        current.value = seed
        scenario = Scenario(seed)
        signal.setitimer(signal.ITIMER_PROF, STUCK_SECONDS)
        if violation := simulate(scenario):
            sys.exit(f"{violation.name} at {scenario.world.time:,} ns\n{scenario.describe()}")
        totals.update({what.name.lower(): scenario.world.counts[what] for what in Count})
        trace ^= scenario.world.trace
        scenario.close()
    print(json.dumps({"seeds": len(seeds), "trace": trace, **totals}))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("seed", type=int, help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1, help="how many seeds")
    first, count = vars(parser.parse_args()).values()
    # The seeds run in a child, so that even a crash can be told with its seed.
    forks = multiprocessing.get_context("fork")
    current = forks.RawValue(ctypes.c_int64, first)
    child = forks.Process(target=run_seeds, args=(range(first, first + count), current))
    child.start()
    child.join()
    if child.exitcode:
        how = f" by {signal.Signals(-child.exitcode).name}" if child.exitcode < 0 else ""
        seed = current.value
        sys.exit(f"Seed {seed} failed{how}. Replay it: python -m tests.simulation {seed}")


if __name__ == "__main__":
    main()
