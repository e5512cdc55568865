"""All of a process group but its operations: names, backends, timeouts, hooks, splits, its end."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist

from bpcm.communicator import Communicator
from bpcm.control.rendezvous import StoreRendezvous
from bpcm.engine.work import JointWork
from bpcm.errors import ArgumentError
from bpcm.startup import join
from bpcm.torch import internals, ordering, profiling
from bpcm.torch.observers import Hook, Hooks, observe
from bpcm.torch.overloads import tensors_in
from bpcm.torch.routing import route
from bpcm.torch.timeouts import UNSET, Timeouts, chosen_seconds, group_seconds
from bpcm.torch.work import TorchWork

DEVICES = ("cpu", "cuda")


class Setup(NamedTuple):
    store: Any
    timeout: timedelta
    #: The members' ranks in the default group. Empty if this is not a subgroup of that.
    global_ranks: Sequence[int]
    #: The device types that BPCM serves.
    devices: Sequence[str]
    #: torch's own process group, with the backends of the other device types.
    others: Any
    bound_device: torch.device | None


def start_job(store: Any, rank: int, size: int, timeout: timedelta) -> Communicator:
    seconds = chosen_seconds(timeout)
    rendezvous = StoreRendezvous(store, rank, size)
    return join(rendezvous, timeout=seconds, startup_timeout=seconds and max(seconds, 30))


@internals.untraced
@internals.with_other_names
class GroupBase(dist.ProcessGroup):
    def __init__(self, comm: Communicator, setup: Setup) -> None:
        super().__init__(comm.rank, comm.size)  # type: ignore[call-arg]
        self.comm, self._setup, self._others = comm, setup, setup.others
        self._timeouts = Timeouts(comm, setup.timeout)
        self._name = self._description = ""
        self._calls = 0
        self._splits: Counter[tuple[int, ...]] = Counter()
        self._hooks: Hooks = {}
        self._coalesced: list[TorchWork] | None = None
        self.bound_device_id = setup.bound_device
        self._backends = internals.backends_of(self._others) if self._others else {}
        # C++ code learns from a group's backends which devices it serves. Ours must do no work.
        self._stand_in = internals.refusing_backend(comm.rank, comm.size)
        internals.add_backends(self, self._backends | dict.fromkeys(setup.devices, self._stand_in))
        present = DEVICES if torch.cuda.is_available() else ("cpu",)
        if self._others or not set(present) <= set(setup.devices):
            route(self, setup.devices, self._others)

    def begin(self, operation: str, opts: Any, outputs: Any, inputs: Any) -> TorchWork:
        """Every operation calls this first, and `started` last. A message has no `opts`."""
        call = TorchWork()
        call.comm, call.operation, call.timeout = self.comm, operation, self._timeouts.default
        if opts is None:
            call.later = True
        else:
            if ordering.pending:
                ordering.wait(self.comm)
            call.later = opts.asyncOp
            if opts.timeout != UNSET:
                call.later, call.timeout = True, opts.timeout
                call.when_started(self._limit)
        call.number = self._calls = self._calls + 1
        if self._hooks:
            observe(call, self._hooks, opts, outputs, inputs)
        if internals.is_profiling():
            self._profile(call)
        return call

    def started(self, call: TorchWork) -> TorchWork:
        while call.actions:
            action, *call.actions = call.actions
            action(call)
        if self._coalesced is not None:
            self._coalesced.append(call)
        if call.work and internals.graphs_may_wait():
            call.let_graphs_wait()
        return call

    def start_coalescing(self, device_type: torch.device | None = None) -> None:
        """The operations still start at once, as none of them holds up a later one's peer."""
        self._coalesced = []

    def end_coalescing(self, device_type: torch.device | None = None) -> TorchWork:
        calls, self._coalesced = self._coalesced, None
        if calls is None:
            raise ArgumentError("coalescing was not started")
        joint = TorchWork()
        joint.comm, joint.operation, joint.number = self.comm, "end_coalescing", self._calls
        joint.timeout, joint.tensors = (
            self._timeouts.default,
            tensors_in([c.tensors for c in calls]),
        )
        joint.work = JointWork([call.work for call in calls if call.work])
        return joint

    def register_pre_hook(self, hook_id: int, hook: Hook) -> None:
        self._hooks["pre", hook_id] = hook
        if self._others:
            self._others.register_pre_hook(hook_id, hook)

    def unregister_pre_hook(self, hook_id: int) -> None:
        self._hooks.pop(("pre", hook_id), None)
        if self._others:
            self._others.unregister_pre_hook(hook_id)

    def register_post_hook(self, hook_id: int, hook: Hook) -> None:
        self._hooks["post", hook_id] = hook
        if self._others:
            self._others.register_post_hook(hook_id, hook)

    def unregister_post_hook(self, hook_id: int) -> None:
        self._hooks.pop(("post", hook_id), None)
        if self._others:
            self._others.unregister_post_hook(hook_id)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Sequence[torch.device] | None = None,
    ) -> Self | None:
        members = tuple(ranks if torch.__version__ >= "2.14" else sorted(ranks))  # as torch's own
        timeout = timeout or self._timeouts.default
        name = group_name or f"{self._name}:split:{list(members)}"
        kept = [device.type for device in device_types or ()] or [*DEVICES, *self._backends]
        others = None
        if any(device in kept for device in self._backends):
            theirs = None if isinstance(opts, SimpleNamespace) else opts
            others = self._others.split_group(members, timeout, theirs, name, group_desc)
        if self.comm.rank not in members:
            return None
        self._splits[members] += 1  # so that splits of one name are independent
        unique = f"{name}/{self._splits[members]}"
        known = self._setup.global_ranks or range(self.comm.size)
        setup = self._setup._replace(
            store=dist.PrefixStore(f"{unique}/", self._setup.store),
            timeout=timeout,
            global_ranks=[known[rank] for rank in members],
            devices=[device for device in self._setup.devices if device in kept],
            others=others,
        )
        comm = self.comm.subgroup(members, unique, group_seconds(timeout), once=True)
        description = group_desc or f"{self._description}:split:{self._splits.total() - 1}"
        return self._derived(comm, setup, name, description)

    def merge_remote_group(
        self,
        store: Any,
        size: int,
        timeout: timedelta = dist.default_pg_timeout,
        group_name: str | None = None,
        group_desc: str | None = None,
    ) -> Self:
        """A new job of all who call this with the store. Ranks go by the order of arrival."""
        others = self._others and self._others.merge_remote_group(store, size, timeout)
        rank = others.rank() if others else store.add("mergeGroupRank", 1) - 1
        setup = self._setup._replace(store=store, timeout=timeout, global_ranks=[], others=others)
        names = group_name or f"{self._name}:merge", group_desc or f"{self._description}:merge"
        return self._derived(start_job(store, rank, size, timeout), setup, *names)

    def shutdown(self) -> None:
        with ExitStack() as afterwards:
            if self._others:
                afterwards.callback(self._others.shutdown)
            ordering.wait(self.comm)  # callbacks may have collectives yet to start
            self.comm.close()

    def abort(self) -> None:
        self.comm.abort()
        if self._others:
            self._others.abort()

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeouts.set_default(timeout)
        if self._others:
            self._others.set_timeout(timeout)

    def sequence_number(self) -> int:
        return self._calls

    def accept_setting(self) -> None:
        """torch asks for sequence numbers and for timing. Neither has to be turned on here."""

    def get_backend(self, device: torch.device) -> Any:
        if device.type in self._setup.devices:
            return Backend(self, self._stand_in, device)
        if device.type not in self._backends:
            raise ArgumentError(f"No backend type associated with device type {device.type}")
        return self._backends[device.type]

    @property
    def options(self) -> SimpleNamespace:
        ranks = self._setup.global_ranks
        return internals.backend_options(self._name, self._timeouts.default, ranks)

    def get_group_store(self) -> Any:
        return self._setup.store

    def getBackendName(self) -> str:
        return "bpcm"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name
        if self._others:
            internals.set_group_name(self._others, name)

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        if self._others:
            internals.set_group_description(self._others, description)

    def _limit(self, call: TorchWork) -> None:
        self._timeouts.limit(call.work, call.timeout)

    def _profile(self, call: TorchWork) -> None:
        end_with = profiling.begin(call.operation)
        call.when_started(lambda started: setattr(started, "work", end_with(started.work)))

    def _derived(self, comm: Communicator, setup: Setup, name: str, description: str) -> Self:
        group = type(self)(comm, setup)
        group.setGroupName(name)
        group.setGroupDesc(description)
        return group


class Backend:
    """What a group gives out as a device's backend. It passes everything on to the group."""

    supports_coalescing = False

    def __init__(self, group: GroupBase, stand_in: Any, device: torch.device) -> None:
        self._group, self._stand_in = group, stand_in
        # `dist.split_group` asks with a device type. torch asks with a device's index before it
        # lets NCCL split a new group off this one, which NCCL cannot do.
        self.supports_splitting = device.index is None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._group if hasattr(self._group, name) else self._stand_in, name)
