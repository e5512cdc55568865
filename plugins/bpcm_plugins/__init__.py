"""BPCM's own algorithms. Importing a module registers what it defines."""

from bpcm_plugins import chain, direct, dissemination, ring

__all__ = ["chain", "direct", "dissemination", "ring"]
