"""Every collective through each interface, beside the peers: on one node, and between hosts."""

import itertools
import math
import statistics

from benchmarks import peers, report, timing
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


def cases_of(sizes, dtypes, names=timing.SHAPES):
    found = itertools.product(names, sizes, dtypes)
    # Only a reduction does anything with the dtype.
    found = (case for case in found if case[2] == "float32" or "reduce" in case[0])
    return [case for case in found if case[0] != "barrier" or case[1] == sizes[0]]


def measure(where, cases, ours=("bpcm", "numpy")):
    """The seconds by case and contender. `where` is a number of ranks or a cluster."""
    on_one_node = isinstance(where, int)
    found = {case: {} for case in cases}
    gloo_settings = [{}] if on_one_node else peers.gloo_interfaces(where)
    runs = [
        (["gloo", *ours], cases, gloo_settings[0]),
        *((["gloo"], cases, env) for env in gloo_settings[1:]),
    ]
    # Open MPI has a run for each of its algorithms, so where those matter the others get as many.
    is_fast = on_one_node or not any(where.rates)
    if is_fast and (where if on_one_node else len(where.hosts)) == 2:
        runs += [(["gloo", *ours], peers.allreduces(cases), {})] * (
            len(peers.ALLREDUCE_ALGORITHMS) - 1
        )
    for names, some, env in runs:
        with Ranks(
            timing.times,
            where if on_one_node else where.hosts,
            names,
            some,
            env=env or gloo_settings[0],
        ) as ranks:
            by_rank = ranks.results(timeout=1800)
        for case, *rows in zip(some, *by_rank, strict=True):
            for name, times in zip(names, zip(*rows, strict=True), strict=True):
                if times[0]:
                    found[case][name] = min(found[case].get(name, math.inf), max(times))
    plain = [case for case in cases if case[2] == "float32" and " " not in case[0]]
    for name, start in (("mpi", peers.open_mpi), ("ucc", peers.open_mpi_with_ucc)):
        for case, seconds in (
            zip(plain, start(where, plain), strict=True) if peers.has_open_mpi() else ()
        ):
            found[case][name] = seconds
    return found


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
    (name, nbytes, dtype), ratio = entry
    what = "" if name == "barrier" else report.size(nbytes) + " bf16" * (dtype == "bfloat16") + " "
    return f"{what}({1 / ratio:.1f}x)"
