"""What the machine says about RDMA: its devices, its limits, and a UCX that can use them."""

import os
import re
import resource
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

OLDEST_UCX = (1, 21)
#: UCX pins about 38 MB for its queues, and then every array that is sent.
_LEAST_MEMLOCK = 1024**3
_CAP_IPC_LOCK = 14
_SYSFS = Path("/sys/class")


def verbs_device(interface: str, sysfs: Path = _SYSFS) -> str | None:
    """The device and port, as in "mlx5_0:1", that send RDMA traffic through this interface."""
    for port in sorted(sysfs.glob("infiniband/*/ports/*")):
        for entry in port.glob("gid_attrs/ndevs/*"):
            with suppress(OSError):  # an unused entry cannot be read
                if entry.read_text().strip() == interface:
                    return f"{port.parents[1].name}:{port.name}"
    # InfiniBand ports list no interfaces; IPoIB's hangs off the same PCI device.
    net = sysfs / "net" / interface
    for device in net.glob("device/infiniband/*"):
        number = int((net / "dev_port").read_text()) + 1
        link_layer = device / f"ports/{number}/link_layer"
        if link_layer.exists() and link_layer.read_text().strip() == "InfiniBand":
            return f"{device.name}:{number}"
    return None


def memlock_problem() -> str | None:
    """Raise the soft memlock limit to the hard one. Returns an error text if it is too low."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    capabilities = re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())[0]
    if limit == resource.RLIM_INFINITY or limit >= _LEAST_MEMLOCK:
        return None
    if int(capabilities, 16) >> _CAP_IPC_LOCK & 1:
        return None
    return (
        f"RDMA must pin memory, but the memlock limit is {limit // 1024} KiB. Lift it with "
        "`ulimit -l unlimited`, LimitMEMLOCK=infinity under systemd or Slurm, or "
        "`--ulimit memlock=-1` for a container; or set rdma = false to use TCP."
    )


def rdma_ucx(prefix: str | None) -> Path | None:
    """The library folder of a recent UCX with RDMA modules: under `prefix`, or wherever one is."""
    for folder in _library_folders(prefix):
        library = folder / "libucp.so.0"
        if (folder / "ucx/libuct_ib.so.0").exists() and _version(library) >= OLDEST_UCX:
            return folder
    return None


def _library_folders(prefix: str | None) -> Iterator[Path]:
    usual = [os.environ.get(name) for name in ("HPCX_UCX_DIR", "CONDA_PREFIX")]
    usual += [sys.prefix, "/opt/hpcx/ucx", "/usr/local/ucx", "/usr/local", "/usr"]
    if not prefix:
        yield from map(Path, filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")))
    for root in filter(None, [prefix] if prefix else usual):
        for folder in ("lib", "lib64", f"lib/{os.uname().machine}-linux-gnu"):
            yield Path(root, folder)


def _version(library: Path) -> tuple[int, ...]:
    """Asks in a child process, because a UCX that proves too old could not be unloaded."""
    script = (
        "import ctypes, sys; get = ctypes.CDLL(sys.argv[1]).ucp_get_version_string; "
        "get.restype = ctypes.c_char_p; print(get().decode())"
    )
    asked = subprocess.run([sys.executable, "-IS", "-c", script, library], capture_output=True)
    return tuple(map(int, re.findall(rb"\d+", asked.stdout)[:2]))
