"""Programs that use torch.distributed, and return what they computed. They never import bpcm."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel


class Net(nn.Module):
    def __init__(self, sparse=False, spare=False):
        torch.manual_seed(0)
        super().__init__()
        with torch.device("cpu"):  # for the same weights on any device
            self.embedding = nn.Embedding(50, 64, sparse=sparse)
            pairs = ((nn.Linear(64, 64), nn.Tanh()) for _ in range(4))
            self.layers = nn.Sequential(*(layer for pair in pairs for layer in pair))
            self.norm = nn.BatchNorm1d(64)
            self.spare = nn.Linear(64, 64) if spare else None
        self.to(torch.get_default_device())

    def forward(self, words, use_spare=False):
        x = self.norm(self.layers(self.embedding(words)))
        return (self.spare(x) if use_spare else x).sin().mean()


def batches(count):
    seed = torch.Generator().manual_seed(dist.get_rank())
    return torch.randint(50, (count, 8), generator=seed, device="cpu").to(
        torch.get_default_device()
    )


def fit(model, steps=5, optimizer=None, **options):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.3)
    for words in batches(steps):
        optimizer.zero_grad()
        model(words, **options).backward()
        optimizer.step()
    return [weight.detach() for weight in model.parameters()]


def ddp(net=None, prepare=None, **options):
    model = DistributedDataParallel(net or Net(), bucket_cap_mb=0.02, **options)
    if prepare:
        prepare(model)
    return model


def ddp_modes(prepare=None):
    yield from fit(ddp(None, prepare))
    yield from fit(ddp(None, prepare, gradient_as_bucket_view=True))
    yield from fit(ddp(Net(spare=True), prepare, static_graph=True))
    unused = ddp(Net(spare=True), prepare, find_unused_parameters=True)
    yield from fit(unused, use_spare=dist.get_rank() == 1)
    yield from fit(unused)
    yield from fit(ddp(Net(sparse=True), prepare))

    model = ddp(None, prepare)
    with model.join():
        fit(model, steps=2 + 2 * dist.get_rank())
    yield from model.parameters()

    model, (first, second) = ddp(None, prepare), batches(2)
    with model.no_sync():
        model(first).backward()
    model(second).backward()
    yield from (weight.grad for weight in model.parameters())


def compression_hooks():
    model = ddp()
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    yield from fit(model)
    # One bucket: with more, Gloo itself starts this hook's collectives in a racy order.
    model = DistributedDataParallel(Net())
    state = powerSGD_hook.PowerSGDState(None, 2, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    yield from fit(model)


def sharded(net):
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(torch.get_default_device().type, (dist.get_world_size(),))
    for layer in net.layers[::2]:
        fully_shard(layer, mesh=mesh)
    return fully_shard(net, mesh=mesh)


def fsdp2():
    return [weight.full_tensor() for weight in fit(sharded(Net()))]


def dtensor():
    from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

    shape, names = (dist.get_world_size(), 1), ("a", "b")
    mesh = init_device_mesh(torch.get_default_device().type, shape, mesh_dim_names=names)["a"]
    a, b = torch.randn(2, 7, 7, generator=torch.manual_seed(0), device="cpu")
    product = distribute_tensor(a, mesh, [Shard(1)]) @ distribute_tensor(b, mesh, [Shard(0)])
    assert product.placements == (Partial(),)
    for placement in (Shard(0), Shard(1), Replicate()):
        product = product.redistribute(mesh, [placement])
        yield product.to_local() + 0


def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = ddp()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.3, momentum=0.9)
    yield from fit(model, optimizer=optimizer)
    optimizer.consolidate_state_dict()
    if dist.get_rank() == 0:
        yield from (state["momentum_buffer"] for state in optimizer.state_dict()["state"].values())


def checkpoint():
    import torch.distributed.checkpoint as dcp

    model, folder = sharded(Net()), os.path.join(os.environ["FOLDER"], dist.get_backend())
    fit(model)
    dcp.save(model.state_dict(), checkpoint_id=f"{folder}-now")
    dcp.async_save(model.state_dict(), checkpoint_id=f"{folder}-later").result()
    for when in ("now", "later"):
        dcp.load(state := Net().state_dict(), checkpoint_id=f"{folder}-{when}")
        yield from (value for name, value in state.items() if "running" not in name)


def plain_calls():
    me, n = dist.get_rank(), dist.get_world_size()
    x = torch.arange(2.0 * n) + 10 * me
    for op in ("SUM", "AVG", "MIN", "MAX", "PRODUCT"):
        dist.all_reduce(y := x.clone(), getattr(dist.ReduceOp, op))
        yield y
    dist.all_gather(parts := [torch.empty_like(x) for _ in range(n)], x, async_op=True).wait()
    yield from parts
    dist.all_gather(large := [torch.empty(300_000) for _ in range(n)], torch.arange(3e5) + me)
    yield from large
    dist.reduce_scatter(y := torch.empty(2), list(x.chunk(n)))
    yield y
    dist.gather(x, parts if me == 1 else None, dst=1)
    dist.scatter(y := torch.empty_like(x), parts[::-1] if me == 1 else None, src=1)
    yield y
    rows = [1 + (me + peer) % 3 for peer in range(n)]
    dist.all_to_all_single(
        y := torch.empty(sum(rows), 2), torch.full((sum(rows), 2), me + 0.5), rows, rows
    )
    yield y
    dist.all_gather_object(objects := [None] * n, {"rank": me})
    yield torch.tensor([each["rank"] for each in objects])
    ends = [dist.P2POp(dist.isend, x, (me + 1) % n), dist.P2POp(dist.irecv, parts[0], (me - 1) % n)]
    for work in dist.batch_isend_irecv(ends):
        work.wait()
    yield parts[0]
    group = dist.new_group([0, n - 1])
    if me in (0, n - 1):
        dist.broadcast(x, n - 1, group)
        dist.destroy_process_group(group)
    dist.barrier()
    yield x


PROGRAMS = (plain_calls, ddp_modes, compression_hooks, fsdp2, dtensor, zero, checkpoint)
