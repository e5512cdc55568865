"""The settings that might be Gloo's and Open MPI's best, and how to start Open MPI."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

from benchmarks import timing
from testbed.ranks import ROOT

OPEN_MPI = ROOT / ".cache/openmpi"
#: Recursive doubling, ring, segmented ring and Rabenseifner's.
ALLREDUCE_ALGORITHMS = (3, 4, 5, 6)
#: In place of ssh. Open MPI tells hosts apart by name.
_AGENT = """#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
host=$1; shift
exec ip netns exec PREFIX-$((${host##*.} - 1)) unshare --uts sh -c "hostname h${host##*.}; $*"
"""


def has_open_mpi():
    if not OPEN_MPI.exists() and shutil.which("micromamba"):
        packages = ["python=3.11", "numpy", "mpi4py", "openmpi", "ucx", "ucc"]
        create = ["micromamba", "create", "-qy", "-p", OPEN_MPI, "-c", "conda-forge", *packages]
        subprocess.run(create, check=True, capture_output=True)
    return OPEN_MPI.exists()


def gloo_interfaces(cluster):
    """Gloo sends whole operations round-robin, so one rail can beat all of them."""
    choices = dict.fromkeys(",".join(rails) for rails in (cluster.rails[:1], cluster.rails))
    return [{"GLOO_SOCKET_IFNAME": rails} for rails in choices]


def open_mpi_options(where):
    """`where` is a number of ranks or a cluster. After the first, each forces one allreduce."""
    options = "--mca pml ob1 --mca coll ^ucc --mca btl self,sm"
    if not isinstance(where, int):
        options = options.replace("sm", f"tcp --mca btl_tcp_if_include {','.join(where.rails)}")
    forcing = "--mca coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm"
    return [options, *(f"{options} {forcing} {number}" for number in ALLREDUCE_ALGORITHMS)]


def ucc_options(where):
    """Between hosts, UCX's own TCP settings and large segments."""
    options = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any"
    options += " --mca coll_ucc_enable 1 --mca coll_ucc_priority 100 -x UCX_WARN_UNUSED_ENV_VARS=n"
    if isinstance(where, int):
        return [f"{options} -x UCX_TLS=sm,self"]
    options += f" -x UCX_TLS=tcp,self -x UCX_NET_DEVICES={','.join(where.rails)}"
    options += f" -x UCX_MAX_RNDV_RAILS={len(where.rails)}"
    return [options, options + " -x UCX_TCP_TX_SEG_SIZE=256k -x UCX_TCP_RX_SEG_SIZE=256k"]


@contextmanager
def open_mpi(where, options, path):
    """Its ranks run `timing.serve`."""
    prefix, ranks = [], where if isinstance(where, int) else len(where.hosts)
    options += f" --allow-run-as-root -n {ranks} --oversubscribe"
    if ranks > os.cpu_count():
        options += " --mca mpi_yield_when_idle 1"
    if not isinstance(where, int):
        prefix, agent = where.hosts[0].prefix, Path(path).with_name("agent")
        agent.write_text(_AGENT.replace("PREFIX", where.hosts[0].namespace.removesuffix("-0")))
        agent.chmod(0o755)
        options += f" --host {','.join(host.address for host in where.hosts)} --bind-to none"
        options += f" --prtemca plm_ssh_agent {agent} --prtemca prte_if_include mgmt"
    program = [OPEN_MPI / "bin/python", timing.__file__, path]
    with subprocess.Popen([*prefix, OPEN_MPI / "bin/mpirun", *options.split(), *program]) as mpirun:
        try:
            yield
            mpirun.wait(60)
        finally:
            mpirun.kill()  # one that hangs ignores SIGTERM; its ranks end with it
