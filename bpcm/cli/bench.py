"""`bpcm bench`: its options and its table."""

import json
from typing import Annotated

from typer import Option

import bpcm
from bpcm.cli.options import AsJson, Launched, Local, relaunch, size_option
from bpcm.errors import ArgumentError

_HEADINGS = ("size", "count", "type", "redop", "time", "algbw", "busbw", "#wrong")
_UNITS = ("(B)", "(elements)", "", "", "(us)", "(GB/s)", "(GB/s)", "")
_ROW = "{:>12} {:>12} {:>10} {:>6} {:>11} {:>8} {:>8} {:>7}"


def bench(
    collective: Annotated[str, Option("--collective", "-c")] = "allreduce",
    local: Local = None,
    min_bytes: Annotated[str, Option("--min-bytes", "-b")] = "8",
    max_bytes: Annotated[str, Option("--max-bytes", "-e")] = "32MiB",
    factor: Annotated[int, Option("--factor", "-f", min=2, help="From one size to the next.")] = 4,
    sizes: Annotated[str | None, Option(help="These sizes instead, such as 8,64KiB,25MiB.")] = None,
    dtype: Annotated[str, Option("--dtype", "-d")] = "float32",
    op: Annotated[str, Option("--op", "-o")] = "sum",
    iters: Annotated[int, Option("--iters", "-n", min=1, help="Timed calls for each size.")] = 20,
    warmup: Annotated[int, Option("--warmup", "-w", min=0)] = 3,
    shared: Annotated[bool, Option(help="Use arrays from comm.empty.")] = False,
    as_json: AsJson = False,
    launched: Launched = False,
) -> None:
    """Time a collective and check its results. Use --local, or run this as every rank of a job."""
    from bpcm.cli.measure import Benchmark

    if sizes:
        chosen = [size_option(size) for size in sizes.split(",")]
    else:
        chosen = _series(min_bytes, max_bytes, factor)
    benchmark = Benchmark(collective, dtype, op, shared, iters, warmup)
    if local and not launched:
        relaunch(local)

    with bpcm.init() as comm:
        show = print if comm.rank == 0 and not as_json else lambda *_, **__: None
        show(f"# {collective} on {comm.size} ranks; median of {iters} calls, on the slowest rank")
        for heading in (_HEADINGS, _UNITS):
            show("#" + _ROW.format(*heading)[1:])
        results = []
        for nbytes in chosen:
            results.append(r := benchmark.measure(comm, nbytes))
            speeds = (f"{r.time_us:.1f}", f"{r.algbw:.2f}", f"{r.busbw:.2f}")
            show(_ROW.format(r.size, r.count, r.dtype, r.op, *speeds, r.wrong), flush=True)
        paths = comm.paths()
        for path in paths:
            sent = f"{path.bytes_sent / 1e6:.1f} MB" if path.up else "down"
            show(f"# rank 0 to rank {path.peer} on {path.rail} ({path.transport}): {sent}")
        if as_json and comm.rank == 0:
            report = {
                "collective": collective,
                "ranks": comm.size,
                "results": [result._asdict() for result in results],
                "paths": [path._asdict() for path in paths],
            }
            print(json.dumps(report, indent=2))
    if wrong := sum(result.wrong for result in results):
        raise bpcm.BpcmError(f"{wrong} elements were wrong")


def _series(first: str, last: str, factor: int) -> list[int]:
    sizes, nbytes = [], size_option(first)
    if nbytes > size_option(last):
        raise ArgumentError(f"--min-bytes {first} is more than --max-bytes {last}")
    while nbytes <= size_option(last):
        sizes.append(nbytes)
        nbytes = max(nbytes * factor, 1)
    return sizes
