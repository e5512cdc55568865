"""BPCM's own algorithms. Importing a module registers what it defines."""

from bpcm_plugins import chain, direct, dissemination, doubling, layered, ring, trees

__all__ = ["chain", "direct", "dissemination", "doubling", "layered", "ring", "trees"]
