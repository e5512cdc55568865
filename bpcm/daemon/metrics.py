"""A node's status as Prometheus metrics."""

import ipaddress
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bpcm.config import Config
from bpcm.daemon.reports import NodeStatus
from bpcm.errors import ConfigError

DEFAULT_PORT = 62001
#: The label is `job_id` because Prometheus reserves `job`.
_RANK = ("job_id", "job_name", "user", "rank")
_FAMILIES = {
    "rail_up": ("1 if the rail is up, and reached a peer when last used.", ("rail",)),
    "rail_capacity_bytes_per_second": ("Bandwidth measured by the last job.", ("rail",)),
    "refused_requests_total": ("Requests and connections that the daemon has refused.", ()),
    "job_weight": ("The job's weight when jobs share a rail.", _RANK[:3]),
    "rank_answers": ("0 if the process is stopped or frozen.", _RANK),
    "rank_failed": ("1 if the rank's job has failed.", _RANK),
    "rank_lagging": ("1 if other ranks are known to wait for this rank.", _RANK),
    "rank_operations_total": ("Finished operations.", _RANK),
    "rank_stalled_seconds": ("Time since the rank's operation last made progress.", _RANK),
    "rank_waiting_ratio": ("Fraction of the last minute spent in operations.", _RANK),
    "sent_bytes_total": ("Payload sent on the rail.", (*_RANK, "rail")),
    "limit_bytes_per_second": ("The rank's rate limit on the rail.", (*_RANK, "rail")),
    "dead_paths": ("Peers that the rank cannot reach over the rail.", (*_RANK, "rail")),
    "path_failures_total": ("How often a path over the rail has failed.", (*_RANK, "rail")),
}


def check_metrics(config: Config) -> None:
    if config.metrics and not config.key_file and not _is_loopback(config.metrics[0]):
        raise ConfigError(
            f"metrics = {config.metrics[0]!r}: without a key_file, only loopback is allowed"
        )


def serve_metrics(config: Config, status: Callable[[], NodeStatus]) -> Callable[[], None]:
    """Returns a function that stops the server. `status` is called on the server's threads."""
    assert config.metrics
    host, port = config.metrics[0].replace("*", "0.0.0.0"), config.metrics[1] or DEFAULT_PORT
    registry = CollectorRegistry(auto_describe=False)
    registry.register(_Collector(status))
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as error:
        raise ConfigError(f"cannot serve metrics on {host}:{port}: {error.strerror}") from None
    server.RequestHandlerClass.timeout = 5  # type: ignore[attr-defined]

    def stop() -> None:
        server.shutdown()
        server.server_close()

    return stop


class _Collector(Collector):
    def __init__(self, status: Callable[[], NodeStatus]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        families = {}
        for name, (meaning, labels) in _FAMILIES.items():
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            families[name] = kind(f"bpcm_{name}", meaning, labels=labels)
        for name, label_values, value in _samples(self._status()):
            if value is not None:
                families[name].add_metric(label_values, float(value))
        yield from families.values()


def _samples(node: NodeStatus) -> Iterator[tuple[str, list[str], float | None]]:
    yield "refused_requests_total", [], node.refused_requests
    for rail in node.rails:
        yield "rail_up", [rail.name], rail.address is not None and rail.works is not False
        yield "rail_capacity_bytes_per_second", [rail.name], rail.bytes_per_second
    for job in node.jobs:
        yield "job_weight", [job.job, job.name, job.user], job.weight
        for rank in job.ranks:
            who, report = [job.job, job.name, job.user, str(rank.rank)], rank.report
            yield "rank_answers", who, report is not None
            if not report:
                continue
            yield "rank_failed", who, report.failure is not None
            yield "rank_lagging", who, any(lag.rank == rank.rank for lag in report.lagging)
            yield "rank_operations_total", who, report.operations
            yield "rank_stalled_seconds", who, report.stalled_seconds
            yield "rank_waiting_ratio", who, report.waiting
            for name, use in report.rails.items():
                yield "sent_bytes_total", [*who, name], use.sent_bytes
                yield "limit_bytes_per_second", [*who, name], use.limit
                yield "dead_paths", [*who, name], use.paths_dead
                yield "path_failures_total", [*who, name], use.failures


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
