"""What the engine needs of a GPU. `bpcm.cuda.commands` provides it.

A peer or a NIC is never given the program's own GPU memory, because some of torch's allocations
cannot be shared. Data is staged through slabs, which need to be registered only once.
"""

from bpcm_transport.lane import Transport
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.structs import Array, Atomic, Inline, Struct

SLAB_PAGE = 64 * 1024
COMMANDS_IN_FLIGHT = 128
#: What `allocate` returns for 0 bytes. It is not 0, which would mean failure.
EMPTY_ALLOCATION = -1


class Slab(Struct):
    """Memory that operations allocate from, in whole pages."""

    start: int
    pages: int
    #: For each page that starts an allocation, its length in pages. Otherwise 0.
    allocated: Array[int]


class SlabRange(Struct):
    offset: int
    nbytes: int


class Device(Transport):
    """Commands run in order, some time after they are issued. They are numbered from 1."""

    #: callback (device, kernel or 0 to copy, out, left, right, nbytes, contributions in left,
    #: contributions in right, ranks, the ReceiveDescriptor whose payload is `right` or null)
    #: -> the command's number, or 0 if there is no room for it now.
    command: int
    issued: int
    completed: int
    #: callback (device, event) -> whether all that was queued before the event has run.
    has_passed: int
    #: callback (device, whether to push or pop): makes its context the thread's current one.
    enter: int
    error: Atomic
    slab: Inline[Slab]
    pinned: Inline[Slab]
    #: An operation found no slab memory in this sweep. Younger ones must then not take any, or the
    #: older one could starve.
    is_exhausted: int


@compiled
def allocate(slab: Slab, nbytes: int) -> int:
    """Returns the address of the first gap that fits, or 0."""
    if not nbytes:
        return EMPTY_ALLOCATION
    wanted, first, page = (nbytes + SLAB_PAGE - 1) // SLAB_PAGE, 0, 0
    while page < slab.pages:
        if slab.allocated[page]:
            first = page = page + slab.allocated[page]
        elif page - first + 1 == wanted:
            slab.allocated[first] = wanted
            return slab.start + first * SLAB_PAGE
        else:
            page += 1
    return 0


@compiled
def deallocate(slab: Slab, address: int) -> None:
    if address > 0:
        slab.allocated[(address - slab.start) // SLAB_PAGE] = 0
