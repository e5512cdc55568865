"""A job on two hosts under torchrun survives a crashed worker and a replaced node."""

import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest
import torch

from testbed.ranks import ROOT, clean_environment, run
from tests.support import eventually
from tests.torch import resuming_job

#: torch looks up the name of each address that it connects to, and the hosts reach no name server.
NO_DNS = {"RES_OPTIONS": "attempts:0"}


class Agent:
    """torchrun on one host."""

    def __init__(self, hosts, node, rendezvous, folder):
        options = f"--nnodes 2 --max-restarts 3 --local-addr {hosts[node].address}"
        env = clean_environment() | NO_DNS
        if rendezvous == "static":  # all attempts share the store of the first node's agent
            options += f" --node-rank {node} --master-addr {hosts[0].address}"
        else:
            options += f" --rdzv-backend c10d --rdzv-endpoint {hosts[0].address} --rdzv-conf"
            options += f" is_host={node == 0},keep_alive_interval=1,keep_alive_max_attempt=5"
            # Otherwise torchrun's new agent waits for ever, before it has started a worker.
            env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        torchrun = [sys.executable, "-m", "torch.distributed.run", *options.split()]
        with open(folder / f"node-{node}.log", "a") as log:
            self.process = subprocess.Popen(
                [*hosts[node].prefix, *torchrun, "-m", resuming_job.__name__, folder, "faults"],
                env=env,
                cwd=ROOT,
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def kill(self):
        if self.process.poll() is None:
            agent = psutil.Process(self.process.pid)
            agent.suspend()  # or it could start another worker meanwhile
            for process in (*agent.children(recursive=True), agent):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()


def weights(folder, rank):
    state = torch.load(folder / f"weights-{rank}")
    return {name: tensor.numpy().tobytes() for name, tensor in state.items()}


@pytest.mark.parametrize("rendezvous", ["static", "c10d"])
def test_training_resumes_after_a_crash_and_on_a_replaced_node(cluster, tmp_path, rendezvous):
    hosts, reference = cluster(2, [None]).hosts, tmp_path / "reference"
    reference.mkdir()
    run(resuming_job.train, hosts, str(reference), env=NO_DNS)
    with ExitStack() as stack:

        def start(node):
            return stack.enter_context(Agent(hosts, node, rendezvous, tmp_path))

        stack.callback(lambda: print(*(path.read_text() for path in tmp_path.glob("*.log"))))
        survivor, lost = start(0), start(1)
        eventually(lambda: (tmp_path / "kill-the-node").exists() or lost.process.poll(), 150)
        assert lost.process.poll() is None
        lost.kill()
        replacement = start(1)
        assert (survivor.process.wait(120), replacement.process.wait(20)) == (0, 0)
    for rank in (0, 1):
        assert (tmp_path / f"starts-{rank}").read_text().split() == ["0", "4", "8"]
        assert weights(tmp_path, rank) == weights(reference, 0)
