"""DDP trains a compiled model, and resumes from its checkpoint. The arguments are a folder, and
"faults" if rank 1 is to crash once, and later to wait once for its node to be killed."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STEPS, CRASH_AT, NODE_LOST_AT = 12, 5, 9
CHECKPOINT_EVERY = 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(64, 512), nn.Linear(512, 8)

    def forward(self, x):
        return self.out(self.hidden(x).tanh())


def happens_once(path):
    is_first = not path.exists()
    path.touch()
    return is_first


def train(folder, faults=None):
    folder, checkpoint = Path(folder), Path(folder, "checkpoint")
    dist.init_process_group("bpcm")
    rank, first = dist.get_rank(), 0
    torch.manual_seed(0)
    module = Model()
    optimizer = torch.optim.Adam(module.parameters(), lr=0.01)
    if checkpoint.exists():
        first, weights, moments = torch.load(checkpoint)
        module.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    model = torch.compile(nn.parallel.DistributedDataParallel(module), backend="aot_eager")
    with open(folder / f"starts-{rank}", "a") as starts:
        print(first, file=starts)
    for step in range(first, STEPS):
        if faults and rank == 1 and step == CRASH_AT and happens_once(folder / "crashed"):
            os.kill(os.getpid(), signal.SIGKILL)
        if faults and rank == 1 and step == NODE_LOST_AT and happens_once(folder / "kill-the-node"):
            signal.pause()
        x = torch.randn(16, 64, generator=torch.Generator().manual_seed(2 * step + rank))
        optimizer.zero_grad()
        (model(x) - x[:, :8]).square().mean().backward()
        optimizer.step()
        if rank == 0 and (step + 1) % CHECKPOINT_EVERY == 0:
            torch.save((step + 1, module.state_dict(), optimizer.state_dict()), folder / "new")
            (folder / "new").replace(checkpoint)
    assert torch._dynamo.utils.counters["aot_autograd"]["ok"], "nothing was compiled"
    torch.save(module.state_dict(), folder / f"weights-{rank}")
    dist.destroy_process_group()


if __name__ == "__main__":
    train(*sys.argv[1:])
