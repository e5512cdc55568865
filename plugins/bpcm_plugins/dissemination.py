"""A barrier in ceil(log2 n) rounds, for any n."""

import math

from bpcm.plugin import Program, algorithm


@algorithm("barrier", cost=lambda w: w.flat(math.log2(w.size), 0))
def dissemination(p: Program) -> None:
    """The data is empty. Reducing into it only makes each round depend on the one before."""
    distance = 1
    while distance < p.size:
        heard = p.scratch(p.data)
        p.send((p.rank + distance) % p.size, p.data)
        p.recv((p.rank - distance) % p.size, heard)
        p.reduce(p.data, heard)
        distance *= 2
