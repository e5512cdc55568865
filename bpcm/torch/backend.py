"""The torch.distributed backend "bpcm": torch's operations in terms of a communicator."""

import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import FakeProcessGroup
from torch.autograd import profiler

from bpcm.buffers import copy_tensors
from bpcm.communicator import Communicator
from bpcm.control.rendezvous import StoreRendezvous
from bpcm.engine.work import JointWork, Work
from bpcm.errors import ArgumentError
from bpcm.startup import join
from bpcm.torch import profiling
from bpcm.torch.futures import CallbackOrder
from bpcm.torch.internals import untraced
from bpcm.torch.sparse import allreduce_sparse
from bpcm.torch.work import TorchWork

_OP: Any = dist.ReduceOp.RedOpType
_OPS = {_OP.SUM: "sum", _OP.AVG: "avg", _OP.MIN: "min", _OP.MAX: "max", _OP.PRODUCT: "prod"}
_OPS |= {_OP.BAND: "band", _OP.BOR: "bor", _OP.BXOR: "bxor", _OP.PREMUL_SUM: "premul"}

#: From this size on, an operation for each block costs less than copying them all.
_TOO_LARGE_TO_STAGE = 2**20


def create(options: Any) -> "BpcmGroup":
    chosen = options.timeout != dist.default_pg_timeout
    timeout = options.timeout.total_seconds() if chosen else None
    world = dist.group.WORLD
    if isinstance(world, BpcmGroup):
        members = options.global_ranks_in_group or range(world.size())
        comm = world.comm.subgroup(members, options.group_id, timeout)
    else:
        rendezvous = StoreRendezvous(options.store, options.group_rank, options.group_size)
        comm = join(rendezvous, timeout=timeout, startup_timeout=timeout and max(timeout, 30))
    return BpcmGroup(comm, options.store)


@untraced
class BpcmGroup(dist.ProcessGroup):
    def __init__(self, comm: Communicator, store: Any) -> None:
        super().__init__(comm.rank, comm.size)  # type: ignore[call-arg]
        self.comm, self._store, self._order = comm, store, CallbackOrder()
        self._name = self._description = ""
        #: By thread: the profiler's record of the call that it is in.
        self._profiled: dict[int, Callable[[Work | None], None]] = {}
        # torch asks for a backend to learn which devices a group serves. It must do no work.
        refusing: Any = FakeProcessGroup.Options()  # type: ignore[call-arg]
        refusing.error_on_collective = True
        stand_in = FakeProcessGroup._create_internal(comm.rank, comm.size, refusing)  # type: ignore[call-arg]
        for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
            self._register_backend(torch.device(device), self.BackendType.CUSTOM, stand_in)
        self._set_default_backend(self.BackendType.CUSTOM)

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> TorchWork:
        tensors, later = _listed(tensors), self._begin(opts)
        works = []
        for x in tensors:
            name, x = _reduction(op or opts, x, in_place=True)
            if x.is_sparse:
                allreduce_sparse(self.comm, x, name)
            else:
                works.append(self.comm.allreduce(x, name, async_op=later))
        return self._handle(works, tensors)

    def broadcast(self, tensors: Any, opts: Any = None, root: int = 0) -> TorchWork:
        tensors, later = _listed(tensors), self._begin(opts)
        return self._handle(
            [self.comm.broadcast(_only(tensors), _root(opts, root), async_op=later)], tensors
        )

    def reduce(self, tensors: Any, opts: Any = None, root: int = 0, op: Any = None) -> TorchWork:
        tensors, later, root = _listed(tensors), self._begin(opts), _root(opts, root)
        name, x = _reduction(op or opts, _only(tensors), in_place=root == self.comm.rank)
        return self._handle([self.comm.reduce(x, root, name, async_op=later)], tensors)

    def barrier(self, opts: Any = None) -> TorchWork:
        return self._handle([self.comm.barrier(async_op=self._begin(opts))], [])

    def all_gather_single_coalesced(
        self, outs: list[Tensor], xs: list[Tensor], opts: Any = None
    ) -> TorchWork:
        later = self._begin(opts)
        return self._handle(
            [self.comm.allgather(out, x, async_op=later) for out, x in zip(outs, xs, strict=True)],
            outs,
        )

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any = None) -> TorchWork:
        return self.all_gather_single_coalesced([out], [x], opts)

    def allgather(self, outs: Any, xs: Any, opts: Any = None) -> TorchWork:
        blocks = outs if isinstance(outs[0], Tensor) else _only(outs)
        x, later = _only(_listed(xs)), self._begin(opts)
        uneven = any(block.numel() != x.numel() for block in self._one_each(blocks, x))
        if uneven or x.nbytes >= _TOO_LARGE_TO_STAGE:
            own = blocks[self.comm.rank]
            own.data.copy_(x.detach().reshape(own.shape))
            works = [
                self.comm.broadcast(block, root, async_op=True) for root, block in enumerate(blocks)
            ]
            if not later:
                JointWork(works).wait()
            return self._handle(works, blocks)
        flat = x.new_empty(len(blocks), x.numel())
        return self._handle([self.comm.allgather(flat, x, async_op=later)], blocks, flat)

    def allgather_coalesced(
        self, outs: list[list[Tensor]], xs: list[Tensor], opts: Any = None
    ) -> TorchWork:
        """`outs[rank][i]` gets that rank's `xs[i]`."""
        if len(outs) != self.comm.size or any(
            [t.shape for t in row] != [x.shape for x in xs] for row in outs
        ):
            raise ArgumentError("allgather_coalesced needs, for each rank, tensors like its inputs")
        later, flats = self._begin(opts), [x.new_empty(len(outs), x.numel()) for x in xs]
        works = [
            self.comm.allgather(flat, x, async_op=later) for flat, x in zip(flats, xs, strict=True)
        ]
        blocks = [row[i] for i in range(len(xs)) for row in outs]
        return self._handle(works, blocks, [block for flat in flats for block in flat])

    def reduce_scatter_single_coalesced(
        self, outs: list[Tensor], xs: list[Tensor], opts: Any = None
    ) -> TorchWork:
        later, works = self._begin(opts), []
        for out, x in zip(outs, xs, strict=True):
            name, x = _reduction(opts, x, in_place=False)
            works.append(self.comm.reduce_scatter(out, x, name, async_op=later))
        return self._handle(works, outs)

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any = None) -> TorchWork:
        return self.reduce_scatter_single_coalesced([out], [x], opts)

    def reduce_scatter(
        self, outs: list[Tensor], xs: list[list[Tensor]], opts: Any = None
    ) -> TorchWork:
        out = _only(outs)
        blocks = self._one_each(_only(xs), out)
        if all(block.numel() == out.numel() for block in blocks):
            return self.reduce_scatter_single(out, _joined(blocks), opts)
        later, works = self._begin(opts), []
        copy_tensors([out], [blocks[self.comm.rank]])
        for root, block in enumerate(blocks):
            name, x = _reduction(
                opts, out if root == self.comm.rank else block, root == self.comm.rank
            )
            works.append(self.comm.reduce(x, root, name, async_op=later))
        return self._handle(works, outs)

    def gather(self, outs: list[list[Tensor]], xs: list[Tensor], opts: Any) -> TorchWork:
        x, later, root = _only(xs), self._begin(opts), opts.rootRank
        blocks = self._one_each(_only(outs), x, equal=True) if root == self.comm.rank else []
        if x.nbytes >= _TOO_LARGE_TO_STAGE:
            work = self.comm.alltoallv(
                blocks or self._only_for(None), self._only_for(root, x), async_op=later
            )
            return self._handle([work], blocks)
        flat = x.new_empty(len(blocks), x.numel())
        return self._handle([self.comm.gather(flat, x, root, async_op=later)], blocks, flat)

    def scatter(self, outs: list[Tensor], xs: list[list[Tensor]], opts: Any) -> TorchWork:
        out, later, root = _only(outs), self._begin(opts), opts.rootRank
        blocks = self._one_each(_only(xs), out, equal=True) if root == self.comm.rank else []
        if out.nbytes >= _TOO_LARGE_TO_STAGE:
            work = self.comm.alltoallv(
                self._only_for(root, out), blocks or self._only_for(None), async_op=later
            )
        else:
            work = self.comm.scatter(out, _joined(blocks) if blocks else None, root, async_op=later)
        return self._handle([work], outs)

    def alltoall(self, outs: list[Tensor], xs: list[Tensor], opts: Any = None) -> TorchWork:
        return self._handle([self.comm.alltoallv(outs, xs, async_op=self._begin(opts))], outs)

    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_rows: list[int], x_rows: list[int], opts: Any = None
    ) -> TorchWork:
        later = self._begin(opts)
        if not out_rows and not x_rows:
            return self._handle([self.comm.alltoall(out, x, async_op=later)], [out])
        # The pairs' messages are independent, so none may overwrite what another has yet to send.
        shared = out.untyped_storage().data_ptr() == x.untyped_storage().data_ptr()
        outs, xs = (
            tensor.detach().split(rows) if rows else tensor.detach().tensor_split(self.comm.size)
            for tensor, rows in ((out, out_rows), (x.clone() if shared else x, x_rows))
        )
        return self._handle([self.comm.alltoallv(outs, xs, async_op=later)], [out])

    def send(self, tensors: list[Tensor], dst: int, tag: int) -> TorchWork:
        return TorchWork(profiling.start("send", self.comm.send, _only(tensors), dst, tag), tensors)

    def recv(self, tensors: list[Tensor], src: int | None, tag: int) -> TorchWork:
        work = profiling.start("recv", self.comm.recv, _only(tensors), src, tag)
        return TorchWork(work, tensors, None, -1 if src is None else src)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> TorchWork:
        return self.recv(tensors, None, tag)

    allreduce_coalesced = allreduce
    # Their names before torch 2.13.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def shutdown(self) -> None:
        self.comm.close()

    def abort(self) -> None:
        self.comm.abort()

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return "bpcm"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def _begin(self, opts: Any) -> bool:
        """Whether the call is asynchronous."""
        if self._order.pending:
            self._order.wait()
        if profiler._is_profiler_enabled:
            self._profiled[threading.get_ident()] = profiling.begin(sys._getframe(1).f_code.co_name)
        return getattr(opts, "asyncOp", True)

    def _handle(
        self, works: list[Work | None], results: list[Tensor], staged: Any = None
    ) -> TorchWork:
        """`staged` is copied into `results` once the works are done."""
        running = [work for work in works if work]
        finish: Callable[[], None] | None = None
        if staged is not None and running:
            finish = lambda: copy_tensors(results, staged)  # noqa: E731
        elif staged is not None:
            copy_tensors(results, staged)
        work = (
            JointWork(running, finish) if finish or len(running) > 1 else next(iter(running), None)
        )
        if self._profiled and (end_with := self._profiled.pop(threading.get_ident(), None)):
            end_with(work)
        return TorchWork(work, results, self._order)

    def _only_for(self, rank: int | None, x: Tensor | None = None) -> list[Tensor | None]:
        return [x if each == rank else None for each in range(self.comm.size)]

    def _one_each(self, blocks: list[Tensor], like: Tensor, equal: bool = False) -> list[Tensor]:
        if len(blocks) != self.comm.size:
            raise ArgumentError(
                f"expected {self.comm.size} tensors, one for each rank, not {len(blocks)}"
            )
        for block in blocks:
            if block.dtype != like.dtype or (equal and block.numel() != like.numel()):
                raise ArgumentError(
                    f"expected tensors of {like.numel()} {like.dtype}, "
                    f"not of {block.numel()} {block.dtype}"
                )
        return blocks


def _listed(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ArgumentError(f"a rank passes one tensor, or one list, not {len(items)}")
    return items[0]


def _joined(blocks: list[Tensor]) -> Tensor:
    return torch.cat([block.detach().reshape(-1) for block in blocks])


def _root(opts: Any, otherwise: int) -> int:
    return opts if isinstance(opts, int) else getattr(opts, "rootRank", otherwise)


def _reduction(opts: Any, x: Tensor, in_place: bool) -> tuple[str, Tensor]:
    """The op's name, and the tensor to reduce with it. `opts` may also be an op, or None."""
    op = getattr(opts, "reduceOp", opts)
    name = "sum" if op is None else _OPS[getattr(op, "op", op)]
    if name != "premul":
        return name, x
    return "sum", x.detach().mul_(op.factor) if in_place else x.detach() * op.factor
