"""BPCM for PyTorch."""

from bpcm.torch.averaging import Adaptive, KStepAverager
from bpcm.torch.hook import HookState, allreduce_hook, register

__all__ = ["Adaptive", "HookState", "KStepAverager", "allreduce_hook", "register"]
