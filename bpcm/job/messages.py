"""A communicator's sends and receives. The engine matches them (`bpcm.engine.messages`)."""

import functools
from collections.abc import Callable
from typing import Any

from bpcm.arguments import require_writable
from bpcm.buffers import Buffer, as_buffer, region_of
from bpcm.engine.layout import Call, Role, Stream
from bpcm.engine.streams import Retention
from bpcm.engine.work import EngineWork, JointWork, Work
from bpcm.job.fingerprint import fingerprint
from bpcm.job.group import Group
from bpcm.job.ids import stream_id
from bpcm.job.ordering import Access
from bpcm.job.scope import Purpose, Scope
from bpcm.job.submitter import WAITED_FOR, Submitter


class Messages:
    def __init__(
        self, group: Group, context: int, timeout: float | None, purpose: Purpose = Purpose.MESSAGES
    ) -> None:
        """Only messages of one `context` match each other."""
        self._group, self._job, self._context = group, group.job, context
        self._timeout, self._purpose = timeout, purpose
        self._streams: list[Stream] = []
        self._named_receives: list[Stream] = []
        #: With a tag, the queue of wildcard receives.
        self._any = context, Role.PROBE
        #: By the peer's rank, and whether this rank receives.
        self._route = functools.lru_cache(None, typed=True)(self._open_route)

    def send(self, x: Any, target: int, tag: int, async_op: bool) -> Any:
        return self._route(target, False)[0].in_place("message", x, "sum", 0, False, async_op, tag)

    def receive(self, x: Any, source: int, tag: int, async_op: bool) -> Any:
        return self._route(source, True)[0].in_place("message", x, "sum", 0, True, async_op, tag)

    def receive_from_any(self, x: Any, tag: int, async_op: bool) -> Any:
        self._job.require_open()
        _, nbytes, dtype, writable, _, _, gpu = buffer = as_buffer(x)
        require_writable("recv", writable)
        if gpu:
            self._group.devices.gpu(gpu[0])  # a wrong one is refused before a message is taken
        runner, ordering = self._job.runner, self._job.ordering
        probe = self._wildcards, _probe(nbytes, dtype, bool(gpu)), 0, 0, 0, None, tag
        # It could take the message of any receive with its tag, so it overtakes none of them.
        named = [(stream, tag) for stream in self._named_receives]
        access = Access((), [region_of(buffer)], (self._any, tag), Role.RECEIVE, named)

        def launch() -> Work:
            probing = runner.start(*probe)
            return ordering.finish_with(probing, lambda: self._receive_probed(probing, buffer, tag))

        if async_op:
            return ordering.start(access, launch)
        ordering.wait_for_turn(access)
        runner.wait_as_blocking(probing := runner.start(*probe, WAITED_FOR), None)
        return runner.wait_as_blocking(
            self._receive_probed(probing, buffer, tag, WAITED_FOR), buffer
        )

    def set_timeout(self, seconds: float | None) -> None:
        self._timeout, scopes = seconds, self._job.health.scopes
        for stream in self._streams:
            scopes[stream] = scopes[stream]._replace(timeout=seconds)

    def prepare(self, buffer: Buffer, peer: int, receives: bool) -> Callable[..., Work]:
        """Gives `Submitter.launch`, to be called with its arguments from `async_op` on."""
        (route, pair), (_, nbytes, dtype, *_, gpu) = self._route(peer, receives), buffer
        call = pair.call("message", nbytes, dtype, "sum", 0, gpu and gpu[0])
        return functools.partial(route.launch, call, buffer, buffer, receives)

    def _receive_probed(
        self, probing: EngineWork, buffer: Buffer, tag: int, async_op: bool = True
    ) -> Work:
        transfer = probing.operation.transfer
        sender = self._group.ranks.index(transfer.peer.rank)
        work = self.prepare(buffer, sender, True)(async_op, tag, transfer=transfer.address)
        return JointWork([work], result=sender)

    def _open_route(self, rank: int, receives: bool) -> tuple[Submitter, Group]:
        job, role = self._job, "src" if receives else "dst"
        peer = self._group.ranks[self._group.checked_rank(rank, role)]
        job.require_running()
        job.connect([peer])
        ends = [peer, job.rank] if receives else [job.rank, peer]
        pair = Group(job, self._group.devices, ends, int(receives))
        stream = self._open_stream([peer], f"rank {ends[0]}", f"rank {ends[1]}", receives, peer)
        if receives:
            self._named_receives.append(stream)
            return Submitter(pair, stream, Role.RECEIVE, self._any), pair
        return Submitter(pair, stream), pair

    @functools.cached_property
    def _wildcards(self) -> Stream:
        me = self._job.rank
        senders = [rank for rank in self._group.ranks if rank != me] or [me]
        return self._open_stream(senders, "any rank", f"rank {me}", True, None)

    def _open_stream(
        self, peers: list[int], source: str, target: str, receives: bool, peer: int | None
    ) -> Stream:
        runner, identity = self._job.runner, stream_id(self._context, source, target, receives)
        other_end = 0 if peer is None else runner.peers[peer]
        stream = runner.streams.open(
            identity, 1, Retention.NOT, context=self._context, peer=other_end
        )
        label = f" from {source} to {target}"
        self._job.health.scopes[stream] = Scope(peers, label, self._timeout, self._purpose)
        self._streams.append(stream)
        return stream


@functools.lru_cache(256)
def _probe(nbytes: int, dtype: str, on_gpu: bool) -> Call:
    """Its signature serves only to name it in errors."""
    call = Call.new(role=Role.PROBE, slice_count=1, window=1)
    call.signature.fingerprint = fingerprint("message", dtype, "sum", 0, on_gpu, "probe")
    call.signature.nbytes = nbytes
    return call
