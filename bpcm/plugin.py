"""The public interface for writing algorithms and codecs."""

from bpcm.plan.codecs import Element, codec
from bpcm.plan.cost import Workload
from bpcm.plan.program import Chunk, Parts, Program
from bpcm.plan.registry import algorithm

__all__ = ["Chunk", "Element", "Parts", "Program", "Workload", "algorithm", "codec"]
