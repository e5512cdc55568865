"""`bpcm trace`: one timeline of a job's ranks, in the Trace Event format that Perfetto opens."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from typer import Argument, Option

from bpcm.cli.options import Socket, WholeCluster, query_daemon
from bpcm.cli.view import printable
from bpcm.daemon.protocol import GetStatus, GetTrace
from bpcm.daemon.reports import JobStatus, NodeStatus, RankReport
from bpcm.errors import ArgumentError, BpcmError

POLL_SECONDS = 0.1


class Span(NamedTuple):
    start: int
    duration: int
    name: str
    number: int | None


def trace(
    job: Annotated[str | None, Argument(help="Its name or id, if several run.")] = None,
    seconds: Annotated[float, Option(min=0.1, help="How long to record; Ctrl-C ends it.")] = 5.0,
    output: Annotated[Path, Option("--output", "-o")] = Path("bpcm-trace.json"),
    cluster: WholeCluster = False,
    socket: Socket = None,
) -> None:
    """Record a running job's operations, as a timeline for ui.perfetto.dev."""
    nodes = query_daemon(socket, GetStatus(cluster))
    chosen = _choose(nodes, job)
    hosting = [node for node in nodes if any(each.job == chosen.job for each in node.jobs)]
    recording = Recording(GetTrace(chosen.job, {}, [n.peer for n in hosting if n.peer is not None]))
    recording.add(query_daemon(socket, recording.request))
    try:
        with output.open("w") as file:
            deadline = time.monotonic() + seconds
            with suppress(KeyboardInterrupt, BpcmError):  # what has been recorded is kept
                while time.monotonic() < deadline:
                    time.sleep(POLL_SECONDS)
                    recording.add(query_daemon(socket, recording.request))
            json.dump({"traceEvents": list(recording.events())}, file)
    except OSError as error:
        raise ArgumentError(f"cannot write {output}: {error.strerror}") from None
    count, ranks = sum(map(len, recording.spans.values())), len(recording.hosts)
    print(f"{output}: {count} operations of {ranks} of the job's {chosen.size} ranks")
    if recording.lost:
        print(f"{recording.lost} more came too fast to be recorded")


def _choose(nodes: list[NodeStatus], wanted: str | None) -> JobStatus:
    running = {job.job: job for node in nodes for job in node.jobs}.values()
    matching = [job for job in running if wanted in (None, job.job, job.name)]
    if len(matching) == 1:
        return matching[0]
    listed = ", ".join(printable(f"{job.name} ({job.job})") for job in running) or "none"
    problem = "several jobs match; give an id" if matching else "there is no such job"
    raise ArgumentError(f"{problem}. Running: {listed}")


class Recording:
    def __init__(self, request: GetTrace) -> None:
        self.request, self.lost, self._began = request, 0, time.time_ns()
        self.spans: defaultdict[int, list[Span]] = defaultdict(list)
        self.hosts: dict[int, str] = {}
        self._last_report: dict[int, RankReport | None] = {}

    def add(self, nodes: list[NodeStatus]) -> None:
        for host, rank in ((n.host, r) for n in nodes for job in n.jobs for r in job.ranks):
            self.hosts[rank.rank], self._last_report[rank.rank] = host, rank.report
            if timeline := rank.timeline:
                self.request.cursors[rank.rank] = timeline.cursor
                self.lost += timeline.lost
                self.spans[rank.rank] += [
                    Span(start, duration, "".join(timeline.names[name : name + 1]), number)
                    for name, number, start, duration in timeline.spans
                ]

    def events(self) -> Iterator[dict[str, Any]]:
        now = time.time_ns()
        for rank, report in self._last_report.items():
            if report and report.operation and report.stalled_seconds:
                start = max(now - int(report.stalled_seconds * 1e9), self._began)
                name = f"unfinished: {report.operation}"
                self.spans[rank].append(Span(start, now - start, name, None))
        first = min((span.start for spans in self.spans.values() for span in spans), default=0)
        for rank, host in sorted(self.hosts.items()):
            where = {"pid": rank + 1}  # Perfetto treats pid 0 as the kernel
            title = {"name": f"rank {rank} on {host}"}
            yield where | {"ph": "M", "name": "process_name", "args": title}
            # Events on one track must not overlap, so each goes on the first track that is free.
            free_at: list[int] = []
            for span in sorted(self.spans[rank], key=lambda span: span.start):
                free = (track for track, end in enumerate(free_at) if end <= span.start)
                track = next(free, len(free_at))
                free_at[track : track + 1] = [span.start + span.duration]
                times = {"ts": (span.start - first) / 1e3, "dur": span.duration / 1e3}
                what = {"ph": "X", "name": span.name, "args": {"operation": span.number}}
                yield where | {"tid": (rank + 1) * 1000 + track} | times | what
