"""BPCM: collectives over every spare NIC at once. Start with `bpcm.init()`."""

import importlib
from typing import TYPE_CHECKING, Any

from bpcm.errors import (
    AbortedError,
    ArgumentError,
    BpcmError,
    ConfigError,
    DeviceError,
    MismatchError,
    NetworkError,
    RankAbsentError,
    RankDiedError,
    RankFrozenError,
    StartupError,
)

if TYPE_CHECKING:
    from bpcm.communicator import Communicator
    from bpcm.engine.work import Work
    from bpcm.startup import init

__all__ = [
    "AbortedError",
    "ArgumentError",
    "BpcmError",
    "Communicator",
    "ConfigError",
    "DeviceError",
    "MismatchError",
    "NetworkError",
    "RankAbsentError",
    "RankDiedError",
    "RankFrozenError",
    "StartupError",
    "Work",
    "init",
]

# These bring in Numba, which the daemon and most commands have no use for.
_LAZY = {"Communicator": "bpcm.communicator", "Work": "bpcm.engine.work", "init": "bpcm.startup"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'bpcm' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
