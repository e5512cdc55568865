"""The registry of algorithms, and the loading of the plug-ins that fill it."""

import functools
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points

from bpcm.errors import BpcmError, ConfigError
from bpcm.plan.collectives import COLLECTIVES, Collective
from bpcm.plan.cost import Workload
from bpcm.plan.program import Layout, Program

ENTRY_POINT_GROUP = "bpcm.plugins"

Body = Callable[[Program], None]
Cost = Callable[[Workload], float | None]


@dataclass(frozen=True, eq=False)
class Algorithm:
    collective: Collective
    name: str
    body: Body
    cost: Cost | None

    def record(self, rank: int, layout: Layout, root: int = 0) -> Program:
        program = Program(self.collective, rank, layout, root)
        try:
            self.body(program)
        except Exception as error:
            cause = error if isinstance(error, BpcmError) else repr(error)
            raise ConfigError(f"{self} fails on {layout.size} ranks: {cause}") from error
        return program

    @property
    def is_built_in(self) -> bool:
        return self.body.__module__.startswith("bpcm_plugins.")

    def __str__(self) -> str:
        return f"{self.collective.name} algorithm {self.name!r}"


_registered: dict[str, dict[str, Algorithm]] = {name: {} for name in COLLECTIVES}


def algorithm(
    collective: str, *, name: str | None = None, cost: Cost | None = None
) -> Callable[[Body], Body]:
    """Register a function as an algorithm. With a `cost`, it competes to be the default."""
    if collective not in COLLECTIVES:
        raise ConfigError(f"no collective is called {collective!r}; there are {list(COLLECTIVES)}")

    def register(body: Body) -> Body:
        new = Algorithm(COLLECTIVES[collective], name or body.__name__, body, cost)
        old = _registered[collective].setdefault(new.name, new)
        if old is not new:
            raise ConfigError(f"both {old.body.__module__} and {body.__module__} define {new}")
        return body

    return register


def algorithms(collective: str) -> dict[str, Algorithm]:
    load_entry_points()
    return _registered[collective]


def estimates(collective: str, workload: Workload) -> list[tuple[float, Algorithm]]:
    """Returns (estimated seconds, algorithm) for each whose cost function applies, best first."""
    offers = ((a.cost(workload), a) for a in algorithms(collective).values() if a.cost)
    usable = [(seconds, offer) for seconds, offer in offers if seconds is not None]
    return sorted(usable, key=lambda entry: (entry[0], entry[1].name))


@functools.cache
def load_file(path: str) -> None:
    """Run a Python file, so that its algorithms register."""
    load_entry_points()
    try:
        runpy.run_path(path, run_name=path)
    except Exception as error:
        raise ConfigError(f"plug-in {path} does not load: {error}") from error


@functools.cache
def load_entry_points() -> None:
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:
            raise ConfigError(f"plug-in {entry.value} does not load: {error}") from error
