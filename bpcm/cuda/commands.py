"""Queues the engine's copies and kernels on BPCM's own stream, and notices when they have run.

No kernel ever waits for another rank, so ranks can share a GPU. Whatever must wait, waits here.
"""

from bpcm.cuda.driver import NOT_READY
from bpcm.cuda.kernels import THREADS, WIDE
from bpcm.engine.layout import COMMANDS_IN_FLIGHT, Device
from bpcm_transport.lane import GRAIN, Loan, give_back
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import WORD, invoke, move_bytes, stack_words
from bpcm_transport.native.structs import Array, Struct, view, words
from bpcm_transport.native.system import FOREVER, MICROSECOND

LANDING_BYTES = 8 * 1024 * 1024
#: Enough to fill the largest GPUs several times over.
MOST_BLOCKS = 4096
#: CUDA cannot wake a thread that sleeps on descriptors, so it is asked this often.
POLL_INTERVAL = 20 * MICROSECOND


class Command(Struct):
    event: int
    #: What it reads from, to be freed when it has run.
    loan: Loan
    landing_end: int


class CudaDevice(Device):
    context: int
    stream: int
    commands: Array[Command]
    #: A ring of pinned memory, for payloads that arrive in host memory.
    landing: int
    landing_end: int
    landing_released: int
    #: An operation is waiting for its arrays to be produced.
    expecting: int
    cuCtxPushCurrent_v2: int
    cuCtxPopCurrent_v2: int
    cuMemcpyAsync: int
    cuLaunchKernel: int
    cuEventRecord: int
    cuEventQuery: int
    cuStreamSynchronize: int


def command(
    address: int,
    kernel: int,
    out: int,
    left: int,
    right: int,
    nbytes: int,
    ours: int,
    theirs: int,
    ranks: int,
) -> int:
    device = view(CudaDevice, address)
    if device.issued - device.released == COMMANDS_IN_FLIGHT:
        return 0
    if device.from_host:
        right = _land(device, right, device.from_host)
        if not right:
            return 0
    if kernel and nbytes:
        values, pointers = words(stack_words()), words(stack_words())
        values[0], values[1], values[2], values[3] = out, left, right, nbytes
        values[4], values[5], values[6] = ours, theirs, ranks
        for i in range(7):
            pointers[i] = values.address + i * WORD
        blocks = min(nbytes // (WIDE * THREADS) + 1, MOST_BLOCKS)
        launch, stream = device.cuLaunchKernel, device.stream
        _check(
            device,
            invoke(launch, kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, pointers.address, 0),
        )
    elif nbytes:
        _check(device, invoke(device.cuMemcpyAsync, out, right, nbytes, device.stream))
    record = device.commands[device.issued % COMMANDS_IN_FLIGHT]
    record.loan, record.landing_end = device.loan, device.landing_end
    if record.loan:
        record.loan.holders += 1
    _check(device, invoke(device.cuEventRecord, record.event, device.stream))
    device.issued += 1
    return device.issued


def poll(address: int, leaving: int) -> int:
    device = view(CudaDevice, address)
    before = device.released
    while device.released < device.issued:
        record = device.commands[device.released % COMMANDS_IN_FLIGHT]
        if not _has_passed(device, record.event):
            break
        give_back(record.loan)
        device.landing_released = record.landing_end
        device.released += 1
    return device.released > before or device.error != 0


def has_passed(address: int, event: int) -> int:
    device = view(CudaDevice, address)
    passed = _has_passed(device, event)
    device.expecting |= not passed
    return passed


def arm(address: int) -> int:
    device = view(CudaDevice, address)
    waiting, device.expecting = device.expecting or device.released < device.issued, False
    return POLL_INTERVAL if waiting else FOREVER


def abort(address: int) -> int:
    device = view(CudaDevice, address)
    return invoke(device.cuStreamSynchronize, device.stream)


def enter(address: int, entering: int) -> int:
    device = view(CudaDevice, address)
    if entering:
        return _check(device, invoke(device.cuCtxPushCurrent_v2, device.context))
    return _check(device, invoke(device.cuCtxPopCurrent_v2, stack_words()))


@compiled
def _land(device: CudaDevice, payload: int, nbytes: int) -> int:
    """Copy a payload to where the GPU can read it; 0 if there is no room."""
    start = device.landing_end
    if start % LANDING_BYTES + nbytes > LANDING_BYTES:
        start += -start % LANDING_BYTES
    end = start + nbytes + -nbytes % GRAIN
    if end - device.landing_released > LANDING_BYTES:
        return 0
    device.landing_end = end
    move_bytes(device.landing + start % LANDING_BYTES, payload, nbytes)
    return device.landing + start % LANDING_BYTES


@compiled
def _has_passed(device: CudaDevice, event: int) -> bool:
    status = invoke(device.cuEventQuery, event) & 0xFFFFFFFF
    return status != NOT_READY and _check(device, status)


@compiled
def _check(device: CudaDevice, result: int) -> bool:
    status = result & 0xFFFFFFFF  # a CUresult has 32 bits
    if status and not device.error:
        device.error = status
    return not device.error
