"""The operations that users call."""

import math
import operator
from collections.abc import Sequence
from types import TracebackType
from typing import Any, Self

import numpy as np

from bpcm.buffers import as_buffer, dtype_name, numpy_dtype
from bpcm.engine.work import Work
from bpcm.errors import ArgumentError
from bpcm.job.group import Group
from bpcm.kernels.dtypes import DTYPES
from bpcm_transport.network.transport import PathReport

_NOTHING = np.empty(0, np.uint8)


class Communicator:
    """A group of ranks. Each must call the same collectives in the same order.

    Every operation takes `async_op=True`, and then returns a `Work` at once.
    """

    def __init__(self, group: Group) -> None:
        self.rank, self.size = group.rank, group.size
        self._job, self._runner = group.job, group.job.runner
        self._call, self._stream = group.call, group.stream

    def allreduce(self, x: Any, op: str = "sum", *, async_op: bool = False) -> Work | None:
        """Replace `x` on every rank by the reduction of all ranks' `x`, the same to the bit."""
        return self._in_place("allreduce", x, op, 0, async_op)

    def broadcast(self, x: Any, root: int = 0, *, async_op: bool = False) -> Work | None:
        """Replace `x` by the root's."""
        return self._in_place("broadcast", x, "sum", root, async_op)

    def barrier(self, *, async_op: bool = False) -> Work | None:
        """Wait until every rank has called this."""
        return self._in_place("barrier", _NOTHING, "sum", 0, async_op)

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
        return bool(self._job.shm.lanes) and not self._job.shm.arena.holds(as_buffer(x)[0])

    @property
    def closed(self) -> bool:
        return self._job.ended is not None

    @property
    def has_daemon(self) -> bool:
        """False if none was running, so that the daemon's code runs in this process."""
        return not self._job.daemon.embedded

    def paths(self) -> list[PathReport]:
        """The paths to ranks on other nodes that have been needed so far."""
        return self._job.network.striping.report() if self._job.network else []

    def close(self) -> None:
        """Finish what was started, and let go of everything. Exiting the program does this too."""
        self._job.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        self._job.close(finish_work=kind is None or kind is SystemExit)

    def _in_place(self, name: str, x: Any, op: str, root: int, async_op: bool) -> Work | None:
        address, nbytes, dtype, writable, owner, write_back = as_buffer(x)
        call = self._call(name, nbytes, dtype, op, root)
        if not writable:
            if name != "broadcast" or root != self.rank:
                raise ArgumentError(f"{name} writes its result to the array, but that is read-only")
            write_back = None
        if async_op:
            return self._runner.start(self._stream, call, address, address, owner, write_back)
        self._runner.run(self._stream, call, address, address, owner)
        if write_back:
            write_back()
        return None
