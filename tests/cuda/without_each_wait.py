"""Takes each of the GPU code's waits out in turn, and demands that a test then fails."""

import sys

from testbed.mutation import run_mutated

#: The file, the wait, what takes its place, and the tests to try.
WAITS = {
    "for the producer": ("engine/staging.py", "not invoke(device.has_passed, device.address, op.after)", "False", "every_path"),
    "for the producer, with early data": ("engine/steps.py", "return not op.after", "return True", "every_path"),
    "for the producer, with a mirror": ("engine/mirroring.py", "invoke(device.has_passed, device.address, op.after)", "True", "through_the_host"),
    "for a mirror to fill": ("engine/mirroring.py", "device.released < op.copy", "False", "through_the_host"),
    "for a mirror to empty": ("engine/mirroring.py", "0 < op.copy <= device.released", "True", "through_the_host"),
    "for the stage to fill": ("engine/staging.py", "has_run(op.call, cursor.staging)", "True", "every_path"),
    "for the lane to release a stage": ("engine/staging.py", "link.peer.lane.released >= cursor.ticket", "True", "network_has_read"),
    "for the peer's kernel to read a stage": ("engine/staging.py", "cursor.receipted == cursor.sends", "True", "reused"),
    "for a kernel, before its receipt": ("engine/slices.py", "has_run(call, cursor.using)", "True", "reused"),
    "for the last kernel": ("engine/slices.py", "has_run(op.call, part.last_command)", "True", "every_path"),
    "for room to land": ("cuda/commands.py", "end - device.landing_released > LANDING_BYTES", "False", "reused"),
    "for a kernel, before a loan ends": ("cuda/commands.py", "= device.loan, device.landing_end", "= view(Loan, 0), device.landing_end", "reused"),
    "for the stream, on failure": ("cuda/commands.py", "invoke(device.cuStreamSynchronize, device.stream)", "0", "fault_is_named"),
}  # fmt: skip


def is_noticed(file, wait, replacement, tests):
    command = "-m", "pytest", "-x", "tests/cuda/test_gpu_ordering.py", "-k", tests
    env = {"TESTBED_WITHOUT_TORCH": "1"}
    return run_mutated(f"bpcm/{file}", wait, replacement, *command, env=env).returncode == 1


if __name__ == "__main__":
    missed = 0
    for name in (name for name in WAITS if any(word in name for word in sys.argv[1:] or [""])):
        noticed = is_noticed(*WAITS[name])
        missed += not noticed
        print(
            f"without the wait {name}: {'a test fails' if noticed else 'NO TEST FAILS'}", flush=True
        )
    sys.exit(missed)
