"""Turns a call's arrays into an operation on one stream, and runs or starts it."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from bpcm.arguments import checked_residual, require_alike, require_writable
from bpcm.buffers import Buffer, as_buffer, region_of
from bpcm.cuda.gpu import Event
from bpcm.engine.layout import Call, Manner, Stream
from bpcm.engine.work import Work
from bpcm.job.group import Group, Request
from bpcm.job.ordering import Access
from bpcm.job.tuner import Tuner
from bpcm.kernels.dtypes import DTYPES
from bpcm.regions import Region

#: As `async_op`, it promises a call of `tuner.end_step()`, so that the operation can be tuned.
IN_STEP: Any = Manner.IN_STEP
#: As `async_op`, it promises a wait at once, so the progress thread need not be woken.
WAITED_FOR: Any = Manner.BLOCKING
_ASYNCHRONOUS = Manner.ASYNCHRONOUS


class Submitter:
    def __init__(
        self, group: Group, stream: Stream, label: Hashable = None, behind: Hashable = None
    ) -> None:
        """Its operations with one tag keep their order, and keep `behind` that queue's too."""
        self.stream, self._group, self._job = stream, group, group.job
        self._label, self._behind = label or stream, behind
        self._runner, self._likeness = group.job.runner, group.job.runner.likeness
        self._ordering, self._pending = group.job.ordering, group.job.ordering.pending
        self._repeats = group.repeats

    def in_place(
        self,
        name: str,
        x: Any,
        op: str,
        root: int,
        writes: bool,
        async_op: bool,
        tag: int = 0,
        after: Sequence[Work] = (),
    ) -> Any:
        repeat = name, op, root, self._likeness(x, None)
        if not (async_op or self._pending) and (known := self._repeats.get(repeat)):
            self._runner.run(self.stream, known[0], x, x, 0, x, tag)
            return None
        self._job.require_open()
        _, nbytes, dtype, writable, _, _, gpu = buffer = as_buffer(x)
        if writes and not writable:
            require_writable(name, writable)
        call = self._group.call(name, nbytes, dtype, op, root, gpu and gpu[0])
        if repeat[3] and not (async_op or call.request):
            self._group.remember(repeat, call, x)
        return self._submit(call, buffer, buffer, writes, async_op, tag, after)

    def coded_allreduce(
        self, x: Any, op: str, codec: str | None, residual: Any, async_op: bool
    ) -> Any:
        self._job.require_open()
        _, nbytes, dtype, writable, _, _, gpu = target = as_buffer(x)
        require_writable("allreduce", writable)
        source = target if residual is None else checked_residual(residual, target)
        call = self._group.call(
            "allreduce", nbytes, dtype, op, 0, gpu and gpu[0], codec, source is not target
        )
        # Where the codec is not used, the input must be the array itself.
        return self._submit(
            call, source if call.coding.feeds_back else target, target, True, async_op
        )

    def exchange(self, name: str, out: Any, x: Any, op: str, root: int, async_op: bool) -> Any:
        repeat = name, op, root, self._likeness(out, x)
        if not (async_op or self._pending) and (known := self._repeats.get(repeat)):
            self._runner.run(self.stream, known[0], x, out, 0, (x, out), 0)
            return None
        self._job.require_open()
        inputs, outputs = self._group.blocks_of(name, root)
        source = as_buffer(x if inputs else out)
        target = as_buffer(out) if inputs and outputs else source
        input, input_bytes, dtype, _, _, _, source_gpu = source
        output, output_bytes, output_dtype, writable, _, temporary, gpu = target
        block = input_bytes // inputs if inputs else output_bytes
        if inputs and outputs:
            fits = block * inputs == input_bytes and block * outputs == output_bytes
            is_whole = dtype == output_dtype and not block % DTYPES[dtype].itemsize
            if not (fits and is_whole) or gpu or source_gpu:
                require_alike(name, source, target, inputs, outputs)
            overlap = input < output + output_bytes and output < input + input_bytes
            is_own_block = name.endswith("gather") and input == output + self._group.rank * block
            if overlap and not is_own_block:
                _, _, _, writable, _, temporary, gpu = target = as_buffer(out, copied=True)
        if outputs and not writable:
            require_writable(name, writable)
        call = self._group.call(name, block, dtype, op, root, gpu and gpu[0])
        if repeat[3] and not (async_op or temporary or call.request):
            self._group.remember(repeat, call, out, x)
        return self._submit(call, source, target, outputs > 0, async_op)

    def _submit(
        self,
        call: Call,
        source: Buffer,
        target: Buffer,
        writes: bool,
        async_op: bool,
        tag: int = 0,
        after: Sequence[Work] = (),
    ) -> Work | None:
        if request := call.request:
            call = self.tuner.call_for(request)
        if async_op or self._pending:
            # The garbage collector soon stops looking at tuples, which helps when many are pending.
            reads: tuple[Region, ...] = (region_of(source),)
            written: tuple[Region, ...] = (
                (region_of(target),) if writes and source is not target else ()
            )
            if writes and (source is target or call.coding.feeds_back):
                reads, written = (), reads + written
            behind = ((self._behind, tag),) if self._behind else ()
            access = Access(reads, written, (self.stream, tag), self._label, behind)
            if async_op:
                what = call, source, target, writes, async_op, tag, request
                return self._ordering.start(access, lambda: self.launch(*what), after)
            self._ordering.wait_for_turn(access, after)
        event = (source[5] or target[5] or target[6]) and self._make_ready(call, source, target)
        handle, keep = event.handle if event else 0, (source, target, event)
        timing = self._runner.run(self.stream, call, source[0], target[0], handle, keep, tag)
        if writes and target[5]:
            target[5].write_back()
        if request and timing:
            self.tuner.note([(request, timing)], Manner.BLOCKING)
        return None

    def launch(
        self,
        call: Call,
        source: Buffer,
        target: Buffer,
        writes: bool,
        async_op: bool,
        tag: int,
        request: Request | None = None,
        transfer: int = 0,
    ) -> Work:
        """Give an asynchronous operation to the engine, whose turn has come."""
        event = (source[5] or target[5] or target[6]) and self._make_ready(call, source, target)
        is_promised = async_op is WAITED_FOR or (async_op is IN_STEP and request)
        manner: Any = async_op if is_promised else _ASYNCHRONOUS
        handle, keep = event.handle if event else 0, (source, target, event)
        work = self._runner.start(
            self.stream, call, source[0], target[0], handle, keep, tag, manner, transfer
        )
        if request and manner is IN_STEP:
            self.tuner.in_step.append((request, work))
        if writes and target[5]:
            return self._ordering.finish_with(work, target[5].write_back)
        return work

    def _make_ready(self, call: Call, source: Buffer, target: Buffer) -> Event | None:
        """Fill the temporaries. On a GPU, gives the event after which the arrays are ready."""
        if source[5]:
            source[5].fill()
        if target[5] and target is not source and call.coding.feeds_back:
            target[5].fill()
        return self._group.devices.event(target[6][1]) if target[6] else None

    @functools.cached_property
    def tuner(self) -> Tuner:
        return self._job.tuners.get(self.stream.id) or Tuner(self._group, self.stream)
