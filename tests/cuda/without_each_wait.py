"""Takes each of the GPU code's waits out in turn, and demands that a test then fails."""

import sys

from testbed.mutation import run_mutated

#: The file, the wait, what takes its place, and the tests to try.
WAITS = {
    "for the producer": ("engine/gpu_memory.py", "not invoke(device.has_passed, device.address, op.event)", "False", "every_path"),
    "for the producer, with early data": ("engine/steps.py", "return not op.event", "return True", "every_path"),
    "for the producer, with a bounce buffer": ("engine/gpu_memory.py", "is_due and invoke(device.has_passed, device.address, op.event)", "is_due", "through_the_host"),
    "for a bounce buffer to fill": ("engine/gpu_memory.py", "device.completed < op.bounce_command", "False", "through_the_host"),
    "for a bounce buffer to empty": ("engine/gpu_memory.py", "0 < op.bounce_command <= bounce.device.completed", "True", "through_the_host"),
    "for a staging buffer to fill": ("engine/sending.py", "has_run(schedule, cursor.staging_command)", "True", "every_path"),
    "for the lane to release a staging buffer": ("engine/sending.py", "edge.lane.released >= cursor.ticket", "True", "network_has_read"),
    "for the peer's kernel to read a staging buffer": ("engine/sending.py", "cursor.consumed_by_peer == sends", "True", "reused"),
    "for a kernel, before its credit": ("engine/slices.py", "has_run(op.schedule, cursor.reading_command)", "True", "reused"),
    "for the last kernel": ("engine/slices.py", "has_run(op.schedule, slice_.last_command)", "True", "every_path"),
    "for room in the upload ring": ("cuda/commands.py", "end - device.upload_freed > UPLOAD_BYTES", "False", "reused"),
    "for a kernel, before its receive buffer is reused": ("cuda/commands.py", "    record = device.commands[device.issued %", "    ref = view(BufferRef, 0)\n    record = device.commands[device.issued %", "reused"),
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
