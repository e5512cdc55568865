"""The cost model that picks among algorithms.

Its parameters are constants. The choice of algorithm sets the order of summation, so a choice that
depended on measurements would give different bits from run to run.
"""

from dataclasses import dataclass

from bpcm.plan.program import Layout


@dataclass(frozen=True)
class Medium:
    latency: float  # seconds for a message that the next step waits for
    overhead: float  # seconds to send one more message
    bandwidth: float  # bytes per second

    def time(self, hops: float, nbytes: float, messages: float = 0) -> float:
        return hops * self.latency + messages * self.overhead + nbytes / self.bandwidth


SHARED_MEMORY = Medium(latency=1e-6, overhead=0.2e-6, bandwidth=10e9)
NETWORK = Medium(latency=25e-6, overhead=5e-6, bandwidth=1.25e9)


@dataclass(frozen=True)
class Workload:
    """The argument of a cost function, which returns seconds, or None if it does not apply."""

    layout: Layout
    #: The size of one block.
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
        """The largest number of ranks on one node."""
        return max(map(len, self.layout.nodes))

    def flat(self, hops: float, nbytes: float, messages: float = 0, crossing: float = 1) -> float:
        """Estimates the seconds of a topology-blind algorithm in which a rank sends `nbytes`.

        `crossing` times `nbytes` leaves each node, over the rails that its ranks share.
        """
        if self.nodes == 1:
            return self.local.time(hops, nbytes, messages)
        return self.network.time(hops, nbytes * crossing, messages)

    @property
    def all_to_all_crossing(self) -> float:
        """`crossing` for an all-to-all pattern, plus 10% for congestion in the switches."""
        return 1.1 * self.per_node * (self.size - self.per_node) / max(self.size - 1, 1)
