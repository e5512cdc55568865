"""The registry of lossy codecs, which send float32 values in fewer bytes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bpcm.errors import ConfigError
from bpcm.plan import registry
from bpcm.plan.checker import first_ranks_of
from bpcm.plan.program import Layout

#: The most values in one 64-byte block. `kernels.coding` holds a block's values on the stack.
MAX_VALUES = 512

#: `element(dtype)` returns `load(address, index)` and `store(address, index, value)`.
Element = Callable[[str], tuple[Callable[[int, int], Any], Callable[[int, int, Any], None]]]
#: A codec's function. It returns `encode(values, block)` and `decode(block, values)`, on addresses.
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

    With `feedback`, the rounding error is added to the next operation's values (error feedback).
    """
    if not 16 < values <= MAX_VALUES:
        raise ConfigError(f"a codec's block holds 17 to {MAX_VALUES} values, not {values}")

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
    """Returns whether each sum is computed on one rank only, which a codec requires.

    Ranks that each computed a sum, from their own exact and others' rounded values, would differ.
    """
    layout, blocks = first_ranks_of(layout), 0.0
    for rank in range(layout.size):
        sums = (a.out for a in algorithm.record(rank, layout).actions if a.out and a.left)
        blocks += sum((chunk.stop - chunk.start) / chunk.scale for chunk in sums)
    return abs(blocks - (layout.size - 1)) < 1e-6  # a sum of n values takes n - 1 additions
