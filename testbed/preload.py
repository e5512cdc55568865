"""What the fork server loads once, so that each rank need not. It must start no thread."""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import pytest  # noqa: F401
import torch._dynamo  # noqa: F401

import bpcm.job.network
import bpcm.torch  # noqa: F401
from bpcm.kernels.reductions import kernel

kernel("float32", "sum")  # loading the first function sets Numba up
