"""Every collective through each interface, beside the peers: on one node, and between hosts."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks import peers, report, timing, turns
from testbed.ranks import Ranks

KIB, MIB = 2**10, 2**20
SIZES = [8, 1004, 64 * KIB, MIB + 4, 25 * MIB]
NAMES = {
    "gloo": "Gloo",
    "mpi": "Open MPI",
    "ucc": "Open MPI, UCC and UCX",
    "bpcm": "BPCM, torch backend",
    "numpy": "BPCM, NumPy",
    "shared": "BPCM, `comm.empty`",
}
#: A peer is compared with the interface that is like its own.
RIVALS = {"gloo": "bpcm", "mpi": "numpy", "ucc": "numpy"}
#: A peer that is not beaten by this factor takes more turns with its rival, up to so many in all,
#: unless the case has taken this long.
CLOSE, MOST_TURNS, ENOUGH_SECONDS = 1.4, 5, 3


class Entrant(NamedTuple):
    """A contender with one of its settings."""

    name: str
    seconds: Callable
    takes: Callable


def cases_of(sizes, dtypes, names=timing.SHAPES):
    found = itertools.product(names, sizes, dtypes)
    # Only a reduction does anything with the dtype.
    found = (case for case in found if case[2] == "float32" or "reduce" in case[0])
    return [case for case in found if case[0] != "barrier" or case[1] == sizes[0]]


def measure(where, cases, ours=("bpcm", "numpy"), forces_algorithms=True):
    """The seconds by case and contender. `where` is a number of ranks or a cluster."""
    with ExitStack() as jobs:
        entrants = list(_entrants(jobs, where, ours, forces_algorithms))
        return {case: race([each for each in entrants if each.takes(case)], case) for case in cases}


def race(entrants, case):
    """Each contender's median turn, at its best setting."""
    times = {each: [] for each in entrants}
    racing, deadline = entrants, time.monotonic() + ENOUGH_SECONDS
    for _ in range(MOST_TURNS):
        for each in racing:
            times[each].append(each.seconds(case))
        medians = {each: statistics.median(times[each]) for each in entrants}
        best = {each.name: medians[each] for each in sorted(entrants, key=medians.get)[::-1]}
        if time.monotonic() > deadline:
            break
        close = [
            each
            for each in entrants
            if each.name in RIVALS
            and medians[each] < CLOSE * min(best[RIVALS[each.name]], best[each.name])
        ]
        racing = close + [e for e in entrants if e.name in {RIVALS[peer.name] for peer in close}]
    return best


def _entrants(jobs, where, ours, forces_algorithms):
    on_one_node = isinstance(where, int)
    size = where if on_one_node else len(where.hosts)
    for number, env in enumerate([{}] if on_one_node else peers.gloo_interfaces(where)):
        names = ["gloo"] if number else ["gloo", *ours]
        start = functools.partial(_ranks, where if on_one_node else where.hosts, names, env)
        seconds = jobs.enter_context(turns.job(start, size))
        for name in names:
            takes = bool if name in ("gloo", "bpcm") else _is_not_torchs
            yield Entrant(name, functools.partial(seconds, name), takes)
    if not peers.has_open_mpi():
        return
    own_choice, *forced = peers.open_mpi_options(where)
    settings = [("mpi", own_choice, _is_for_mpi)]
    settings += [("mpi", options, _is_allreduce) for options in forced if forces_algorithms]
    settings += [("ucc", options, _is_for_mpi) for options in peers.ucc_options(where)]
    for name, options, takes in settings:
        start = functools.partial(peers.open_mpi, where, options)
        seconds = jobs.enter_context(turns.job(start, size))
        yield Entrant(name, functools.partial(seconds, "mpi"), takes)


def _ranks(where, names, env, path):
    return Ranks(timing.serve, where, path, names, env=env)


def _is_not_torchs(case):
    return " " not in case[0]


def _is_for_mpi(case):
    return _is_not_torchs(case) and case[2] == "float32"


def _is_allreduce(case):
    return (case[0], case[2]) == ("allreduce", "float32")


def allreduce_table(title, found):
    sizes = [nbytes for name, nbytes, dtype in found if (name, dtype) == ("allreduce", "float32")]
    report.heading(title, *map(report.size, sizes))
    for name, label in NAMES.items():
        if name in found["allreduce", sizes[0], "float32"]:
            report.row(label, *(found["allreduce", nbytes, "float32"][name] for nbytes in sizes))


def summary(results):
    """`results` is by setting. A speed-up below 1 is a case that the peer wins."""
    report.heading("Speed-up: least, median", "Cases", *(f"over {NAMES[peer]}" for peer in RIVALS))
    for setting, found in results.items():
        ratios = [list(_speed_ups(found, peer).values()) for peer in RIVALS]
        cells = (f"{min(r):.2f}x, {statistics.median(r):.1f}x" if r else "" for r in ratios)
        report.row(setting, str(len(found)), *cells)
    report.heading("A peer wins", "Peer", "Cases, and BPCM's time over the peer's")
    for setting, found in results.items():
        by_mpi = [_speed_ups(found, peer) for peer in ("mpi", "ucc")]
        best_mpi = {case: min(each[case] for each in by_mpi) for case in by_mpi[0]}
        for peer, ratios in (("Gloo", _speed_ups(found, "gloo")), ("Either Open MPI", best_mpi)):
            lost = [(case, ratio) for case, ratio in ratios.items() if ratio < 1 / 1.05]
            groups = itertools.groupby(lost, lambda entry: entry[0][0])
            text = "; ".join(f"{name} {', '.join(map(_lost_case, each))}" for name, each in groups)
            if text:
                report.row(setting, peer, text)


def draw(results, name):
    """Each contender's allreduce, against Gloo's."""
    rows = math.ceil(len(results) / 2)
    figure, axes = report.plot("Bytes", "Allreduce, times as fast as Gloo", rows, 2)
    for each, (setting, found) in zip(axes.flat, results.items(), strict=False):
        line = {
            n: row
            for (what, n, dtype), row in found.items()
            if (what, dtype) == ("allreduce", "float32")
        }
        for colour, (contender, label) in enumerate(NAMES.items()):
            points = [
                (n, row["gloo"] / row[contender])
                for n, row in sorted(line.items())
                if contender in row
            ]
            if points:
                each.loglog(
                    *zip(*points, strict=True), f"C{colour}.-", label=label.replace("`", "")
                )
        each.set_title(setting, fontsize=10)
    axes.flat[0].legend(fontsize=8)
    report.save(figure, name)


def _speed_ups(found, peer):
    return {case: row[peer] / row[RIVALS[peer]] for case, row in found.items() if peer in row}


def _lost_case(entry):
    (name, nbytes, dtype, *_), ratio = entry
    what = "" if name == "barrier" else report.size(nbytes) + " bf16" * (dtype == "bfloat16") + " "
    return f"{what}({1 / ratio:.1f}x)"
