"""Where codecs register: ways to send float32 in fewer bytes, at the cost of precision."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bpcm.errors import ConfigError
from bpcm.plan import registry
from bpcm.plan.checker import sample_of
from bpcm.plan.program import Layout

#: The bytes that a codec puts its values into.
BLOCK_BYTES = 64
MOST_VALUES = 512

#: element(dtype) gives load(address, index) and store(address, index, value).
Element = Callable[[str], tuple[Callable[[int, int], Any], Callable[[int, int, Any], None]]]
#: It gives encode(values, block) and decode(block, values), which take addresses.
Body = Callable[[Element], tuple[Callable[[int, int], None], Callable[[int, int], None]]]


@dataclass(frozen=True, eq=False)
class Codec:
    name: str
    body: Body
    values: int
    feedback: bool
    cuda: str | None

    @property
    def plain_bytes(self) -> int:
        return 4 * self.values


_registered: dict[str, Codec] = {}


def codec(
    values: int, *, name: str | None = None, feedback: bool = False, cuda: str | None = None
) -> Callable[[Body], Body]:
    """Register a codec that puts this many float32 values into 64 bytes.

    With `feedback`, what rounding loses is added to the next operation's values.
    """
    if not 16 < values <= MOST_VALUES:
        raise ConfigError(f"a codec's block holds 17 to {MOST_VALUES} values, not {values}")

    def register(body: Body) -> Body:
        new = Codec(name or body.__name__, body, values, feedback, cuda)
        if (old := _registered.setdefault(new.name, new)) is not new:
            raise ConfigError(f"both {old.body.__module__} and {body.__module__} define {new.name}")
        return body

    return register


def codecs() -> dict[str, Codec]:
    registry.load_entry_points()
    return _registered


@functools.lru_cache(256)
def sums_once(algorithm: registry.Algorithm, layout: Layout) -> bool:
    """Whether no two ranks work out the same sum. They would round it differently."""
    layout, blocks = sample_of(layout), 0.0
    for rank in range(layout.size):
        sums = (a.out for a in algorithm.record(rank, layout).actions if a.out and a.left)
        blocks += sum((chunk.stop - chunk.start) / chunk.scale for chunk in sums)
    return abs(blocks - (layout.size - 1)) < 1e-6
