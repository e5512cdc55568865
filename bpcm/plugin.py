"""The public interface for writing algorithms."""

from bpcm.plan.cost import Workload
from bpcm.plan.program import Chunk, Parts, Program
from bpcm.plan.registry import algorithm

__all__ = ["Chunk", "Parts", "Program", "Workload", "algorithm"]
