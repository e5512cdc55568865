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


class Workload:
    """The argument of a cost function, which returns seconds, or None if it does not apply."""

    local = SHARED_MEMORY
    network = NETWORK

    def __init__(self, layout: Layout, nbytes: int) -> None:
        """`nbytes` is the size of one block."""
        self.layout, self.nbytes = layout, nbytes
        self.size = size = layout.size
        self.nodes = len(layout.nodes)
        #: The largest number of ranks on one node.
        self.per_node = max(map(len, layout.nodes))
        #: `flat`'s `crossing` for an all-to-all pattern, plus 10% for congestion in the switches.
        self.all_to_all_crossing = 1.1 * self.per_node * (size - self.per_node) / max(size - 1, 1)

    def flat(self, hops: float, nbytes: float, messages: float = 0, crossing: float = 1) -> float:
        """Estimates the seconds of a topology-blind algorithm in which a rank sends `nbytes`.

        `crossing` times `nbytes` leaves each node, over the rails that its ranks share.
        """
        if self.nodes == 1:
            return self.local.time(hops, nbytes, messages)
        return self.network.time(hops, nbytes * crossing, messages)
