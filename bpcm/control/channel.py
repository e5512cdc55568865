"""Meets the other ranks, and runs the control channel on a thread of its own."""

import asyncio
import ipaddress
import os
import secrets
import socket
import threading
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

import zmq.asyncio

from bpcm.addresses import listening_address, local_address_towards
from bpcm.config import Config
from bpcm.control import protocol
from bpcm.control.coordinator import Coordinator
from bpcm.control.member import Member, Watched
from bpcm.control.rendezvous import Rendezvous
from bpcm.errors import BpcmError, ConfigError, StartupError

T = TypeVar("T")

#: How long a rank that cannot start stays, to tell the others why.
EXCUSE_SECONDS = 2.0


def this_machine() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"


def _hello(
    rendezvous: Rendezvous, node: str | None, settings: dict[str, str], seconds: float
) -> protocol.Hello:
    machine = this_machine()
    return protocol.Hello(
        protocol.VERSION,
        rendezvous.rank,
        rendezvous.size,
        node or socket.gethostname(),
        machine,
        node or machine,
        settings,
        seconds,
    )


def send_excuse(rendezvous: Rendezvous, error: BpcmError) -> None:
    """Spare the other ranks their wait for this one."""
    hello = _hello(rendezvous, None, {}, EXCUSE_SECONDS)
    hello.problem = problem = protocol.ErrorReport.of(error)
    problem.text = f"rank {hello.rank} on {hello.host} cannot start: {problem.text}"
    rendezvous.meet(hello, lambda _: problem)


class Channel:
    member: Member

    def __init__(self, crashed: Callable[[str, BaseException], None]) -> None:
        """`crashed` is told of each exception that ends a task or a callback."""
        self._crashed = crashed
        self._tasks: set[asyncio.Task[None]] = set()
        self.context = zmq.asyncio.Context()
        self._coordinator: Coordinator | None = None
        #: Descriptors of connections that others have made in this context.
        self.other_connections: list[int] = []
        self._loop = asyncio.new_event_loop()
        self._loop.set_exception_handler(self._handle_exception)
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="bpcm-control", daemon=True
        )
        self._thread.start()

    def meet(
        self, rendezvous: Rendezvous, config: Config, settings: dict[str, str], watched: Watched
    ) -> protocol.JobInfo:
        hello = _hello(rendezvous, config.node, settings, config.startup_timeout)
        job = rendezvous.meet(hello, lambda hellos: self.run(self._decide(hellos, rendezvous.host)))
        if isinstance(job, protocol.ErrorReport):
            raise job.exception()
        self.run(self._start(rendezvous.rank, job, config, watched))
        return job

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run something on the control thread, and wait for it."""
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def call(self, function: Callable[[], None]) -> None:
        """The same for a plain function. The control thread itself may call this."""

        async def call() -> None:
            function()

        function() if threading.current_thread() is self._thread else self.run(call())

    def supervise(self, what: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """On the control thread: start a task that fails the job if it raises."""

        def ended(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and (error := task.exception()):
                self._crash(what, error)

        self._tasks.add(task := self._loop.create_task(work))
        task.add_done_callback(ended)
        return task

    def _handle_exception(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if "exception" in context and "handle" in context:
            self._crash("the control channel", context["exception"])
        else:
            loop.default_exception_handler(context)

    def _crash(self, what: str, error: BaseException) -> None:
        self._crashed(what, error)
        # What has ended may be the task that would pass the verdict on.
        if self._coordinator and self.member.failure:
            self._coordinator.pronounce(self.member.failure)

    def close(self, goodbye: protocol.Goodbye) -> None:
        self.run(self._stop(goodbye))
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        self.context.term()

    def disown(self) -> None:
        """In a forked child, whose copies of the connections would hide the parent's death."""
        coordinator = self._coordinator
        accepted = (*coordinator.connections, *coordinator.listeners) if coordinator else ()
        with open(os.devnull) as nothing:
            for descriptor in (*self.member.connections, *accepted, *self.other_connections):
                os.dup2(nothing.fileno(), descriptor, inheritable=False)

    async def _decide(
        self, hellos: list[protocol.Hello], host: str
    ) -> protocol.JobInfo | protocol.ErrorReport:
        if failure := next(filter(None, (_objection(h, hellos[0]) for h in hellos)), None):
            return failure
        listen = known_as = "127.0.0.1"
        if len({hello.machine for hello in hellos}) > 1:
            listen = known_as = local_address_towards(host)
            if ipaddress.ip_address(listen).is_loopback:
                known_as = socket.gethostname() if listening_address(host) != "*" else host
                listen = listening_address(known_as)
        self._coordinator = Coordinator(self.context, listen, self.supervise)
        hosts = {hello.node: hello.host for hello in hellos}
        numbers = {node: number for number, node in enumerate(hosts)}
        return protocol.JobInfo(
            job=secrets.token_hex(8),
            secret=secrets.token_bytes(16),
            coordinator_host=known_as,
            coordinator_port=self._coordinator.port,
            coordinator_key=self._coordinator.key,
            node_of=[numbers[hello.node] for hello in hellos],
            hosts=list(hosts.values()),
        )

    async def _start(
        self, rank: int, job: protocol.JobInfo, config: Config, watched: Watched
    ) -> None:
        self.member = Member(self.context, rank, job, config, watched)
        for task in self.member.tasks():
            self.supervise("the control channel", task)
        if self._coordinator:
            self.supervise("the coordinator", self._coordinator.serve(job, config.startup_timeout))

    async def _stop(self, goodbye: protocol.Goodbye) -> None:
        if hasattr(self, "member"):
            await self.member.leave(goodbye)
            if self._coordinator:
                await self._coordinator.leave()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for end in filter(None, (getattr(self, "member", None), self._coordinator)):
            end.close()


def _objection(hello: protocol.Hello, first: protocol.Hello) -> protocol.ErrorReport | None:
    if hello.problem:
        return hello.problem
    them, us = f"rank {hello.rank} on {hello.host}", f"rank 0 on {first.host}"
    if hello.version != first.version:
        return protocol.ErrorReport.of(
            StartupError(f"{them} and {us} run different versions of BPCM")
        )
    for key, ours in first.settings.items():
        if (theirs := hello.settings.get(key)) != ours:
            text = f"ranks must agree on {key}, but {them} has {theirs} and {us} has {ours}"
            return protocol.ErrorReport.of(ConfigError(text))
    return None
