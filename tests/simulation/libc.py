"""The clock and the heap of the code under test.

The transport calls the C library by name. `interpose` binds those names to other functions in code
that is loaded afterwards. So a simulation runs the very machine code that a job runs, and a job
pays nothing for it. That cannot be undone, so it needs a process of its own.
"""

import ctypes

from llvmlite import binding, ir
from numba import types

from bpcm_transport.native.jit import callback, compiled
from bpcm_transport.native.primitives import I32, I64, external, primitive
from bpcm_transport.native.structs import Struct, size_of, view, words
from bpcm_transport.native.system import SECOND, Timespec, free, malloc
from tests.simulation.layout import Count, Trouble, Violation, World, count, demand, striking

POISON, LIVE = 0xDB, 0x5AFE_B10C
#: The world that is being simulated, as the C library's functions take no argument for it.
current_world = ctypes.c_int64()
_SYMBOL = "bpcm_simulated_world"

fill = external("memset")
differ = external("memcmp", I32)


class Block(Struct):
    """Precedes an allocation, which a second LIVE follows."""

    state: int
    nbytes: int


def interpose(addresses):
    for name, address in addresses.items():
        binding.add_symbol(name, address)


def install():
    """Call it once the simulator's own code is loaded, which must keep the real heap."""
    interpose({_SYMBOL: ctypes.addressof(current_world)})
    functions = {"clock_gettime": read_clock, "malloc": allocate, "free": release}
    interpose({name: callback(function) for name, function in functions.items()})


def _load_world(builder, *_):
    module = builder.module
    return builder.load(module.globals.get(_SYMBOL) or ir.GlobalVariable(module, I64, _SYMBOL))


_world = primitive(types.int64, _load_world)


@compiled
def clock_of(world, rank):
    return world.time + rank.clock_offset + world.time // rank.drift


def read_clock(_, address):
    world, clock = view(World, _world()), view(Timespec, address)
    time = clock_of(world, world.running)
    clock.seconds, clock.nanoseconds = time // SECOND, time % SECOND
    return 0


def allocate(nbytes):
    world = view(World, _world())
    if striking(world, Trouble.NO_MEMORY, world.running.bit, world.time):
        count(world, Count.FAILED_ALLOCATIONS, 1)
        return 0
    block = view(Block, malloc(2 * size_of(Block) + nbytes))
    start = block.address + size_of(Block)
    block.state, block.nbytes, words(start + nbytes)[0] = LIVE, nbytes, LIVE
    fill(start, POISON, nbytes)
    world.allocations += 1
    return start


def release(start):
    if start:
        world, block = view(World, _world()), view(Block, start - size_of(Block))
        is_whole = block.state == LIVE and words(start + block.nbytes)[0] == LIVE
        demand(world, is_whole, Violation.HEAP_CORRUPTED)
        if is_whole:
            fill(block.address, POISON, size_of(Block) + block.nbytes)
            free(block.address)
            world.allocations -= 1
    return 0
