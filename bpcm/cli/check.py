"""`bpcm check`: proves algorithms, validates the configuration, and explains a choice."""

import dataclasses
import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from bpcm.cli.options import size_option
from bpcm.config import Config, load_config
from bpcm.errors import ArgumentError, BpcmError, suggest
from bpcm.plan import checker, registry
from bpcm.plan.collectives import COLLECTIVES, Collective
from bpcm.plan.cost import Workload
from bpcm.plan.program import Layout
from bpcm.tuning.choice import choose, load_algorithms

MOST_RANKS_PROVED = 256
MOST_RANKS = 2**20


def check(
    files: Annotated[
        list[Path] | None, Argument(help="A config file, and plug-in files (.py).")
    ] = None,
    collective: Annotated[str | None, Option("--collective", "-c", help="Only this one.")] = None,
    algorithm: Annotated[str | None, Option("--algorithm", "-a", help="Only this one.")] = None,
    ranks: Annotated[
        str | None, Option(help="Rank counts, such as 1-9,16. By default 1-9.")
    ] = None,
    nodes: Annotated[
        int | None, Option(min=1, help="Spread the ranks over this many nodes.")
    ] = None,
    explain: Annotated[
        str | None, Option(help="Say what this size, such as 4MiB, would get.")
    ] = None,
) -> None:
    """Check the configuration, and prove algorithms: those of the files given, or else all."""
    config = _load(files or [])
    load_algorithms(config)
    if collective and collective not in COLLECTIVES:
        raise ArgumentError(
            f"unknown collective {collective!r}; {suggest(collective, COLLECTIVES)}"
        )
    if explain:
        for count in _counts(ranks or "2", MOST_RANKS):
            layout = _spread(count, nodes or 1)
            _explain(config, COLLECTIVES[collective or "allreduce"], layout, size_option(explain))
        return

    names = [collective] if collective else COLLECTIVES
    known = [a for name in names for a in registry.algorithms(name).values()]
    if algorithm:
        chosen = [a for a in known if a.name == algorithm]
        if not chosen:
            hint = suggest(algorithm, sorted({a.name for a in known}))
            raise ArgumentError(f"unknown algorithm {algorithm!r}; {hint}")
    else:
        chosen = [a for a in known if not files or not a.is_built_in]
    counts = _counts(ranks or "1-9", MOST_RANKS_PROVED)
    print(f"The configuration is valid. Rules: {len(config.rule)}.")
    failures = sum(not _prove(each, counts, nodes) for each in chosen)
    if failures:
        raise BpcmError(f"{failures} of {len(chosen)} algorithms are wrong")


def layouts(count: int) -> list[Layout]:
    """Layouts to prove: one node, a node per rank, four ranks per node, and uneven nodes."""
    placements = {(0,) * count, tuple(range(count)), tuple(r // 4 for r in range(count))}
    placements.add(tuple(r * r % 5 for r in range(count)))
    return [Layout.of(places) for places in sorted(placements)]


def _prove(algorithm: registry.Algorithm, counts: list[int], nodes: int | None) -> bool:
    try:
        for count in [2] if algorithm.collective.name == "message" else counts:
            roots = sorted({0, count // 2, count - 1}) if algorithm.collective.rooted else [0]
            for layout in [_spread(count, nodes)] if nodes else layouts(count):
                for root in roots:
                    checker.check(algorithm, layout, root)
    except BpcmError as error:
        print(f"WRONG  {error}")
        return False
    print(f"ok     {algorithm}")
    return True


def _explain(config: Config, collective: Collective, layout: Layout, nbytes: int) -> None:
    block = nbytes // collective.most_blocks(layout.size)
    choice = choose(config.rule, collective, layout, block, one_rail=len(config.rails or ()) == 1)
    print(f"{collective.name} of {nbytes} bytes; ranks: {layout.size}, nodes: {len(layout.nodes)}")
    for key, value, default_source in (
        ("algorithm", choice.algorithm.name, "the quickest by the cost model"),
        ("segment", choice.segment, "the default"),
        ("window", choice.window, "the default"),
        ("rails", ", ".join(choice.rails or config.rails or ["all"]), "the job's"),
        ("codec", choice.codec.name if choice.codec else "none", "the default"),
    ):
        print(f"  {key} = {value} ({choice.sources.get(key, default_source)})")
    print("  The cost model's estimates:")
    for seconds, candidate in registry.estimates(collective.name, Workload(layout, block)):
        print(f"    {candidate.name:<20}{seconds * 1e6:>12.1f} us")


def _load(files: list[Path]) -> Config:
    plugins = [str(path.resolve()) for path in files if path.suffix == ".py"]
    others = [path for path in files if path.suffix != ".py"]
    if len(others) > 1:
        raise ArgumentError("give one config file at a time")
    config = load_config(*others)
    return dataclasses.replace(config, plugins=(*config.plugins, *plugins))


def _counts(text: str, most: int) -> list[int]:
    counts: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", part)
        if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]) <= most:
            raise ArgumentError(f"--ranks {text}: expected counts from 1 to {most}, as in 1-9,16")
        counts += range(int(match[1]), int(match[2] or match[1]) + 1)
    return counts


def _spread(count: int, nodes: int) -> Layout:
    return Layout.of([rank * nodes // count for rank in range(count)])
