"""Runs a program's calls through torch.distributed."""

import contextlib
import os
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

import bpcm.torch  # noqa: F401  (a checkout that is not installed has no entry points)
from tests.random_programs.program import Form
from tests.random_programs.reference import PREMUL_FACTOR, first_pools


class OnTorch:
    BACKEND = "bpcm"
    FORMS = (
        *map(Form, ["allreduce", "reduce", "broadcast", "allgather", "reduce_scatter", "alltoall"]),
        *(Form(name, coalesced=True) for name in ("allreduce", "allgather", "reduce_scatter")),
        *(Form(name, listed=True) for name in ("allgather", "reduce_scatter", "gather", "scatter")),
        *(Form(name, True, uneven=True) for name in ("allgather", "reduce_scatter", "alltoall")),
        Form("alltoall", listed=True),
        Form("alltoall", uneven=True),
        Form("allgather", listed=True, coalesced=True),
    )
    LACKS = frozenset({"reversed", "permuted"})

    def __init__(self, rank, size):
        warnings.simplefilter("ignore", FutureWarning)  # the coalesced forms are deprecated
        self._rank, self._size = rank, size
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self._store = dist.TCPStore(*address, size, is_master=rank == 0)

    @contextlib.contextmanager
    def job(self, program, timeout):
        store, timeout = dist.PrefixStore(str(program.seed), self._store), timedelta(0, timeout)
        who = {"rank": self._rank, "world_size": self._size}
        dist.init_process_group(self.BACKEND, store=store, timeout=timeout, **who)
        self.pools = first_pools(program.seed, self._rank)
        self._groups = [dist.group.WORLD]
        self._groups += [dist.new_group(members, timeout) for members in program.groups[1:]]
        yield
        dist.destroy_process_group()

    def collective(self, step, async_op):
        group, me = self._groups[step.group], step.members.index(self._rank)
        options = {"group": group, "async_op": async_op}
        if step.form.name == "barrier":
            return [_Handle(dist.barrier(**options))]
        outs = [[self._tensor(view) for view in each.outs[me]] for each in step.transfers]
        ins = [[self._tensor(view) for view in each.ins[me]] for each in step.transfers]
        if step.op:
            options["op"] = _reduce_op(step.op)
        if not step.form.coalesced:
            return [_Handle(self._call(step, outs[0], ins[0], options))]
        # These two return futures, which have the methods of a handle.
        if step.form.listed:
            by_rank = [list(row) for row in zip(*outs, strict=True)]
            return [dist.all_gather_coalesced(by_rank, [x for (x,) in ins], **options)]
        if step.form.name == "allreduce" and step.number % 2:
            return [dist.all_reduce_coalesced([x for (x,) in ins], **options)]
        with dist._coalescing_manager(group, async_ops=async_op) as manager:
            for out, x in zip(outs, ins, strict=True):
                self._call(step, out, x, options)
        return [_Handle(work) for work in manager.works]

    def _call(self, step, outs, ins, options):
        root, me = step.members[step.root], step.members.index(self._rank)
        match step.form:
            case Form("allreduce"):
                return dist.all_reduce(*ins, **options)
            case Form("reduce"):
                return dist.reduce(*ins, root, **options)
            case Form("broadcast"):
                return dist.broadcast(*(outs or ins), root, **options)
            case Form("allgather", listed=True):
                return dist.all_gather(outs, *ins, **options)
            case Form("allgather"):
                return dist.all_gather_into_tensor(*outs, *ins, **options)
            case Form("reduce_scatter", listed=True):
                return dist.reduce_scatter(*outs, ins, **options)
            case Form("reduce_scatter"):
                return dist.reduce_scatter_tensor(*outs, *ins, **options)
            case Form("alltoall", listed=True):
                return dist.all_to_all(outs, ins, **options)
            case Form("alltoall", uneven=uneven):
                counts = step.transfers[0].counts
                splits = ([row[me] for row in counts], counts[me]) if uneven else ()
                return dist.all_to_all_single(*outs, *ins, *splits, **options)
            case Form("gather"):
                return dist.gather(*ins, outs or None, root, **options)
            case Form("scatter"):
                return dist.scatter(*outs, ins or None, root, **options)

    def message(self, step, direction, view, peer, tag, async_op):
        peer = None if peer is None else step.members[peer]
        arguments = self._tensor(view), peer, self._groups[step.group], tag
        if async_op:
            return _Handle(getattr(dist, f"i{direction}")(*arguments))
        sender = getattr(dist, direction)(*arguments)
        return step.members.index(sender) if direction == "recv" else None

    def batch(self, step, calls):
        group, calls_of = self._groups[step.group], {"send": dist.isend, "recv": dist.irecv}
        operations = [
            dist.P2POp(calls_of[direction], self._tensor(view), step.members[peer], group, tag)
            for direction, view, peer, tag in calls
        ]
        return [_Handle(work) for work in dist.batch_isend_irecv(operations)]

    def sender(self, handle):
        return handle.work._source_rank()

    def _tensor(self, view):
        """Views of one storage, as a program's would be."""
        pool = torch.from_numpy(self.pools[view.pool]).view(getattr(torch, view.dtype))
        return pool[view.low :: view.step][: view.count]


class OnGloo(OnTorch):
    """Checks the reference and the calls above, as far as Gloo goes."""

    BACKEND = "gloo"
    FORMS = tuple(form for form in OnTorch.FORMS if not (form.listed and form.uneven))
    LACKS = OnTorch.LACKS | {"overlap", "aliasing", "barriers", "unwaited", "strided"}
    LACKS |= {"self_sends", "wildcards", "premul", "avg", "poll", "callback"}

    def _call(self, step, outs, ins, options):
        # Gloo's reduce spoils the input of ranks other than the root.
        if step.form.name == "reduce" and not outs:
            ins = [x.clone() for x in ins]
        return super()._call(step, outs, ins, options)


class _Handle:
    """Gives torch's Work the methods of BPCM's."""

    def __init__(self, work):
        self.work = work

    def wait(self):
        self.work.wait()

    def done(self):
        return self.work.is_completed()

    def add_done_callback(self, callback):
        self.work.get_future().add_done_callback(callback)


def _reduce_op(name):
    if name == "premul":
        return dist._make_nccl_premul_sum(float(PREMUL_FACTOR))
    return getattr(dist.ReduceOp, "PRODUCT" if name == "prod" else name.upper())
