"""The collectives, and the shape of their buffers.

A buffer is made of blocks of equal size: one, or one for each rank.
"""

from dataclasses import dataclass
from enum import Enum


class Blocks(Enum):
    ONE = "one"
    EACH = "one for each rank"
    EACH_AT_ROOT = "one for each rank, at the root only"

    def count(self, size: int, is_root: bool) -> int:
        if self is Blocks.ONE:
            return 1
        return size if is_root or self is Blocks.EACH else 0


@dataclass(frozen=True, eq=False)
class Collective:
    name: str
    #: None if it works in place.
    input: Blocks | None = None
    output: Blocks = Blocks.ONE
    reduces: bool = False
    rooted: bool = False


#: A collective's position is its code on the wire, so new ones go at the end.
COLLECTIVES = {
    collective.name: collective
    for collective in (
        Collective("allreduce", reduces=True),
        Collective("broadcast", rooted=True),
        Collective("barrier"),
    )
}
