"""Real verbs, on Soft-RoCE in a guest."""

import shlex
import sys

import pytest

import bpcm
from bpcm_transport.ucx.verbs import verbs_device
from testbed import guest
from testbed.ranks import run
from tests.conftest import require

#: The emulated processor is too slow to compile on, and lacks some of this one's instructions.
PORTABLE = {
    "NUMBA_CPU_NAME": "generic",
    "NUMBA_CPU_FEATURES": "",
    "BPCM_CACHE_DIR": str(guest.STORE / "compiled"),
}


def compile_what_the_guest_needs():
    import numpy as np

    from tests.cuda import fake_gpu

    gpu = fake_gpu.install()
    with bpcm.init() as comm:
        comm.allreduce(np.ones(1))
        comm.allreduce(gpu.array(np.ones(1, np.float32)))


@pytest.mark.guest
@pytest.mark.timeout(900)
def test_in_the_guest(request):
    require(guest.unavailable())
    run(compile_what_the_guest_needs, "ab", env=PORTABLE, fresh=True)
    variables = PORTABLE | {"BPCM_UCX": str(guest.UCX), "TESTBED_WITHOUT_TORCH": "1"}
    command = ["env", *(f"{name}={value}" for name, value in variables.items()), sys.executable]
    command += ["-m", "pytest", "--noconftest", "--disable-plugin-autoload", "--color=no"]
    command += ["-q", "--disable-warnings", "--tb=short", "tests/rdma/in_guest.py"]
    status, output = guest.run(shlex.join(command), timeout=600)
    print(output)
    assert status == 0
    assert "8 passed" in output


def test_an_ipoib_interface_maps_to_its_port(tmp_path):
    net = tmp_path / "net/ib1"
    port = net / "device/infiniband/mlx5_3/ports/2"
    port.mkdir(parents=True)
    (port / "link_layer").write_text("InfiniBand\n")
    (net / "dev_port").write_text("1\n")
    assert verbs_device("ib1", tmp_path) == "mlx5_3:2"
    assert verbs_device("eth0", tmp_path) is None
