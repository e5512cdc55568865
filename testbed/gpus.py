"""For tests and benchmarks on real GPUs."""

import os
from typing import Any


def has_gpu() -> bool:
    import torch

    return torch.cuda.device_count() > 0


def own_gpu() -> Any:
    """Make it this rank's current device."""
    import torch

    device = torch.device("cuda", int(os.environ["RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device
