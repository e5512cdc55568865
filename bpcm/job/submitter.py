"""Turns a call's arrays into an operation on one stream, and runs or starts it."""

import functools
from collections.abc import Callable
from typing import Any

from bpcm.arguments import checked_residual, require_alike, require_writable
from bpcm.buffers import OnGpu, as_buffer
from bpcm.engine.layout import Call, Manner, Stream
from bpcm.engine.work import Work
from bpcm.job.group import Group
from bpcm.job.tuner import Tuner
from bpcm.kernels.dtypes import DTYPES

#: As `async_op`, it promises a call of `tuner.end_step()`, so that the operation can be tuned.
IN_STEP: Any = Manner.IN_STEP
#: As `async_op`, it promises a wait at once, so the progress thread need not be woken.
WAITED_FOR: Any = Manner.BLOCKING


class Submitter:
    def __init__(self, group: Group, stream: Stream, timeout: float | None) -> None:
        self.stream, self._group, self._timeout = stream, group, timeout
        self._runner, self._likeness = group.job.runner, group.job.runner.likeness

    def in_place(self, name: str, x: Any, op: str, root: int, writes: bool, async_op: bool) -> Any:
        repeat = name, op, root, self._likeness(x, None)
        if not async_op and (known := self._group.repeats.get(repeat)):
            self._runner.run(self.stream, known[0], x, x, 0, x)
            return None
        address, nbytes, dtype, writable, owner, write_back, gpu = as_buffer(x)
        if writes and not writable:
            require_writable(name, writable)
        call = self._group.call(name, nbytes, dtype, op, root, gpu and gpu[0])
        if repeat[3] and not (async_op or call.request):
            self._group.remember(repeat, call, x)
        return self._submit(
            call, address, address, owner, write_back if writes else None, gpu, async_op
        )

    def coded_allreduce(
        self, x: Any, op: str, codec: str | None, residual: Any, async_op: bool
    ) -> Any:
        address, nbytes, dtype, writable, _, write_back, gpu = target = as_buffer(x)
        require_writable("allreduce", writable)
        source = target if residual is None else checked_residual(residual, target)
        call = self._group.call(
            "allreduce", nbytes, dtype, op, 0, gpu and gpu[0], codec, source is not target
        )
        # Where the codec is not used, the input must be the array itself.
        input = source[0] if call.coding.feeds_back else address
        return self._submit(call, input, address, (source, target), write_back, gpu, async_op)

    def exchange(self, name: str, out: Any, x: Any, op: str, root: int, async_op: bool) -> Any:
        repeat = name, op, root, self._likeness(out, x)
        if not async_op and (known := self._group.repeats.get(repeat)):
            self._runner.run(self.stream, known[0], x, out, 0, (x, out))
            return None
        inputs, outputs = self._group.blocks_of(name, root)
        source = as_buffer(x if inputs else out)
        target = as_buffer(out) if outputs else source
        input, input_bytes, dtype, _, _, _, source_gpu = source
        output, output_bytes, output_dtype, writable, _, write_back, gpu = target
        block = input_bytes // inputs if inputs else output_bytes
        if inputs and outputs:
            fits = block * inputs == input_bytes and block * outputs == output_bytes
            is_whole = dtype == output_dtype and not block % DTYPES[dtype].itemsize
            if not (fits and is_whole) or gpu or source_gpu:
                require_alike(name, source, target, inputs, outputs)
            overlap = input < output + output_bytes and output < input + input_bytes
            is_own_block = name.endswith("gather") and input == output + self._group.rank * block
            if overlap and not is_own_block:
                output, _, _, writable, _, write_back, gpu = target = as_buffer(out, copied=True)
        if outputs and not writable:
            require_writable(name, writable)
        call = self._group.call(name, block, dtype, op, root, gpu and gpu[0])
        if repeat[3] and not (async_op or write_back or call.request):
            self._group.remember(repeat, call, out, x)
        finish = write_back if outputs else None
        return self._submit(call, input, output, (source, target), finish, gpu, async_op)

    def _submit(
        self,
        call: Call,
        input: int,
        output: int,
        keep: object,
        finish: Callable[[], None] | None,
        gpu: OnGpu | None,
        async_op: bool,
    ) -> Work | None:
        if request := call.request:
            call = self.tuner.call_for(request)
        event = self._group.devices.event(gpu[1]) if gpu else None
        what = self.stream, call, input, output, event.handle if event else 0, (keep, event)
        if async_op is IN_STEP and request:
            work = self._runner.start(*what, finish, Manner.IN_STEP)
            self.tuner.in_step.append((request, work))
            return work
        if async_op:
            manner = Manner.BLOCKING if async_op is WAITED_FOR else Manner.ASYNCHRONOUS
            return self._runner.start(*what, finish, manner)
        timing = self._runner.run(*what)
        if finish:
            finish()
        if request and timing:
            self.tuner.note([(request, timing)], Manner.BLOCKING)
        return None

    @functools.cached_property
    def tuner(self) -> Tuner:
        tuners, identity = self._group.job.tuners, self.stream.id
        if identity not in tuners:
            tuners[identity] = Tuner(self._group, identity, self._timeout)
        return tuners[identity]
