"""What the fork server loads once, so that each rank need not. It must start no thread."""

import os

os.environ["OMP_NUM_THREADS"] = "1"

import bpcm.startup
import bpcm_plugins  # noqa: F401  (a checkout that is not installed has no entry points)
from bpcm.kernels.reductions import kernel

if not os.environ.get("TESTBED_WITHOUT_TORCH"):
    import torch._dynamo  # noqa: F401

    import bpcm.torch  # noqa: F401

kernel("float32", "sum")  # loading the first function sets Numba up
