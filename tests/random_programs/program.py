"""What a program is made of."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

POOL_BYTES = 10 * 2**20
#: The pools that hold each dtype. Any bytes are valid integers, so all widths share theirs.
POOLS_OF = {"uint8": (0, 1), "int32": (0, 1), "int64": (0, 1), "float32": (2,)}

#: What a program may do, beyond collectives on contiguous arrays that it waits for before reuse.
FEATURES = {
    "overlap": "start an operation on bytes that an unfinished one uses",
    "aliasing": "let a call's output overlap its input",
    "barriers": "take a barrier as the end of earlier collectives",
    "unwaited": "leave operations for the close to finish",
    "lists": "use calls with lists of arrays, uneven blocks, or several tensors at once",
    "premul": "use torch's premultiplied sum",
    "strided": "use arrays with gaps, which may interleave",
    "reversed": "use arrays with negative strides",
    "subgroups": "use several communicators",
    "permuted": "order a subgroup's members at random",
    "messages": "send and receive",
    "self_sends": "send to the same rank",
    "wildcards": "receive from any rank",
}

_UNTOUCHED = [np.empty(POOL_BYTES, np.uint8)] * 3


class View(NamedTuple):
    """A slice of a pool, in elements of `dtype`. `low` is the lowest index, whatever the step."""

    pool: int
    dtype: str
    low: int
    count: int
    step: int = 1

    def of(self, pools):
        forwards = pools[self.pool].view(self.dtype)[self.low :: abs(self.step)][: self.count]
        return forwards if self.step > 0 else forwards[::-1]

    def part(self, first, count):
        skipped = first if self.step > 0 else self.count - first - count
        return self._replace(low=self.low + skipped * abs(self.step), count=count)

    def overlaps(self, other):
        same_pool = self.pool == other.pool
        return same_pool and np.shares_memory(self.of(_UNTOUCHED), other.of(_UNTOUCHED))

    def __repr__(self):
        where = f"{self.low}:{self.low + self.count * abs(self.step)}"
        where += f":{abs(self.step)}" * (abs(self.step) > 1)
        return f"pool{self.pool}.{self.dtype}[{where}]" + "[::-1]" * (self.step < 0)


def whole(pool):
    dtype = next(dtype for dtype, pools in POOLS_OF.items() if pool in pools)
    return View(pool, dtype, 0, POOL_BYTES // np.dtype(dtype).itemsize)


def fill(array, seed):
    """Floats are whole and small. The period is a prime, so that a misplaced block shows."""
    rng, period = np.random.default_rng(seed), min(max(len(array), 1), 8191)
    if array.dtype.kind == "f":
        pattern = rng.integers(1, 1000, period).astype(array.dtype)
    else:
        pattern = np.frombuffer(rng.bytes(period * array.itemsize), array.dtype)
    even = len(array) // period * period
    array[:even].reshape(-1, period)[:] = pattern
    array[even:] = pattern[: len(array) - even]


class Form(NamedTuple):
    """A way to call an operation. `listed`: each rank's block is an array of its own."""

    name: str
    listed: bool = False
    uneven: bool = False
    coalesced: bool = False

    @property
    def has_root(self):
        return self.name in ("reduce", "broadcast", "gather", "scatter")

    @property
    def is_in_place(self):
        return self.name in ("allreduce", "reduce", "broadcast")

    def __repr__(self):
        return " ".join([self.name, *(flag for flag in self._fields[1:] if getattr(self, flag))])


@dataclass
class Transfer:
    """One collective or message. Ranks are those of the step's group, and index the lists."""

    ins: list[list[View]]
    outs: list[list[View]]
    #: For alltoall: `counts[s][r]` elements go from rank s to rank r.
    counts: list[list[int]] | None = None
    source: int = 0
    target: int = 0
    tag: int = 0
    wildcard: bool = False


@dataclass
class Step:
    """Its transfers are independent: none writes what another uses.

    In a "race", several ranks send to wildcard receives with one tag, so any order is right.
    """

    number: int
    form: Form
    group: int
    members: list[int]
    transfers: list[Transfer] = field(default_factory=list)
    op: str | None = None
    root: int = 0

    @property
    def is_collective(self):
        return self.form.name not in ("messages", "race")

    def uses(self, rank):
        """This world rank's arrays, each with whether it is written."""
        me = self.members.index(rank)
        reads = [(view, False) for each in self.transfers for view in each.ins[me]]
        return reads + [(view, True) for each in self.transfers for view in each.outs[me]]


class Start(NamedTuple):
    """`mode` is "blocking", or how the end is learnt: "wait", "poll" or "callback"."""

    step: Step
    mode: str
    #: For messages: each transfer with "send" or "recv", in the order of the calls.
    calls: list[tuple[Transfer, str]]
    batched: bool


class Wait(NamedTuple):
    number: int


class Check(NamedTuple):
    view: View
    expected: np.ndarray


class Write(NamedTuple):
    view: View
    seed: int


class Sleep(NamedTuple):
    seconds: float


class Program(NamedTuple):
    seed: int
    #: The members of each communicator. The first is the world.
    groups: list[list[int]]
    #: By rank: the pools that come from `comm.empty`.
    shared: list[list[int]]
    #: By rank: what it does before the close, and what it checks afterwards.
    actions: list[list]
    after_close: list[list[Check]]


def describe(action, rank):
    match action:
        case Start(step, mode, calls, batched):
            if calls:
                details = "; ".join(_describe_message(*call) for call in calls)
            else:
                uses = step.uses(rank)
                ins, outs = ([v for v, writes in uses if writes == w] for w in (False, True))
                details = (
                    f"{step.op}, " * bool(step.op) + f"root {step.root}, " * step.form.has_root
                )
                details += f"in {ins}, out {outs}"
            where = f"on group {step.group} {step.members} ({mode}{', batched' * batched})"
            return f"step {step.number}: {step.form} {where}: {details}"
        case Wait(number):
            return f"wait for step {number}"
        case Check(view) | Write(view):
            return f"{type(action).__name__.lower()} {view}"
        case Sleep(seconds):
            return f"sleep {seconds * 1000:.0f} ms"


def _describe_message(message, direction):
    if direction == "send":
        return f"send {message.ins[message.source][0]} to {message.target}, tag {message.tag}"
    source = f"any ({message.source})" if message.wildcard else message.source
    return f"recv {message.outs[message.target][0]} from {source}, tag {message.tag}"
