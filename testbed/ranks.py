"""Runs a function as each rank of a job, in real processes, and collects what they return."""

import importlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from testbed.hosts import Host

ROOT = Path(__file__).parents[1]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def clean_environment() -> dict[str, str]:
    """Keeps a job away from the machine's own daemon, settings and launcher."""
    foreign = ("BPCM_", "SLURM_", "OMPI_", "PMI_", "TORCHELASTIC_", "LOCAL_")
    kept = {k: v for k, v in os.environ.items() if not k.startswith(foreign) or "CACHE" in k}
    return kept | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "OMP_NUM_THREADS": "1"}


class Ranks:
    """`where` is a number of ranks on this node; or each rank's host; or each rank's node name,
    for nodes that talk through UCX on loopback. `only` starts just some of them."""

    def __init__(
        self,
        function: Callable[..., Any],
        where: int | Sequence[Host] | str,
        *args: Any,
        env: Mapping[str, str] | None = None,
        only: Sequence[int] | None = None,
    ) -> None:
        places: Sequence[Any] = [None] * where if isinstance(where, int) else where
        self._folder = tempfile.TemporaryDirectory(prefix="bpcm-ranks-")
        self.folder = Path(self._folder.name)
        module = sys.modules[function.__module__].__spec__
        assert module
        job = clean_environment() | {
            "WORLD_SIZE": str(len(places)),
            "MASTER_ADDR": places[0].address if isinstance(places[0], Host) else "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "GLOO_SOCKET_IFNAME": "mgmt" if isinstance(places[0], Host) else "lo",
        }
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        for rank in range(len(places)) if only is None else only:
            place = places[rank]
            node = {"BPCM_NODE": place, "BPCM_RAILS": "lo"} if isinstance(place, str) else {}
            command = [sys.executable, "-m", __name__, module.name, function.__name__]
            with (self.folder / f"{rank}.log").open("w") as log:
                self.processes[rank] = subprocess.Popen(
                    [*getattr(place, "prefix", ()), *command, json.dumps(args), self.folder],
                    env=job | node | {"RANK": str(rank)} | dict(env or {}),
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes.values():
            process.kill()
            process.wait()
        self._folder.cleanup()

    def log(self, rank: int) -> str:
        return (self.folder / f"{rank}.log").read_text()

    def reached(self, mark: str, timeout: float = 120) -> None:
        """Wait until every rank has printed `mark`."""
        deadline = time.monotonic() + timeout
        while not all(mark in self.log(rank) for rank in self.processes):
            if time.monotonic() > deadline or any(p.poll() for p in self.processes.values()):
                raise AssertionError(self._account(f"not every rank reached {mark!r}"))
            time.sleep(0.01)

    def results(self, ranks: Sequence[int] | None = None, timeout: float = 240) -> list[Any]:
        deadline, chosen = time.monotonic() + timeout, list(ranks or self.processes)
        while True:
            codes = [self.processes[rank].poll() for rank in chosen]
            if any(codes) or time.monotonic() > deadline:
                time.sleep(0.5)  # the cause may be in another rank's last words
                raise AssertionError(self._account("a rank failed" if any(codes) else "timed out"))
            if None not in codes:
                return [json.loads((self.folder / f"{r}.json").read_text()) for r in chosen]
            time.sleep(0.05)

    def _account(self, headline: str) -> str:
        logs = (f"--- rank {r}, exit {p.poll()}\n{self.log(r)}" for r, p in self.processes.items())
        return "\n".join((headline, *logs))


def run(function: Callable[..., Any], where: Any, *args: Any, **options: Any) -> list[Any]:
    with Ranks(function, where, *args, **options) as ranks:
        return ranks.results()


if __name__ == "__main__":
    module, name, arguments, folder = sys.argv[1:]
    result = getattr(importlib.import_module(module), name)(*json.loads(arguments))
    Path(folder, f"{os.environ['RANK']}.json").write_text(json.dumps(result))
