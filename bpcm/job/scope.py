"""What the watchdog knows of a stream."""

from enum import Enum
from typing import NamedTuple


class Purpose(Enum):
    COLLECTIVES = "collectives"
    #: The program's own sends and receives, which time out only while it waits for them.
    MESSAGES = "messages"
    #: Sends and receives that make up a collective, and time out as one does.
    ALLTOALLV = "alltoallv"


class Scope(NamedTuple):
    #: None: the whole job. For messages, the ranks that can be at the other end.
    members: list[int] | None = None
    #: What to add to the names of its operations.
    label: str = ""
    timeout: float | None = None
    purpose: Purpose = Purpose.COLLECTIVES

    def label_with(self, tag: int) -> str:
        suffixes = {Purpose.MESSAGES: f" with tag {tag}", Purpose.ALLTOALLV: " in alltoallv"}
        return self.label + suffixes.get(self.purpose, "")
