"""BPCM for PyTorch."""

from bpcm.torch.hook import HookState, allreduce_hook, register

__all__ = ["HookState", "allreduce_hook", "register"]
