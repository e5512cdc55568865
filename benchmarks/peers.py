"""Starts Gloo and Open MPI with each of the settings that might be their best."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from benchmarks import report, timing
from testbed.ranks import ROOT

OPEN_MPI = ROOT / ".cache/openmpi"
#: Its own choice, then recursive doubling, ring, segmented ring and Rabenseifner's.
ALLREDUCE_ALGORITHMS = (0, 3, 4, 5, 6)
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


def allreduces(cases):
    return [case for case in cases if case[::2] == ("allreduce", "float32")]


def open_mpi(where, cases):
    """`where` is a number of ranks or a cluster. For allreduce, the best of its algorithms."""
    options = "--mca pml ob1 --mca coll ^ucc --mca btl self,sm"
    if not isinstance(where, int):
        options = options.replace("sm", f"tcp --mca btl_tcp_if_include {','.join(where.rails)}")
    best, some = dict(zip(cases, _run(where, options, cases), strict=True)), allreduces(cases)
    # Where packets are lost, one run takes it minutes.
    for algorithm in ALLREDUCE_ALGORITHMS[1:] if not getattr(where, "is_lossy", False) else ():
        tuning = f"coll_tuned_use_dynamic_rules 1 --mca coll_tuned_allreduce_algorithm {algorithm}"
        for case, seconds in zip(some, _run(where, f"{options} --mca {tuning}", some), strict=True):
            best[case] = min(best[case], seconds)
    return list(best.values())


def open_mpi_with_ucc(where, cases):
    """Between hosts, the better of UCX's own TCP settings and of large segments."""
    options = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any"
    options += " --mca coll_ucc_enable 1 --mca coll_ucc_priority 100 -x UCX_WARN_UNUSED_ENV_VARS=n"
    if isinstance(where, int):
        return _run(where, f"{options} -x UCX_TLS=sm,self", cases)
    options += f" -x UCX_TLS=tcp,self -x UCX_NET_DEVICES={','.join(where.rails)}"
    options += f" -x UCX_MAX_RNDV_RAILS={len(where.rails)}"
    large = " -x UCX_TCP_TX_SEG_SIZE=256k -x UCX_TCP_RX_SEG_SIZE=256k"
    return list(map(min, _run(where, options, cases), _run(where, options + large, cases)))


def _run(where, options, cases):
    program = [OPEN_MPI / "bin/python", timing.__file__, json.dumps(cases)]
    ranks = where if isinstance(where, int) else len(where.hosts)
    options += f" --allow-run-as-root -n {ranks} --oversubscribe"
    if ranks > os.cpu_count():
        options += " --mca mpi_yield_when_idle 1"
    with tempfile.TemporaryDirectory() as folder:
        prefix = []
        if not isinstance(where, int):
            prefix, agent = where.hosts[0].prefix, Path(folder, "agent")
            agent.write_text(_AGENT.replace("PREFIX", where.hosts[0].namespace.removesuffix("-0")))
            agent.chmod(0o755)
            options += f" --host {','.join(host.address for host in where.hosts)} --bind-to none"
            options += f" --prtemca plm_ssh_agent {agent} --prtemca prte_if_include mgmt"
        command = [*prefix, OPEN_MPI / "bin/mpirun", *options.split(), *program]
        output = subprocess.check_output(command, timeout=900)
    return report.slowest(json.loads(output.splitlines()[-1]))
