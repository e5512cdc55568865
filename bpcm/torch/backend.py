"""The torch.distributed backend "bpcm": torch's operations in terms of a communicator."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bpcm.arguments import require_writable
from bpcm.buffers import as_buffer, copy_tensors, on_current_stream
from bpcm.engine.work import JointWork, Work
from bpcm.errors import ArgumentError
from bpcm.torch import internals
from bpcm.torch.group import GroupBase
from bpcm.torch.overloads import bind
from bpcm.torch.sparse import allreduce_sparse
from bpcm.torch.work import TorchWork

_OP: Any = dist.ReduceOp.RedOpType
_OPS = [(_OP.SUM, "sum"), (_OP.AVG, "avg"), (_OP.MAX, "max"), (_OP.MIN, "min")]
_OPS += [(_OP.PRODUCT, "prod"), (_OP.BAND, "band"), (_OP.BOR, "bor"), (_OP.BXOR, "bxor")]

#: From this size on, an operation for each block costs less than copying them all.
_TOO_LARGE_TO_STAGE = 2**20


@internals.untraced
@internals.with_other_names
class BpcmGroup(GroupBase):
    """`bpcm.torch.overloads` lists the arguments that each operation takes."""

    def allreduce(self, *given: Any, **named: Any) -> TorchWork:
        tensors, opts = bind("allreduce", given, named)
        return self._allreduce("allreduce", tensors, opts)

    def allreduce_coalesced(self, *given: Any, **named: Any) -> TorchWork:
        return self._allreduce("allreduce_coalesced", *bind("allreduce_coalesced", given, named))

    def broadcast(self, *given: Any, **named: Any) -> TorchWork:
        tensors, opts = bind("broadcast", given, named)
        call = self.begin("broadcast", opts, tensors, tensors)
        work = self.comm.broadcast(_only(tensors), opts.rootRank, async_op=call.later)
        return self._handle(call, [work], tensors)

    def reduce(self, *given: Any, **named: Any) -> TorchWork:
        tensors, opts = bind("reduce", given, named)
        call, root = self.begin("reduce", opts, tensors, tensors), opts.rootRank
        name, x = self._reduction(call, opts, _only(tensors), root == self.comm.rank)
        return self._handle(call, [self.comm.reduce(x, root, name, async_op=call.later)], tensors)

    def barrier(self, *given: Any, **named: Any) -> TorchWork:
        (opts,) = bind("barrier", given, named)
        call = self.begin("barrier", opts, None, None)
        return self._handle(call, [self.comm.barrier(async_op=call.later)], [])

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Any barrier that times out names all absent ranks, and on every rank."""
        BpcmGroup.barrier(self, timeout).wait()

    def all_gather_single(self, *given: Any, **named: Any) -> TorchWork:
        out, x, opts = bind("all_gather_single", given, named)
        call = self.begin("all_gather_single", opts, out, x)
        return self._handle(call, [self.comm.allgather(out, x, async_op=call.later)], [out])

    def all_gather_single_coalesced(self, *given: Any, **named: Any) -> TorchWork:
        outs, xs, opts = bind("all_gather_single_coalesced", given, named)
        call, pairs = (
            self.begin("all_gather_single_coalesced", opts, outs, xs),
            zip(outs, xs, strict=True),
        )
        works = [self.comm.allgather(out, x, async_op=call.later) for out, x in pairs]
        return self._handle(call, works, outs)

    def allgather(self, *given: Any, **named: Any) -> TorchWork:
        outs, xs, opts = bind("allgather", given, named)
        call, blocks, x = self.begin("allgather", opts, outs, xs), _only(outs), _only(xs)
        uneven = any(block.numel() != x.numel() for block in self._one_each(blocks, x))
        if uneven or x.nbytes >= _TOO_LARGE_TO_STAGE:
            self._copy_in(call, blocks[self.comm.rank], x)
            works = [
                self.comm.broadcast(block, root, async_op=True) for root, block in enumerate(blocks)
            ]
            if not call.later:
                JointWork(works).wait()
            return self._handle(call, works, blocks)
        flat = _stage_for(blocks, x)
        return self._handle(call, [self.comm.allgather(flat, x, async_op=call.later)], blocks, flat)

    def allgather_coalesced(self, *given: Any, **named: Any) -> TorchWork:
        """`outs[rank][i]` gets that rank's `xs[i]`."""
        outs, xs, opts = bind("allgather_coalesced", given, named)
        if len(outs) != self.comm.size or any(
            [t.shape for t in row] != [x.shape for x in xs] for row in outs
        ):
            raise ArgumentError("allgather_coalesced needs, for each rank, tensors like its inputs")
        call = self.begin("allgather_coalesced", opts, outs, xs)
        flats = [_stage_for([row[i] for row in outs], x) for i, x in enumerate(xs)]
        works = [
            self.comm.allgather(flat, x, async_op=call.later)
            for flat, x in zip(flats, xs, strict=True)
        ]
        blocks = [block for row in outs for block in row]
        staged = [flat[rank] for rank in range(len(outs)) for flat in flats]
        return self._handle(call, works, blocks, staged)

    def reduce_scatter_single(self, *given: Any, **named: Any) -> TorchWork:
        out, x, opts = bind("reduce_scatter_single", given, named)
        call = self.begin("reduce_scatter_single", opts, out, x)
        return self._reduce_scatter(call, [out], [x], opts)

    def reduce_scatter_single_coalesced(self, *given: Any, **named: Any) -> TorchWork:
        outs, xs, opts = bind("reduce_scatter_single_coalesced", given, named)
        call = self.begin("reduce_scatter_single_coalesced", opts, outs, xs)
        return self._reduce_scatter(call, outs, xs, opts)

    def reduce_scatter(self, *given: Any, **named: Any) -> TorchWork:
        outs, xs, opts = bind("reduce_scatter", given, named)
        call, out, works = self.begin("reduce_scatter", opts, outs, xs), _only(outs), []
        blocks = self._one_each(_only(xs), out)
        if all(block.numel() == out.numel() for block in blocks):
            return self._reduce_scatter(call, outs, [self._joined(call, blocks)], opts)
        self._copy_in(call, out, blocks[self.comm.rank])
        for root, block in enumerate(blocks):
            name, x = self._reduction(
                call, opts, out if root == self.comm.rank else block, root == self.comm.rank
            )
            works.append(self.comm.reduce(x, root, name, async_op=call.later))
        return self._handle(call, works, outs)

    def gather(self, *given: Any, **named: Any) -> TorchWork:
        outs, xs, opts = bind("gather", given, named)
        call, x, root = self.begin("gather", opts, outs, xs), _only(xs), opts.rootRank
        blocks = self._one_each(_only(outs), x, equal=True) if root == self.comm.rank else []
        if x.nbytes >= _TOO_LARGE_TO_STAGE:
            work = self.comm.alltoallv(
                blocks or self._only_for(None), self._only_for(root, x), async_op=call.later
            )
            return self._handle(call, [work], blocks)
        flat = _stage_for(blocks, x)
        work = self.comm.gather(flat, x, root, async_op=call.later)
        return self._handle(call, [work], blocks, flat)

    def gather_single(self, *given: Any, **named: Any) -> TorchWork:
        out, x, opts = bind("gather_single", given, named)
        call, root = self.begin("gather_single", opts, out, x), opts.rootRank
        work = self.comm.gather(out, x, root, async_op=call.later)
        return self._handle(call, [work], [out] if root == self.comm.rank else [])

    def scatter(self, *given: Any, **named: Any) -> TorchWork:
        outs, xs, opts = bind("scatter", given, named)
        call, out, root = self.begin("scatter", opts, outs, xs), _only(outs), opts.rootRank
        blocks = self._one_each(_only(xs), out, equal=True) if root == self.comm.rank else []
        if out.nbytes >= _TOO_LARGE_TO_STAGE:
            work = self.comm.alltoallv(
                self._only_for(root, out), blocks or self._only_for(None), async_op=call.later
            )
        else:
            x = self._joined(call, blocks) if blocks else None
            work = self.comm.scatter(out, x, root, async_op=call.later)
        return self._handle(call, [work], outs)

    def alltoall(self, *given: Any, **named: Any) -> TorchWork:
        outs, xs, opts = bind("alltoall", given, named)
        call = self.begin("alltoall", opts, outs, xs)
        return self._handle(call, [self.comm.alltoallv(outs, xs, async_op=call.later)], outs)

    def all_to_all_single(self, *given: Any, **named: Any) -> TorchWork:
        out, x, out_rows, x_rows, opts = bind("all_to_all_single", given, named)
        call = self.begin("all_to_all_single", opts, out, x)
        if not out_rows and not x_rows:
            return self._handle(call, [self.comm.alltoall(out, x, async_op=call.later)], [out])
        outs, xs = (
            tensor.detach().split(rows) if rows else tensor.detach().tensor_split(self.comm.size)
            for tensor, rows in ((out, out_rows), (x, x_rows))
        )
        return self._handle(call, [self.comm.alltoallv(outs, xs, async_op=call.later)], [out])

    def send(self, *given: Any, **named: Any) -> TorchWork:
        tensors, dst, tag = bind("send", given, named)
        call = self.begin("send", None, None, tensors)
        return self._handle(
            call, [self.comm.send(_only(tensors), dst, tag, async_op=True)], tensors
        )

    def recv(self, *given: Any, **named: Any) -> TorchWork:
        tensors, src, tag = bind("recv", given, named)
        call = self.begin("recv", None, tensors, None)
        call.source = src
        return self._handle(
            call, [self.comm.recv(_only(tensors), src, tag, async_op=True)], tensors
        )

    def recv_anysource(self, *given: Any, **named: Any) -> TorchWork:
        tensors, tag = bind("recv_anysource", given, named)
        call = self.begin("recv_anysource", None, tensors, None)
        work = self.comm.recv(_only(tensors), None, tag, async_op=True)
        return self._handle(call, [work], tensors)

    def _allreduce(self, operation: str, tensors: list[Tensor], opts: Any) -> TorchWork:
        call, works = self.begin(operation, opts, tensors, tensors), []
        for x in tensors:
            name, x = self._reduction(call, opts, x, True)
            if x.is_sparse:
                allreduce_sparse(self.comm, x, name)
            else:
                works.append(self.comm.allreduce(x, name, async_op=call.later))
        return self._handle(call, works, tensors)

    def _reduce_scatter(
        self, call: TorchWork, outs: list[Tensor], xs: list[Tensor], opts: Any
    ) -> TorchWork:
        works = []
        for out, x in zip(outs, xs, strict=True):
            name, x = self._reduction(call, opts, x, False)
            works.append(self.comm.reduce_scatter(out, x, name, async_op=call.later))
        return self._handle(call, works, outs)

    def _handle(
        self, call: TorchWork, works: list[Work | None], results: list[Tensor], staged: Any = None
    ) -> TorchWork:
        """`staged` is copied into `results` once the works are done."""
        call.tensors = results = [*results]  # the program may refill its list before the copy
        if staged is not None and results:
            copy = partial(copy_tensors, results, staged, wait=True)
            sources = [staged] if isinstance(staged, Tensor) else staged
            works = [*works, self.comm.locally(copy, sources, results, call.later)]
        if any(works):
            running = [work for work in works if work]
            call.work = JointWork(running) if len(running) > 1 else running[0]
        return self.started(call)

    def _before(
        self, call: TorchWork, action: Callable[[], Any], reads: list[Tensor], writes: list[Tensor]
    ) -> None:
        """Prepare a collective's input. That collective follows, as it uses what this writes."""

        def run() -> None:
            with torch.inference_mode(writes[0].is_inference()):
                action()

        self.comm.locally(on_current_stream(writes[0], run), reads, writes, call.later)

    def _copy_in(self, call: TorchWork, target: Tensor, source: Tensor) -> None:
        if (wanted := target.numel()) != (given := source.numel()):
            raise ArgumentError(f"this rank's block has {wanted} elements, but its tensor {given}")
        self._before(call, partial(copy_tensors, [target], [source]), [source], [target])

    def _joined(self, call: TorchWork, blocks: list[Tensor]) -> Tensor:
        blocks = [*blocks]  # the program may refill its list before the copy
        flat = blocks[0].new_empty(len(blocks) * blocks[0].numel())

        def join() -> None:
            torch.cat([block.detach().reshape(-1) for block in blocks], out=flat)

        self._before(call, join, blocks, [flat])
        return flat

    def _reduction(
        self, call: TorchWork, opts: Any, x: Tensor, in_place: bool
    ) -> tuple[str, Tensor]:
        """The op's name, and the tensor to reduce with it."""
        op = opts.reduceOp
        for kind, name in _OPS:  # a comparison costs a seventh of hashing one of these enums
            if op == kind:
                return name, x
        if op.op != _OP.PREMUL_SUM:
            raise ArgumentError(f"{op.op} is not a reduction")
        if x.is_sparse or not (x.is_floating_point() or x.is_complex()):
            raise ArgumentError("a premultiplied sum needs a dense floating-point tensor")
        factor, x = internals.premul_factor(op), x.detach()
        scaled = x if in_place else x.new_empty(x.shape)
        self._before(call, partial(torch.mul, x, factor, out=scaled), [x], [scaled])
        return "sum", scaled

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


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ArgumentError(f"a rank passes one tensor, or one list, not {len(items)}")
    return items[0]


def _stage_for(blocks: list[Tensor], x: Tensor) -> Tensor:
    """A block that could not be copied into is refused now, as that would fail the job later."""
    for block in blocks:
        if not block.is_contiguous():
            require_writable("a gather", as_buffer(block)[3])
    return x.new_empty(len(blocks), x.numel())
