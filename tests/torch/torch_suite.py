"""Runs torch's own distributed tests on three ranks, with Gloo's place taken by BPCM.

It prints "passed", "failed" or "skipped" and the name for each. torch_suite.txt has the lines that
are expected, without the skips.
"""

import multiprocessing
import os
import sys
import unittest

os.environ.update(BACKEND="gloo", WORLD_SIZE="3", GLOO_SOCKET_IFNAME="lo")

import torch.distributed as dist
from torch.testing._internal.distributed import distributed_test

import testbed.preload  # noqa: F401

init_process_group = dist.init_process_group


def init_with_bpcm(backend=None, *args, **options):
    return init_process_group("bpcm", *args, **options)


class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)

    def test_get_backend(self):
        distributed_test.BACKEND = "bpcm"  # the name that it is to expect
        super().test_get_backend()


if __name__ == "__main__":
    dist.init_process_group = init_with_bpcm
    names = sys.argv[1:] or unittest.defaultTestLoader.getTestCaseNames(Suite)
    result = unittest.TestResult()
    unittest.TestSuite(map(Suite, names)).run(result)
    outcomes = dict.fromkeys(names, "passed")
    outcomes |= {test._testMethodName: "skipped" for test, _ in result.skipped}
    for test, trace in result.failures + result.errors:
        outcomes[test._testMethodName] = "failed"
        print(f"{test._testMethodName}:\n{trace[-700:]}", file=sys.stderr)
    for name, outcome in outcomes.items():
        print(outcome, name)
