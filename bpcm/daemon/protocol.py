"""What clients and the daemon say to each other: MessagePack, one reply to each request."""

from typing import Annotated

import msgspec

VERSION = 1
LARGEST_MESSAGE = 64 * 1024

Name = Annotated[str, msgspec.Meta(max_length=256)]


class RailInfo(msgspec.Struct, frozen=True):
    name: Name
    #: With its prefix length, as in "10.0.1.2/24".
    address: Name


class RailHealth(msgspec.Struct, frozen=True):
    #: It reached a peer.
    up: bool
    bytes_per_second: Annotated[float, msgspec.Meta(ge=1e3, le=1e12)] | None = None


class Message(msgspec.Struct, tag=True):
    pass


class Register(Message):
    job: Name
    name: Name
    rank: int
    size: int
    #: The job's own choice of rails, if it has one.
    rails: tuple[Name, ...] | None
    #: The address that the rank's control traffic leaves from; None in a job on one node.
    control_address: Name | None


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


class ReportRails(Message):
    health: dict[Name, RailHealth]


class Deregister(Message):
    job: Name
    rank: int


class Done(Message):
    pass


class FindRoutes(Message):
    """Both ranks ask with the lower one's rails first, and so get the same answer."""

    first: list[RailInfo]
    second: list[RailInfo]
    same_machine: bool


class Routes(Message):
    #: Indices into `first` and `second`.
    pairs: list[tuple[int, int]]


class GetJobs(Message):
    pass


class JobInfo(msgspec.Struct):
    job: Name
    name: Name
    size: int
    #: The process of each of the job's ranks on this node.
    pids: dict[int, int]


class Jobs(Message):
    jobs: list[JobInfo]


class Refused(Message):
    reason: str


Request = Register | ReportRails | Deregister | FindRoutes | GetJobs
Reply = Registered | Done | Routes | Jobs | Refused


class Envelope(msgspec.Struct):
    version: int
    body: msgspec.Raw


def pack(message: Message) -> bytes:
    return msgspec.msgpack.encode(Envelope(VERSION, msgspec.Raw(msgspec.msgpack.encode(message))))


def unpack(data: bytes, kind: object) -> object:
    """Raises msgspec.DecodeError."""
    envelope = msgspec.msgpack.decode(data, type=Envelope)
    if envelope.version != VERSION:
        raise msgspec.DecodeError(f"protocol version {envelope.version} is not {VERSION}")
    return msgspec.msgpack.decode(envelope.body, type=kind)
