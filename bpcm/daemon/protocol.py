"""What clients and the daemon say to each other: MessagePack.

A job outlives an upgrade of its daemon, so within a version, messages and optional fields may only
be added.
"""

from typing import Annotated, Any

import msgspec

from bpcm.daemon.reports import Amount, Count, Few, Name, NodeStatus, RankReport, Timeline

VERSION = 1
LARGEST_MESSAGE = 64 * 1024

Cores = Annotated[list[Annotated[int, msgspec.Meta(ge=0, lt=2**16)]], msgspec.Meta(max_length=8192)]


class RailInfo(msgspec.Struct, frozen=True):
    name: Name
    #: With its prefix length, as in "10.0.1.2/24".
    address: Name


class RailHealth(msgspec.Struct, frozen=True):
    #: It reached a peer.
    up: bool
    bytes_per_second: Annotated[float, msgspec.Meta(ge=1e3, le=1e12)] | None = None


class Tuning(msgspec.Struct, frozen=True):
    algorithm: Name | None
    segment: Annotated[int, msgspec.Meta(ge=2**10, le=2**24)]
    window: Annotated[int, msgspec.Meta(ge=1, le=2**16)]
    rails: Name
    seconds_per_byte: Annotated[float, msgspec.Meta(gt=0, le=1)]


class Message(msgspec.Struct, tag=True):
    pass


# Requests, each with one reply.


class Register(Message):
    job: Name
    name: Name
    rank: int
    size: int
    #: The job's own choice of rails, if it has one.
    rails: Annotated[tuple[Name, ...], Few] | None
    #: The address that the rank's control traffic leaves from; None in a job on one node.
    control_address: Name | None
    link_rails: Annotated[tuple[Name, ...], Few] = ()


class Registered(Message):
    rails: list[RailInfo]
    #: The range of TCP ports to listen on.
    ports: tuple[int, int]
    #: What the operator should know about this node.
    notes: list[str] = []
    #: There was no spare interface, so `rails` is the management network's.
    on_management: bool = False
    #: What earlier jobs found, by rail.
    health: dict[Name, RailHealth] = {}
    #: Those for raw frames. Any that has no address is not among `rails`.
    link_rails: list[Name] = []
    #: It stands for the rails. And for rank 0, what the user's earlier jobs found on them.
    topology: Name = ""
    tuned: dict[Name, Tuning] = {}


class KeepTuning(Message):
    topology: Name
    operation: Name
    found: Tuning


class LendPort(Message):
    """Asks for a packet socket, to be sent with the token to where `reply_to` names."""

    rail: Name
    port: Annotated[int, msgspec.Meta(ge=0, lt=2**32)]
    reply_to: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{16}$")]
    token: Annotated[str, msgspec.Meta(pattern="^[0-9a-f]{32}$")]


class ReportRails(Message):
    health: Annotated[dict[Name, RailHealth], Few]


class Deregister(Message):
    job: Name
    rank: int


class Done(Message):
    pass


class FindRoutes(Message):
    """Both ranks ask with the lower one's rails first, and so get the same answer."""

    first: Annotated[list[RailInfo], Few]
    second: Annotated[list[RailInfo], Few]
    same_machine: bool


class Routes(Message):
    #: Indices into `first` and `second`.
    pairs: list[tuple[int, int]]


class GetStatus(Message):
    cluster: bool = False


class GetTrace(Message):
    """Ranks record their operations for as long as this keeps coming."""

    job: Name
    #: By rank: the `cursor` of its last timeline.
    cursors: dict[int, Count] = {}
    #: The daemon's peers that are to be asked too.
    peers: list[Count] = []
    #: From another daemon: who is asking.
    uid: int | None = None


class Status(Message):
    nodes: list[NodeStatus]


class Refused(Message):
    reason: str
    #: The request itself is in order.
    try_again: bool = False


# A rank's lasting connection.


class Attach(Message):
    job: Name
    name: Name
    rank: int
    size: int
    weight: Annotated[float, msgspec.Meta(ge=0.01, le=100)]
    rails: Annotated[list[Name], Few]
    #: Those that it may run on.
    cores: Cores


class Policy(Message):
    """It answers `Attach`, and comes again whenever it changes."""

    #: Bytes a second, by rail.
    limits: dict[Name, float] = {}
    #: For the progress thread, which may spin if they are its own. None: any.
    cores: Cores = []
    spins: bool = False


class RailUsage(msgspec.Struct):
    bytes_per_second: Amount
    #: The part of the time in which it had data on its way, and of the bytes that its limit held.
    busy: Amount
    paced: Amount


class Usage(Message):
    """A few times a second, unless the rank is idle."""

    rails: Annotated[dict[Name, RailUsage], Few]
    #: The cores that its progress thread takes: in all, and apart from spinning.
    load: Amount
    work: Amount


class Ask(Message):
    number: int
    wants_timeline: bool = False
    cursor: int | None = None


class Answer(Message):
    number: int
    report: RankReport
    timeline: Timeline | None = None


#: A rank answers these itself if there is no daemon.
ForService = Register | ReportRails | FindRoutes | KeepTuning
Request = ForService | LendPort | GetStatus | GetTrace | Attach | Usage | Answer | Deregister
Reply = Registered | Done | Routes | Status | Refused | Policy | Ask


class Envelope(msgspec.Struct):
    version: int
    body: msgspec.Raw


def pack(message: Message) -> bytes:
    return msgspec.msgpack.encode(Envelope(VERSION, msgspec.Raw(msgspec.msgpack.encode(message))))


def unpack(data: bytes, kind: Any) -> Any:
    """Raises ValueError."""
    try:
        envelope = msgspec.msgpack.decode(data, type=Envelope)
        if envelope.version != VERSION:
            raise ValueError(f"protocol version {envelope.version} is not {VERSION}")
        return msgspec.msgpack.decode(envelope.body, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)[:200]) from None
