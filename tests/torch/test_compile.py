"""`torch.compile` over the backend, the hook and the averager."""

import pytest

from testbed.ranks import run


def compiled(function, **options):
    import torch

    return torch.compile(function, backend="aot_eager", **options)


def assert_dynamo_stayed_out_of_bpcm():
    from torch._dynamo.convert_frame import input_codes

    import bpcm

    files = {code().co_filename for code in input_codes.seen if code()}
    assert files
    assert not [file for file in files if file.startswith(bpcm.__path__[0])]


def train_compiled(backend, hooked):
    import torch
    import torch.distributed as dist

    import bpcm.torch
    from tests.torch.torch_programs import Net, fit

    dist.init_process_group(backend)
    plain, wrapped = (torch.nn.parallel.DistributedDataParallel(Net()) for _ in range(2))
    if hooked:
        bpcm.torch.register(plain), bpcm.torch.register(wrapped)
    expected, got = fit(plain), fit(compiled(wrapped))
    torch.testing.assert_close(got, expected)
    assert_dynamo_stayed_out_of_bpcm()
    dist.destroy_process_group()
    return sum(weight.double().sum().item() for weight in got)


@pytest.mark.parametrize(("backend", "hooked"), [("bpcm", False), ("bpcm", True)])
@pytest.mark.slow
def test_a_compiled_ddp_model_trains(backend, hooked):
    first, second = run(train_compiled, 2, backend, hooked)
    assert first == second


def call_from_compiled_functions():
    import torch
    import torch.distributed as dist
    from torch.distributed import _functional_collectives as functional

    import bpcm.torch

    dist.init_process_group("bpcm")
    me, world = dist.get_rank(), dist.group.WORLD

    def in_the_graph(x):
        dist.all_reduce(y := x * 2)
        dist.all_gather_into_tensor(both := x.new_empty(4), y + me)
        return functional.reduce_scatter_tensor(both, "sum", 0, world) + 1

    def between_graphs(x):
        work = dist.all_reduce(y := x * 2, async_op=True)
        work.wait()
        future = dist.all_reduce(y, async_op=True).get_future()
        future.then(lambda done: done.value()[0].add_(1)).wait()
        dist.broadcast(z := y + me, 1)
        dist.recv(z, 0) if me else dist.send(z + 1, 1)
        dist.barrier()
        return z + 1

    x = torch.full((2,), me + 1.0)
    assert compiled(in_the_graph, fullgraph=True)(x).tolist() == [13 + 2 * me] * 2
    assert compiled(between_graphs)(x).tolist() == [15 + me] * 2

    model = torch.nn.Linear(1, 1, bias=False)
    averager = bpcm.torch.KStepAverager(model, k=1)

    def step():
        model.weight.data.fill_(me)
        averager.step()

    compiled(step)()
    assert model.weight.item() == 0.5
    assert_dynamo_stayed_out_of_bpcm()
    dist.destroy_process_group()


def test_compiled_functions_call_collectives():
    run(call_from_compiled_functions, 2)
