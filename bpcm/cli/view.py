"""Draws the daemons' status for a terminal."""

from collections import defaultdict
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from bpcm.daemon.reports import (
    JobStatus,
    NodeStatus,
    RailReport,
    RailStatus,
    RankReport,
    RankStatus,
)

MOST_RANKS_SHOWN = 16
HostsAndRanks = list[tuple[str, RankStatus]]


def printable(text: object) -> str:
    """Escapes control characters, with which another user's job name could control the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def rate(bytes_per_second: float | None) -> str:
    if bytes_per_second is None:
        return ""
    bits = 8 * bytes_per_second
    return f"{bits / 1e9:.2f} Gbit/s" if bits >= 1e9 else f"{bits / 1e6:.0f} Mbit/s"


def table(*headings: str) -> Table:
    return Table(*(Column(each, overflow="fold") for each in headings), box=None, pad_edge=False)


def add_row(to: Table, *cells: object, style: str = "") -> None:
    to.add_row(*(Text(printable(cell)) for cell in cells), style=style)


def draw(nodes: list[NodeStatus]) -> RenderableType:
    jobs: defaultdict[tuple[str, str], HostsAndRanks] = defaultdict(list)
    info: dict[tuple[str, str], JobStatus] = {}
    for node in nodes:
        for job in node.jobs:
            info[job.user, job.job] = job
            jobs[job.user, job.job] += [(node.host, rank) for rank in job.ranks]
    parts = [_rails(nodes), *(part for key in jobs for part in _job(info[key], jobs[key]))]
    return Group(*parts, *[] if jobs else [Text("\nNo job is running.")])


def _rails(nodes: list[NodeStatus]) -> RenderableType:
    rails = table("Host", "Rail", "Address", "State", "Capacity", "Sending")
    for node in nodes:
        reports = [rank.report for job in node.jobs for rank in job.ranks if rank.report]
        for rail in node.rails:
            uses = [report.rails[rail.name] for report in reports if rail.name in report.rails]
            state = _rail_state(rail, uses)
            cells = rate(rail.bytes_per_second), rate(sum(use.bytes_per_second for use in uses))
            style = "" if state == "up" else "red"
            add_row(rails, node.host, rail.name, rail.address or "", state, *cells, style=style)
        if not node.rails and not node.problem:
            add_row(rails, node.host, "none")
    problems = (Text(printable(f"{n.host}: {n.problem}"), "red") for n in nodes if n.problem)
    return Group(rails, *problems)


def _rail_state(rail: RailStatus, uses: list[RailReport]) -> str:
    dead_paths, in_use = sum(use.paths_dead for use in uses), any(use.paths_up for use in uses)
    if rail.address is None:
        return "down"
    if dead_paths and in_use:
        return f"up; dead paths: {dead_paths}"
    return "dead" if dead_paths or (rail.works is False and not in_use) else "up"


def _job(job: JobStatus, members: HostsAndRanks) -> Iterator[RenderableType]:
    heading = f"{job.name} ({job.job}) of {job.user}: {job.size} ranks, weight {job.weight:g}"
    yield Text("\n" + printable(heading), "bold")
    reports = [rank.report for _, rank in members if rank.report]
    lags = {lag.rank: lag for report in reports for lag in report.lagging}
    for failure in dict.fromkeys(filter(None, (report.failure for report in reports))):
        yield Text(printable(f"It has failed: {failure}"), "red")
    for lag in lags.values():
        line = f"Lagging: rank {lag.rank} on {lag.host} {lag.problem}"
        yield Text(printable(line), "red")

    def stragglers_first(entry: tuple[str, RankStatus]) -> tuple[bool, float]:
        rank = entry[1]
        return rank.rank not in lags, rank.report.waiting if rank.report else -1

    shown = sorted(members, key=stragglers_first)[:MOST_RANKS_SHOWN]
    ranks = table("Rank", "Host", "Pid", "Done", "Waiting", "Sending", "Limit", "Now")
    for host, rank in sorted(shown, key=lambda entry: entry[1].rank):
        cells = _rank_cells(rank.report) if rank.report else [""] * 4 + ["does not answer"]
        style = "red" if rank.rank in lags or not rank.report else ""
        add_row(ranks, rank.rank, host, rank.pid, *cells, style=style)
    yield ranks
    if len(members) > len(shown):
        yield Text(f"and {len(members) - len(shown)} ranks that wait more")


def _rank_cells(report: RankReport) -> list[object]:
    limits = [use.limit for use in report.rails.values() if use.limit]
    doing = report.operation or ("failed" if report.failure else "in no operation")
    stalled = f", stalled for {report.stalled_seconds:.0f} s" * (report.stalled_seconds >= 1)
    return [
        report.operations,
        f"{report.waiting:.0%}",
        rate(sum(use.bytes_per_second for use in report.rails.values())) if report.rails else "",
        rate(sum(limits)) if limits else "",
        doing + stalled,
    ]
