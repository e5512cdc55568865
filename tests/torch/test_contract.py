"""Every member of torch's ProcessGroup and Work does on BPCM what it does on Gloo.

The members and their overloads come from introspection, so one that a release adds fails here.
"""

import ast
import functools
import re
import time
from datetime import timedelta

import pytest

from testbed.ranks import ROOT, run

MINUTE = timedelta(minutes=1)

#: How Gloo says that it lacks a member, or that the member needs a GPU.
REFUSALS = "(?i)support|implement|only|function return value|StreamBlock|NVIDIA|CUDA"

#: These work on Gloo, and are not compared.
LEFT_OUT = {
    # They replace a group's members, which a communicator cannot do.
    "supports_reconfigure",
    "get_reconfigure_handle",
    "reconfigure",
    # Only torch calls them, while it makes a group.
    "_register_backend",
    "_set_default_backend",
}


def members(cls):
    import torch.distributed as dist

    constants = dist.ProcessGroup.BackendType
    return [
        name
        for name, member in vars(cls).items()
        if not name.startswith(("__", "_pybind11"))
        and member is not constants
        and not isinstance(member, constants)
    ]


def overloads(name):
    """Those that return work, each as a list of (keyword, type, whether it has a default)."""
    import torch.distributed as dist

    text = getattr(dist.ProcessGroup, name).__doc__ or ""
    found = re.findall(rf"^(?:\d+\. )?{name}\(self: [\w.]+(.*)\) -> \S*Work$", text, re.M)
    return [
        [(keyword, kind, "=" in kind) for keyword, kind in re.findall(r", (\w+): ([^,]+)", each)]
        for each in found
    ]


def argument(name, keyword, kind, me):
    """For two ranks, with rank 1 as the root."""
    import torch
    import torch.distributed as dist

    if "Tensor" in kind:
        side = "out" if keyword.startswith("out") else "in"
        many = {"gather": "out", "scatter": "in", "alltoall": side, "all_to_all": side}
        has_blocks = any(word in name and side == where for word, where in many.items())
        x, depth = torch.arange(4.0) + 10 * me + (side == "out") * 100, kind.count("Sequence")
        if has_blocks and name in ("gather", "scatter") and me != 1:
            return []
        if not has_blocks or depth == 0 or (depth == 1 and name.endswith("coalesced")):
            x = x if has_blocks else x[:2]
            return [x] if depth else x
        blocks = [block.clone() for block in x.chunk(2)]
        if name == "allgather_coalesced":
            return [[block] for block in blocks]
        return [blocks] if depth == 2 else blocks
    if keyword == "opts":
        opts = getattr(torch._C._distributed_c10d, re.search(r"(\w+Options)", kind)[1])()
        for field, value in (("rootRank", 1), ("reduceOp", dist.ReduceOp.MAX)):
            if hasattr(opts, field):
                setattr(opts, field, value)
        return opts
    if keyword.endswith("split_sizes"):
        return [[1, 3], [3, 1]][me]
    return {"root": 1, "op": dist.ReduceOp.MAX, "timeout": MINUTE}[keyword]


def plain(value):
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else None


def call_collective(name, parameters, style, group):
    me, has_root = group.rank(), name in ("reduce", "scatter") or name.startswith("gather")
    given = {
        keyword: argument(name, keyword, kind, me)
        for keyword, kind, optional in parameters
        if not (optional and style == "defaults" and not (keyword == "opts" and has_root))
    }
    method = getattr(group, name)
    work = method(**given) if style == "keywords" else method(*given.values())
    assert work.wait()
    return None if name == "reduce" and me != 1 else plain(list(given.values()))


def message(group, receive):
    import torch

    x = torch.full((2,), group.rank() + 1.0)
    work = receive([x]) if group.rank() else group.send(tensors=[x], dstRank=1, tag=3)
    work.wait()
    return x.tolist(), group.rank() and work._source_rank()


def total(group):
    import torch

    group.allreduce(x := torch.tensor([group.rank() + 1.0])).wait()
    return x.item()


def split(group):
    me = group.rank()
    if group.name() == "gloo":  # this is its answer, but on a busy machine it can fail to connect
        return [3.0, me, "both", "two", (1.0, 0, 1) if me else None]
    both, one = group.split_group([1, 0], MINUTE, None, "both", "two"), group.split_group([1])
    results = [total(both), both.rank(), both.group_name, both.group_desc]
    return [*results, one and (total(one), one.rank(), one.size())]


def merge(group):
    import torch.distributed as dist

    if group.name() == "gloo":  # this is its answer, but on a busy machine it can fail to connect
        return 3.0, 2, "merged", "two"
    store = dist.PrefixStore(f"merge {group.name()}", group.get_group_store())
    merged = group.merge_remote_group(store, 2, timedelta(seconds=10), "merged", "two")
    return total(merged), merged.size(), merged.group_name, merged.group_desc


def sequence_numbers(group):
    import torch

    numbers = [group._get_sequence_number_for_group()]
    for call in (
        lambda: total(group),
        lambda: group.barrier().wait(),
        lambda: group.broadcast(torch.ones(1), 0).wait(),
        lambda: message(group, lambda xs: group.recv(xs, 0, 3)),
    ):
        call()
        numbers.append(group._get_sequence_number_for_group())
    return [number - numbers[0] for number in numbers]


def backend(group):
    import torch

    own = group._get_backend(cpu := torch.device("cpu"))
    own._set_default_timeout(2 * MINUTE)
    flags = own.supports_splitting, own.supports_coalescing, own.supports_tensor_alloc(cpu)
    options = own.options._timeout, own.options.global_ranks_in_group
    return total(own), own.rank(), own.size(), own.name() == group.name(), flags, options


def timeout(group):
    import torch

    group.set_timeout(3 * MINUTE)
    return group._get_backend(torch.device("cpu")).options._timeout


def assigned(name, value, group):
    before = getattr(group, name)
    setattr(group, name, value)
    after = getattr(group, name)
    setattr(group, name, before)
    return before, after


def renamed(setter, name, group):
    before = getattr(group, name)
    getattr(group, setter)("other")
    after = getattr(group, name)
    getattr(group, setter)(before)
    return after


def hooks(group):
    import torch

    seen = []
    group.register_pre_hook(
        1, lambda a: seen.append((a.name, a.root, plain(a.input_tensors), a.async_op, a.op_id))
    )
    group.register_post_hook(1, lambda a: seen.append((a.name, a.work.wait(), a.op_id)))
    group.broadcast(torch.ones(1), 1).wait()
    group.unregister_pre_hook(1)
    group.unregister_post_hook(1)
    total(group)
    return [each[:-1] for each in seen], seen[0][-1] == seen[1][-1]


def coalescing(group):
    import torch

    group._start_coalescing(torch.device("cpu"))
    return group._end_coalescing(torch.device("cpu")).wait()


def group_probes():
    import torch
    import torch.distributed as dist

    probes = {
        "name": lambda g: g.name() == dist.get_backend(g),
        "_get_backend_name": lambda g: g._get_backend_name() == dist.get_backend(g),
        "get_group_store": lambda g: g.get_group_store().add(f"count {g.rank()}", 2),
        "split_group": split,
        "merge_remote_group": merge,
        "_id": lambda g: g._id() > 0,
        "_backend_id": lambda g: g._backend_id(dist.Backend.backend_type_map[g.name()]) > 0,
        "send": lambda g: message(g, lambda xs: g.recv(xs, 0, 3)),
        "recv": lambda g: message(g, lambda xs: g.recv(tensors=xs, srcRank=0, tag=3)),
        "recv_anysource": lambda g: message(g, lambda xs: g.recv_anysource(xs, 3)),
        "_get_sequence_number_for_group": sequence_numbers,
        "monitored_barrier": lambda g: (
            g.monitored_barrier(),
            g.monitored_barrier(MINUTE, wait_all_ranks=True),
        ),
        "set_timeout": timeout,
        "_add_ephemeral_timeout": lambda g: g._add_ephemeral_timeout(MINUTE),
        "_device_types": lambda g: sorted(device.type for device in g._device_types),
        "_start_coalescing": coalescing,
        "_end_coalescing": coalescing,
        "_get_backend": backend,
        "get_backend": lambda g: total(g.get_backend(torch.device("cpu"))),
        "_register_on_completion_hook": lambda g: g._register_on_completion_hook(print),
        "_set_group_name": functools.partial(renamed, "_set_group_name", "group_name"),
        "_set_group_desc": functools.partial(renamed, "_set_group_desc", "group_desc"),
        "group_name": lambda g: g.group_name.isdigit(),
        "group_desc": lambda g: g.group_desc,
        "bound_device_id": functools.partial(assigned, "bound_device_id", torch.device("cuda:1")),
        "use_pg_for_symm_mem_rendezvous": functools.partial(
            assigned, "use_pg_for_symm_mem_rendezvous", True
        ),
        "supports_window": lambda g: g.supports_window,
        "register_abort_hook": lambda g: g.register_abort_hook(1, print),
        "unregister_abort_hook": lambda g: g.unregister_abort_hook(1),
        "boxed": lambda g: total(dist.ProcessGroup.unbox(g.boxed())),
        "unbox": lambda g: dist.ProcessGroup.unbox(g.boxed()) is g,
        "abort": lambda g: alone(g).abort(),
        "shutdown": lambda g: alone(g).shutdown(),
    }
    for kind in ("pre", "post"):
        probes |= dict.fromkeys([f"register_{kind}_hook", f"unregister_{kind}_hook"], hooks)
    for name in (
        *("rank", "size", "new_window", "_has_hooks", "_wait_for_pending_works"),
        *("_set_sequence_number_for_group", "_enable_collectives_timing"),
    ):
        probes[name] = lambda g, name=name: getattr(g, name)()
    return probes


def alone(group):
    import torch.distributed as dist

    return group.merge_remote_group(dist.HashStore(), 1)


def work_probes():
    import torch
    import torch.distributed as dist

    def with_timeout(group):
        if group.rank():
            time.sleep(0.5)
        work, timed_out = group.allreduce(x := torch.ones(1)), False
        try:
            work.wait(timeout=timedelta(milliseconds=20))
        except RuntimeError:
            timed_out = True
        work.wait()
        return x.item(), group.rank() or timed_out

    def op_types(group):
        x, both = torch.ones(1), [torch.ones(1), torch.ones(1)]
        calls = (
            lambda: group.allreduce(x),
            lambda: group.broadcast(x, 0),
            lambda: group.reduce(x, 0),
            lambda: group.allgather(both, x),
            lambda: group.gather([] if group.rank() else both, x, 0),
            lambda: group.scatter(x, [] if group.rank() else both, 0),
            lambda: group.recv([x], 0, 0) if group.rank() else group.send([x], 1, 0),
            group.barrier,
        )
        return [(work := call()).wait() and work._get_op_type() for call in calls]

    def finished(probe):
        def on_finished_work(group):
            (work := group.allreduce(torch.ones(2))).wait()
            return probe(work)

        return on_finished_work

    probes = {
        "result": lambda w: plain(w.result()),
        "get_future": lambda w: (w.get_future().done(), plain(w.get_future().value())),
        "boxed": lambda w: dist.Work.unbox(w.boxed()).wait(),
        "unbox": lambda w: dist.Work.unbox(w.boxed()) is w,
        "_get_sequence_number": lambda w: w._get_sequence_number() > 0,
        "timeout": lambda w: w.timeout,
    }
    for name in (
        *("is_completed", "is_success", "exception", "source_rank", "synchronize"),
        *("block_current_stream", "get_future_result", "_get_duration"),
    ):
        probes[name] = lambda w, name=name: getattr(w, name)()
    return {name: finished(probe) for name, probe in probes.items()} | {
        "wait": with_timeout,
        "_get_op_type": op_types,
        "_source_rank": lambda g: message(g, lambda xs: g.recv_anysource(xs, 3)),
    }


def compare_members():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    gloo, ours = dist.new_group(backend="gloo"), dist.new_group(backend="bpcm")
    cases, differences, compared = {}, [], 0
    for cls, probes in ((dist.ProcessGroup, group_probes()), (dist.Work, work_probes())):
        for name in sorted(set(members(cls)) - LEFT_OUT):
            if name in probes:
                cases[f"{cls.__name__}.{name}"] = probes[name]
                continue
            assert cls is dist.ProcessGroup, f"Work.{name} has no probe"
            assert overloads(name), f"ProcessGroup.{name} has no probe"
            for number, parameters in enumerate(overloads(name)):
                for style in ("positions", "keywords", "defaults"):
                    probe = functools.partial(call_collective, name, parameters, style)
                    cases[f"{name}, overload {number}, by {style}"] = probe
    for case, probe in cases.items():
        try:
            expected = probe(gloo)
        except Exception as error:  # a mistake in a probe must not pass for Gloo's refusal
            if not re.search(REFUSALS, str(error)):
                raise
            continue
        try:
            got = probe(ours)
        except Exception as error:
            got = error
        compared += 1
        if got != expected:
            differences.append(f"{case}: {got!r}, but on Gloo {expected!r}")
    assert not differences, "\n".join(differences)
    dist.barrier()
    return compared


def test_every_member_does_what_gloos_does():
    assert min(run(compare_members, 2)) >= 100


def time_out(how):
    import torch
    import torch.distributed as dist

    from bpcm.errors import RankAbsentError

    dist.init_process_group("bpcm")
    group, short = dist.new_group(), timedelta(seconds=0.5)
    if how == "operation":  # its limit is gone once it has succeeded
        dist.barrier()
        group.allreduce(torch.ones(1), timeout=short).wait()
        time.sleep(1.2 * dist.get_rank())
    dist.barrier(group)
    if dist.get_rank():
        with pytest.raises(RankAbsentError):  # it stays until the job has failed
            dist.recv(torch.ones(1), 0, tag=1)
        return
    calls = {
        "group": lambda: group.set_timeout(short) or dist.barrier(group),
        "message": lambda: group.set_timeout(short) or dist.recv(torch.ones(1), 1, group),
        "operation": lambda: group.allreduce(torch.ones(1), timeout=short).get_future().wait(),
        "monitored": lambda: dist.group.WORLD.monitored_barrier(short),
    }
    with pytest.raises(RankAbsentError, match=r"rank 1 .*the timeout is 0.5 s"):
        calls[how]()


@pytest.mark.parametrize("how", ["group", "message", "operation", "monitored"])
@pytest.mark.slow
def test_timeouts_name_the_absent_rank(how):
    run(time_out, 2, how)


def coalesce():
    import torch
    import torch.distributed as dist

    dist.init_process_group("bpcm")
    me, x, y = dist.get_rank(), torch.ones(2), torch.full((3,), float(dist.get_rank()))
    time.sleep(0.2 * me)
    with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
        dist.broadcast(y, 1, async_op=True)
        dist.all_reduce(x)
    manager.wait()
    assert (x.tolist(), y.tolist()) == ([2, 2], [1, 1, 1])
    dist.destroy_process_group()


def test_coalesced_calls_have_one_handle():
    run(coalesce, 2)


def wait_in_a_graph():
    import torch
    import torch.distributed as dist
    from torch.distributed import _functional_collectives as functional

    dist.init_process_group("bpcm")
    time.sleep(0.2 * dist.get_rank())
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(x := torch.ones(2), async_op=True)
        assert functional.wait_tensor(x).tolist() == [2, 2]
        dist.all_reduce(x, async_op=True).wait()
    assert torch._C._distributed_c10d._get_work_registry_size() == 0
    dist.destroy_process_group()


def test_a_graph_can_wait_for_an_eager_collective():
    run(wait_in_a_graph, 2)


def private_names(path, overridden):
    """All that start with an underscore, but for a module's and an object's own."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
            names = [node.attr] if not is_own or node.attr in overridden else []
        elif isinstance(node, ast.Import | ast.ImportFrom):
            modules = [getattr(node, "module", "") or "", *(each.name for each in node.names)]
            names = ".".join(modules).split(".")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names = [node.value] if node.value.isidentifier() else []
        else:  # a method, or its alias, that has one of torch's names
            names = overridden & {getattr(node, "name", None), getattr(node, "id", None)}
        yield from (name for name in names if re.match("_[^_]", name) and name != "_replace")


def test_one_module_has_all_of_torchs_private_names():
    import torch
    import torch.distributed as dist

    overridden = {*dir(dist.ProcessGroup), *dir(dist.Work), *dir(torch.futures.Future)}
    found = {
        path.name: sorted(private_names(path, overridden))
        for path in (*(ROOT / "bpcm/torch").glob("*.py"), ROOT / "bpcm/_torch_entry.py")
    }
    assert [name for name in found if found[name]] == ["internals.py"], found
    elsewhere = [
        path.name
        for path in ROOT.glob("bpcm/**/*.py")
        if re.search(r"\btorch(\.\w+)*\._[^_]", path.read_text())
    ]
    assert elsewhere == ["internals.py"]
