"""The collectives, and the shape of their buffers.

A buffer is made of blocks of equal size: one, or one for each rank.
"""

from dataclasses import dataclass
from enum import Enum

#: Where a value comes from: a rank, and a block of that rank's input.
Origin = tuple[int, int]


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
    #: None for a collective that works in place.
    input: Blocks | None = None
    output: Blocks = Blocks.ONE
    reduces: bool = False
    rooted: bool = False

    def origins(self, rank: int, block: int, size: int, root: int) -> list[Origin]:
        """The specification: what each block of a rank's output must be made of."""
        everyone = range(size)
        match self.name:
            case "allreduce" | "barrier":
                return [(other, 0) for other in everyone]
            case "reduce":
                return [(other, 0) for other in (everyone if rank == root else [rank])]
            case "reduce_scatter":
                return [(other, rank) for other in everyone]
            case "allgather" | "gather":
                return [(block, 0)]
            case "alltoall":
                return [(block, rank)]
            case "scatter":
                return [(root, rank)]
        return [(root, 0)]

    def most_blocks(self, size: int) -> int:
        """Returns the number of blocks in the largest buffer of any rank."""
        return max(blocks.count(size, True) for blocks in (self.input, self.output) if blocks)


#: A collective's position is its code on the wire, so new ones go at the end.
COLLECTIVES = {
    collective.name: collective
    for collective in (
        Collective("allreduce", reduces=True),
        Collective("broadcast", rooted=True),
        Collective("barrier"),
        Collective("reduce", reduces=True, rooted=True),
        Collective("allgather", Blocks.ONE, Blocks.EACH),
        Collective("reduce_scatter", Blocks.EACH, Blocks.ONE, reduces=True),
        Collective("alltoall", Blocks.EACH, Blocks.EACH),
        Collective("gather", Blocks.ONE, Blocks.EACH_AT_ROOT, rooted=True),
        Collective("scatter", Blocks.EACH_AT_ROOT, Blocks.ONE, rooted=True),
        Collective("message"),  # a point-to-point send, from rank 0 to rank 1 of a pair
    )
}
