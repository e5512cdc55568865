"""`bpcm tune`: tries every setting on this job's ranks, and writes the best as a config file."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import bpcm
from bpcm.cli.options import Launched, Local, relaunch, size_option
from bpcm.errors import ArgumentError

_OUTPUT = Path("tuned.toml")


def tune(
    output: Annotated[Path, Option("--output", "-o", help="It must not exist.")] = _OUTPUT,
    sizes: Annotated[str, Option(help="Of the larger buffer.")] = "64KiB,1MiB,25MiB",
    collective: Annotated[str, Option("--collective", "-c")] = "allreduce",
    iters: Annotated[int, Option("--iters", "-n", min=1, help="Calls for each setting.")] = 3,
    local: Local = None,
    launched: Launched = False,
) -> None:
    """Search algorithms, segments, windows and rails. Use --local, or run this as every rank."""
    from bpcm.cli.measure import Benchmark
    from bpcm.cli.sweep import sweep

    chosen = sorted({size_option(size) for size in sizes.split(",")})
    benchmark = Benchmark(collective, "float32", "sum", False, iters, 1)
    if local and not launched:
        relaunch(local)
    with bpcm.init(tune="off") as comm:
        try:
            file = output.open("x") if comm.rank == 0 else None
        except OSError as error:
            raise ArgumentError(f"cannot write {output}: {error.strerror}") from None
        rules: list[dict[str, Any]] = []
        try:
            for nbytes, larger in zip(chosen, [*chosen[1:], None], strict=True):
                settings, seconds, default = sweep(comm, benchmark, collective, nbytes)
                if file:
                    found = ", ".join(f"{key} {value}" for key, value in settings.items())
                    times = f"{seconds * 1e6:.0f} us against the defaults' {default * 1e6:.0f}"
                    print(f"{nbytes} bytes: {times}; {found or 'the defaults stay'}", flush=True)
                # Each rule reaches up to the geometric mean of its size and the next one.
                low = rules[-1]["max_size"] + 1 if rules else nbytes // 4
                high = math.isqrt(nbytes * larger) if larger else nbytes * 4
                rule = {"collective": collective, "min_size": low, "max_size": high}
                rules.append(rule | {"min_ranks": comm.size, "max_ranks": comm.size} | settings)
        finally:
            if file:
                with file:
                    file.write(_as_toml(rules))
                if not rules:
                    output.unlink()


def _as_toml(rules: list[dict[str, Any]]) -> str:
    tables = (
        "\n[[rule]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in rule.items())
        for rule in rules
    )
    return "# By `bpcm tune`, for the ranks, nodes and rails that it ran on.\n" + "".join(tables)
