"""What ranks tell of themselves, and what `bpcm status` and `bpcm trace` are given."""

from typing import Annotated

import msgspec

Name = Annotated[str, msgspec.Meta(max_length=256)]
Text = Annotated[str, msgspec.Meta(max_length=2048)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
Few = msgspec.Meta(max_length=64)
MOST_SPANS = 1000


class RailUse(msgspec.Struct):
    """Of one rank."""

    transport: Name
    sent_bytes: Count
    #: Over the last second.
    bytes_per_second: Amount
    #: What the daemon holds it to.
    limit: Amount | None
    paths_up: Count
    paths_dead: Count
    failures: Count


class Lag(msgspec.Struct, frozen=True):
    rank: int
    host: Name
    #: In words, as in "has not called operation 7, barrier".
    problem: Text


class RankReport(msgspec.Struct):
    #: How many have finished.
    operations: Count
    #: The oldest that has not, and how long that has made no progress.
    operation: Text | None
    stalled_seconds: Amount
    #: The part of the last minute or so in which it was in an operation. A straggler has the least.
    waiting: Amount
    lagging: Annotated[list[Lag], Few]
    failure: Text | None
    rails: Annotated[dict[Name, RailUse], Few]
    #: Those that the daemon has given its progress thread.
    cores: list[int]


class Timeline(msgspec.Struct):
    """Some of a rank's operations. Times are nanoseconds since 1970."""

    #: Where to go on from, and how many before that were overwritten unread.
    cursor: Count
    lost: Count
    names: list[Text]
    #: An index into `names`, the operation's number, its start and its length.
    spans: Annotated[list[tuple[Count, int, int, int]], msgspec.Meta(max_length=MOST_SPANS)]


class RankStatus(msgspec.Struct):
    rank: int
    pid: int
    #: None if it does not answer.
    report: RankReport | None
    timeline: Timeline | None = None


class JobStatus(msgspec.Struct):
    job: Name
    name: Name
    user: Name
    size: int
    weight: float
    #: Those on this node.
    ranks: list[RankStatus]


class RailStatus(msgspec.Struct):
    name: Name
    #: None while it is down; empty if it is up without one, for the link layer.
    address: Name | None
    mtu: int
    #: Whether it reached a peer when last used, and at what rate; None until then.
    works: bool | None
    bytes_per_second: float | None


class NodeStatus(msgspec.Struct):
    host: Name
    #: Why its daemon could not be asked.
    problem: str | None = None
    rails: list[RailStatus] = []
    jobs: list[JobStatus] = []
    refused_requests: int = 0
    #: Its place among the `peers` of the daemon that was asked; None for that one.
    peer: int | None = None
