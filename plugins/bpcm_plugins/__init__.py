"""BPCM's own algorithms and codecs. Importing a module registers what it defines."""

from bpcm_plugins import chain, codecs, direct, dissemination, doubling, layered, ring, trees

__all__ = ["chain", "codecs", "direct", "dissemination", "doubling", "layered", "ring", "trees"]
