"""The cost model that picks among algorithms.

Its figures are constants. The choice sets the order of summation, so it must not depend on anything
that is measured.
"""

from dataclasses import dataclass

from bpcm.plan.program import Layout


@dataclass(frozen=True)
class Medium:
    latency: float  # seconds for a message that the next step waits for
    overhead: float  # seconds to send one more message
    bandwidth: float  # bytes a second

    def time(self, hops: float, nbytes: float, messages: float = 0) -> float:
        return hops * self.latency + messages * self.overhead + nbytes / self.bandwidth


SHARED_MEMORY = Medium(latency=1e-6, overhead=0.2e-6, bandwidth=10e9)
NETWORK = Medium(latency=25e-6, overhead=5e-6, bandwidth=1.25e9)


@dataclass(frozen=True)
class Workload:
    """What a cost function is given. It returns seconds, or None where the algorithm is no use."""

    layout: Layout
    #: Of one block.
    nbytes: int

    local = SHARED_MEMORY
    network = NETWORK

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def nodes(self) -> int:
        return len(self.layout.nodes)

    @property
    def per_node(self) -> int:
        """The most ranks that a node has."""
        return max(map(len, self.layout.nodes))

    def flat(self, hops: float, nbytes: float, messages: float = 0, crossing: float = 1) -> float:
        """The time of an algorithm that ignores nodes, in which a rank sends `nbytes`.

        `crossing` is how many ranks' worth of that leaves one node over its shared rails.
        """
        if self.nodes == 1:
            return self.local.time(hops, nbytes, messages)
        return self.network.time(hops, nbytes * crossing, messages)

    @property
    def all_to_all_crossing(self) -> float:
        """`crossing` where every rank sends equally to every other, which also crowds switches."""
        return 1.1 * self.per_node * (self.size - self.per_node) / max(self.size - 1, 1)
