"""The operations that users call."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, Self

import numpy as np

from bpcm.arguments import checked_timeout
from bpcm.buffers import as_buffer, dtype_name, numpy_dtype, region_of
from bpcm.config import Config, read_rules
from bpcm.engine.streams import Retention
from bpcm.engine.work import JointWork, Work
from bpcm.errors import ArgumentError
from bpcm.job.alltoallv import AllToAllV
from bpcm.job.devices import WAY_NAMES
from bpcm.job.group import Group, Request
from bpcm.job.ids import stream_id, tag_word
from bpcm.job.messages import Messages
from bpcm.job.ordering import Access
from bpcm.job.scope import Scope
from bpcm.job.submitter import Submitter
from bpcm.job.tuner import Tuner
from bpcm.kernels.dtypes import DTYPES
from bpcm.tuning.choice import load_algorithms
from bpcm_transport.network.transport import PathReport

_NOTHING = np.empty(0, np.uint8)
#: How many of its latest operations a communicator remembers, for failure reports.
HISTORY = 256


class Communicator:
    """A group of ranks. Each must call the same collectives in the same order.

    Every operation takes `async_op=True`, and then returns a `Work` at once. Arrays count as flat,
    in C order; where there is a block for each rank, the blocks follow each other.
    """

    def __init__(
        self,
        group: Group,
        identity: int | None = None,
        timeout: float | None = None,
        retention: Retention = Retention.FOREVER,
    ) -> None:
        self.rank, self.size = group.rank, group.size
        self._group, self._job, self._timeout = group, group.job, timeout
        self._owns_job, self._identity = identity is None, identity or 0
        stream = self._job.runner.streams.open(self._identity, HISTORY, retention)
        self._submitter, self._ordering = Submitter(group, stream), self._job.ordering
        self._in_place, self._exchange = self._submitter.in_place, self._submitter.exchange
        self._messages = Messages(group, self._identity, timeout)
        self._can_be_made_again = retention is Retention.FOREVER and not self._owns_job
        self._splits = itertools.count()
        if not self._owns_job:
            scope = Scope(list(group.ranks), f" in a group of {self.size}", timeout)
            self._job.health.scopes[stream] = scope

    def allreduce(
        self,
        x: Any,
        op: str = "sum",
        *,
        async_op: bool = False,
        codec: str | None = None,
        residual: Any = None,
    ) -> Any:
        """Replace `x` on every rank by the reduction of all ranks' `x`, the same to the bit.

        A `codec` sends float32 sums between nodes in fewer bytes. `residual`, an array like `x`
        that starts as zeros, then carries what rounding loses over to the next call.
        """
        if codec is None and residual is None:
            return self._in_place("allreduce", x, op, 0, True, async_op)
        return self._submitter.coded_allreduce(x, op, codec, residual, async_op)

    def wants_residual(self, x: Any, codec: str | None = None) -> bool:
        """Whether an allreduce of `x` gets a codec, this one or a rule's, that needs a residual."""
        _, nbytes, dtype, *_ = as_buffer(x)
        request = Request("allreduce", nbytes, dtype, "sum", 0, None, codec, False)
        chosen = self._group.choice_for(request)[0].codec
        return bool(chosen and chosen.feedback)

    def broadcast(self, x: Any, root: int = 0, *, async_op: bool = False) -> Any:
        """Replace `x` by the root's."""
        writes = root != self.rank
        return self._in_place("broadcast", x, "sum", root, writes, async_op)

    def reduce(self, x: Any, root: int = 0, op: str = "sum", *, async_op: bool = False) -> Any:
        """Replace the root's `x` by the reduction of all. The others' stay as they are."""
        writes = root == self.rank
        return self._in_place("reduce", x, op, root, writes, async_op)

    def barrier(self, *, async_op: bool = False) -> Any:
        """Wait until every rank has called this, and its earlier collectives have finished."""
        if not self._ordering.pending:
            return self._in_place("barrier", _NOTHING, "sum", 0, True, async_op)
        label = self._alltoallv.context
        earlier = self._ordering.unfinished(self._submitter.stream, superseded=async_op)
        # Another rank may call its alltoallv after this barrier, so that is waited for last.
        others = self._ordering.unfinished(label, superseded=async_op)
        work = self._in_place("barrier", _NOTHING, "sum", 0, True, async_op, 0, earlier)
        if not others:
            return work
        if not async_op:
            return JointWork(others).wait()
        return self._ordering.start(Access((), (), None, label), lambda: JointWork([work, *others]))

    def allgather(self, out: Any, x: Any, *, async_op: bool = False) -> Any:
        """Block r of `out` becomes rank r's `x`."""
        return self._exchange("allgather", out, x, "sum", 0, async_op)

    def reduce_scatter(self, out: Any, x: Any, op: str = "sum", *, async_op: bool = False) -> Any:
        """Rank r's `out` becomes the reduction of block r of every rank's `x`."""
        return self._exchange("reduce_scatter", out, x, op, 0, async_op)

    def alltoall(self, out: Any, x: Any, *, async_op: bool = False) -> Any:
        """Block s of rank r's `out` becomes block r of rank s's `x`."""
        return self._exchange("alltoall", out, x, "sum", 0, async_op)

    def gather(self, out: Any, x: Any, root: int = 0, *, async_op: bool = False) -> Any:
        """Block r of the root's `out` becomes rank r's `x`. Elsewhere `out` is ignored."""
        return self._exchange("gather", out, x, "sum", root, async_op)

    def scatter(self, out: Any, x: Any, root: int = 0, *, async_op: bool = False) -> Any:
        """Rank r's `out` becomes block r of the root's `x`. Elsewhere `x` is ignored."""
        return self._exchange("scatter", out, x, "sum", root, async_op)

    def alltoallv(self, outs: Sequence[Any], xs: Sequence[Any], *, async_op: bool = False) -> Any:
        """Rank r's `outs[s]` becomes rank s's `xs[r]`. Each pair has its own size, or None."""
        return self._alltoallv(outs, xs, async_op)

    def send(self, x: Any, dst: int, tag: int = 0, *, async_op: bool = False) -> Any:
        """Above 64 KiB this waits for the receiver. Messages with one tag arrive in order."""
        return self._messages.send(x, dst, tag_word(tag), async_op)

    def recv(self, x: Any, src: int | None, tag: int = 0, *, async_op: bool = False) -> Any:
        """With `src` None it takes a message from any rank, and returns that rank."""
        if src is None:
            return self._messages.receive_from_any(x, tag_word(tag), async_op)
        return self._messages.receive(x, src, tag_word(tag), async_op)

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """The ranks that give the same `color`, ordered by `key` and then rank; None for None.

        All ranks call this together.
        """
        answers = np.empty((self.size, 3), np.int64)
        self.allgather(
            answers, np.array([color is None, operator.index(color or 0), operator.index(key)])
        )
        number = next(self._splits)
        if color is None:
            return None
        alike = [
            rank for rank, (out, theirs, _) in enumerate(answers) if not out and theirs == color
        ]
        ranks = sorted(alike, key=lambda rank: answers[rank, 2])
        return self.subgroup(ranks, f"split {number}", once=True)

    def subgroup(
        self,
        ranks: Sequence[int],
        name: str = "",
        timeout: float | str | None = None,
        *,
        once: bool = False,
    ) -> "Communicator":
        """These ranks, in this order. Only they call this, and nothing is sent.

        Groups of the same ranks need different names to be independent of each other. `once`
        promises that the name will not be used again, so that nothing need be kept of the group.
        """
        self._job.require_open()
        members = [self._group.ranks[self._group.checked_rank(rank, "a member")] for rank in ranks]
        if self._job.rank not in members or len(set(members)) < len(members):
            raise ArgumentError(f"{list(ranks)} must name rank {self.rank}, and no rank twice")
        return Communicator(
            Group(self._job, self._group.devices, members),
            stream_id(self._identity, members, name),
            checked_timeout(timeout),
            Retention.RECENT if once and not self._can_be_made_again else Retention.FOREVER,
        )

    def with_rules(self, *rules: Mapping[str, object]) -> "Communicator":
        """The same ranks, untuned, with these rules before the configuration's. All call this."""
        given = read_rules(rules)
        load_algorithms(Config(rule=given))
        other = self.subgroup(
            range(self.size), f"rules {next(self._splits)}", self._timeout, once=True
        )
        other._group.rules, other._group.is_tuned = given + self._group.rules, False
        return other

    def set_timeout(self, timeout: float | str | None, *, messages: bool = True) -> None:
        """For the collectives, also running ones, and for `messages`. None: the job's own."""
        seconds = checked_timeout(timeout)
        self._alltoallv.messages.set_timeout(seconds)
        health, stream = self._job.health, self._submitter.stream
        health.scopes[stream] = health.scope(stream)._replace(timeout=seconds)
        if messages:
            self._timeout = seconds
            self._messages.set_timeout(seconds)

    def empty(self, shape: int | Sequence[int], dtype: Any = np.float32) -> Any:
        """An array that local peers read without a copy; a tensor, if `dtype` is torch's.

        Ranks need not call this together, and the array outlives the communicator.
        """
        self._job.require_open()
        is_torch = type(dtype).__module__ == "torch"
        dtype = dtype if is_torch else numpy_dtype(dtype)
        lengths = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
        if min(lengths, default=0) < 0:
            raise ArgumentError(f"the shape {shape} has a negative length")
        nbytes = math.prod(lengths) * DTYPES[dtype_name(dtype)].itemsize
        memory = self._job.shm.arena.allocate(nbytes)
        if not is_torch:
            return memory.view(dtype).reshape(lengths)
        import torch

        return (
            torch.from_numpy(memory).view(dtype).view(lengths)
            if nbytes
            else torch.empty(lengths, dtype=dtype)
        )

    def would_copy(self, x: Any) -> bool:
        """Whether local peers get `x` through a copy, which an array from `empty` would spare."""
        self._job.require_open()
        address, *_, gpu = as_buffer(x)
        return bool(self._job.shm.lanes) and not gpu and not self._job.shm.arena.holds(address)

    @property
    def closed(self) -> bool:
        return self._job.ended is not None

    @property
    def has_daemon(self) -> bool:
        """False while none is running, so that the daemon's code runs in this process."""
        return self._job.daemon.present

    def paths(self) -> list[PathReport]:
        """The paths to the job's ranks on other nodes, as far as they have been needed."""
        return self._job.network.striping.report() if self._job.network else []

    def gpu_paths(self) -> dict[int, tuple[str, str]]:
        """For the job's ranks that GPU data has gone to: the way, and why not a better one."""
        return {
            peer: (WAY_NAMES[way], reason)
            for peer, (way, reason) in dict(self._group.devices.paths).items()
        }

    def close(self) -> None:
        """Finish what was started, and let go of everything. Exiting the program does this too.

        It raises the failure of an asynchronous operation, unless a wait has done so. A subgroup
        only finishes its collectives, and ends with the communicator that `init` gave.
        """
        self.__exit__(None, None, None)

    def abort(self) -> None:
        """Fail what is running, on every rank of the job, and close. Any thread may call this."""
        self._job.close(finish_work=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        finish_work = kind is None or kind is SystemExit
        if self._owns_job:
            self._job.close(finish_work)
        elif finish_work and self._ordering.pending and not self._job.ended:
            for label in (self._submitter.stream, self._alltoallv.context):
                for work in self._ordering.unfinished(label):
                    work.settle()

    @property
    def tuner(self) -> Tuner:
        """For BPCM's own hook and commands."""
        return self._submitter.tuner

    def note_reported(self) -> None:
        """For BPCM's own futures: the program has been given the job's failure."""
        self._job.health.was_raised = True

    def locally(
        self, action: Callable[[], None], reads: Sequence[Any], writes: Sequence[Any], later: bool
    ) -> Work | None:
        """For BPCM's own backend: a copy that is part of a collective, and takes its turn too."""
        if not self._ordering.pending:
            action()
            return None
        regions = ([region_of(as_buffer(x)) for x in arrays] for arrays in (reads, writes))
        access = Access(next(regions), next(regions), None, self._submitter.stream)
        if later:
            return self._ordering.start(access, action)
        self._ordering.wait_for_turn(access)
        action()
        return None

    @functools.cached_property
    def _alltoallv(self) -> AllToAllV:
        return AllToAllV(self._group, self._identity, self._timeout)
