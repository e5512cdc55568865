"""BPCM's exceptions, and helpers for their messages. Messages name a rank as "rank 3"."""

import difflib
from collections.abc import Callable, Iterable


class BpcmError(RuntimeError):
    """The base of all of BPCM's errors."""


class ArgumentError(BpcmError, ValueError, TypeError):
    """A call was refused. Nothing was sent, and the communicator still works."""


class ConfigError(BpcmError):
    """A setting, a config file or a plug-in is wrong."""


class StartupError(BpcmError):
    """The ranks could not find or connect to each other at start-up."""


class RankDiedError(BpcmError):
    """A rank's process ended without closing its communicator."""


class RankFrozenError(BpcmError):
    """A rank's process has stopped responding."""


class RankAbsentError(BpcmError):
    """A rank did not call an operation that the other ranks are waiting in."""


class MismatchError(BpcmError):
    """Ranks called different operations."""


class NetworkError(BpcmError):
    """All ranks have called the operation, but their data does not arrive."""


class DeviceError(BpcmError):
    """A GPU cannot be used, or has reported a fault."""


class AbortedError(BpcmError):
    """A rank was interrupted in the middle of an operation."""


def name_ranks(ranks: Iterable[int], describe: Callable[[int], str] = "rank {}".format) -> str:
    ordered = sorted(ranks)
    more = f" and {len(ordered) - 8} more" if len(ordered) > 8 else ""
    return ", ".join(map(describe, ordered[:8])) + more


def suggest(wrong: str, names: Iterable[str]) -> str:
    choices = list(names)
    nearest = difflib.get_close_matches(wrong.lower(), choices, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"the choices are {', '.join(choices)}"
