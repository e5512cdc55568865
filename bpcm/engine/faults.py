"""Records the first reason why a world cannot go on. The next sweep fails all its operations."""

from bpcm.engine.schedule import NONE
from bpcm.engine.state import Cause, EngineState, WorldState
from bpcm_transport.lane import HEADER_BYTES, ReceiveDescriptor
from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import compare_and_swap, move_bytes
from bpcm_transport.native.system import free

_RESERVE = EngineState.FIELDS["reserve"].offset


@compiled
def fail(world: WorldState, cause: int, peer: int) -> None:
    if not world.fault.cause:
        world.fault.peer, world.fault.cause = peer, cause
        world.engine.worlds_changed = True


@compiled
def fail_mismatch(world: WorldState, message: ReceiveDescriptor) -> None:
    """The message shows that its sender has called another operation than this rank."""
    if not world.fault.cause:
        move_bytes(world.fault.theirs.address, message.header, HEADER_BYTES)
    fail(world, Cause.MISMATCH, message.source)


@compiled
def fail_out_of_memory(world: WorldState) -> None:
    free_reserve(world.engine)
    fail(world, Cause.MEMORY, NONE)


@compiled
def free_reserve(engine: EngineState) -> None:
    """Leave Python memory to report a failure. Any thread may call this, and only one frees it."""
    reserve = engine.reserve
    if compare_and_swap(engine.address + _RESERVE, reserve, 0):
        free(reserve)
