"""Carries out one rank's part of a program, and explains a failure."""

import contextlib
import faulthandler
import os
import sys
import threading
import time
import traceback

import numpy as np

from bpcm import BpcmError
from tests.random_programs.program import Check, Sleep, Start, Wait, Write, describe, fill


class Rank:
    def __init__(self, rank, interface, program, replay):
        self._rank, self._interface, self._program, self._replay = rank, interface, program, replay
        actions = program.actions[rank]
        self._waited = {action.number for action in actions if isinstance(action, Wait)}
        #: By step number: the start, what each of its calls gave, and the callbacks that have run.
        self._started = {}
        #: The latest handles that were seen to be done without a call of `wait`.
        self._seen_done = []
        self._history, self._doing = [], "the start"

    def run(self, timeout):
        """Returns the number of checks. A failure ends the process, as its close might hang."""
        finished = threading.Event()
        with self._reporting(), self._interface.job(self._program, timeout):
            threading.Thread(target=self._watch, args=(finished, timeout + 5), daemon=True).start()
            self._perform(self._program.actions[self._rank])
            self._doing = "the close"
        finished.set()
        self._perform(self._program.after_close[self._rank])
        return sum(isinstance(action, Check) for action in self._history)

    def _perform(self, actions):
        for action in actions:
            self._doing = action
            with self._reporting():
                match action:
                    case Start():
                        self._start(action)
                    case Wait(number):
                        self._wait(*self._started[number])
                        del self._started[number]
                    case Check(view, expected):
                        self._check(view, expected)
                    case Write(view, seed):
                        fill(view.of(self._interface.pools), seed)
                    case Sleep(seconds):
                        time.sleep(seconds)
            self._history.append(action)

    def _start(self, start):
        step, async_op = start.step, start.mode != "blocking"
        if step.is_collective:
            handles = self._interface.collective(step, async_op)
        else:
            handles = self._post(start, async_op)
        if step.number in self._waited:  # otherwise only BPCM refers to the handles and arrays
            called = threading.Semaphore(0)
            for handle in handles if start.mode == "callback" else ():
                handle.add_done_callback(lambda _: called.release())
            self._started[step.number] = start, handles, called

    def _post(self, start, async_op):
        calls = [
            ("send", *each.ins[each.source], each.target, each.tag)
            if direction == "send"
            else ("recv", *each.outs[each.target], None if each.wildcard else each.source, each.tag)
            for each, direction in start.calls
        ]
        if start.batched and not any(each.wildcard for each, _ in start.calls):
            return self._interface.batch(start.step, calls)
        return [
            self._interface.message(start.step, *call, async_op or _cannot_block(*message))
            for call, message in zip(calls, start.calls, strict=True)
        ]

    def _wait(self, start, handles, called):
        running = [] if start.mode == "blocking" and start.step.is_collective else handles
        for handle in running:
            if start.mode == "callback":
                called.acquire()
            elif start.mode == "poll":
                while not handle.done():
                    time.sleep(0.0001)
            elif hasattr(handle, "wait"):  # a blocking message gave its result instead
                handle.wait()
        self._seen_done = handles if start.mode in ("poll", "callback") else []
        received = [
            (message, handle if isinstance(handle, int) else self._interface.sender(handle))
            for (message, direction), handle in zip(start.calls, handles, strict=False)
            if direction == "recv" and message.wildcard
        ]
        expected, senders = [m.source for m, _ in received], [sender for _, sender in received]
        order = sorted if start.step.form.name == "race" else list
        assert order(senders) == order(expected), f"the senders are {senders}, not {expected}"
        if senders != expected:  # move each message to where the reference has it
            arrays = [m.outs[m.target][0].of(self._interface.pools) for m, _ in received]
            by_sender = dict(zip(senders, map(np.copy, arrays), strict=True))
            for source, array in zip(expected, arrays, strict=True):
                array[:] = by_sender[source]

    def _check(self, view, expected):
        # A copy is quicker than a comparison, and keeps the evidence if the data comes late.
        found = view.of(self._interface.pools).copy()
        if len(wrong := np.flatnonzero(found != expected)):
            for handle in self._seen_done:
                handle.wait()  # one that failed is done too, and its error says more
            first = view.part(int(wrong[0]), 1)
            self._fail(
                f"{len(wrong)} of {view.count} elements are wrong. {first} is {found[wrong[0]]}, "
                f"not {expected[wrong[0]]}. The latest actions that bear on it:",
                *self._bearing_on(first)[-10:],
            )

    def _bearing_on(self, element):
        actions, numbers = [], set()
        for action in self._history:
            match action:
                case Start(step) if any(element.overlaps(v) for v, _ in step.uses(self._rank)):
                    numbers.add(step.number)
                    actions.append(action)
                case Wait(number) if number in numbers:
                    actions.append(action)
                case Write(view) if view.overlaps(element):
                    actions.append(action)
        # The wait that allowed the check may be for a barrier, or for other bytes.
        last = next(action for action in reversed(self._history) if isinstance(action, Wait))
        if last.number not in numbers:
            starts = (action for action in self._history if isinstance(action, Start))
            actions += [next(each for each in starts if each.step.number == last.number), last]
        return actions

    def _watch(self, finished, patience):
        """BPCM's own timeout does not cover polling or callbacks, and may itself be at fault."""
        seen, since = None, time.monotonic()
        while not finished.wait(1):
            if seen is not self._doing:
                seen, since = self._doing, time.monotonic()
            elif time.monotonic() - since > patience:
                faulthandler.dump_traceback()
                self._fail(f"It hangs: nothing has happened for {patience:.0f} s.")

    @contextlib.contextmanager
    def _reporting(self):
        try:
            yield
        except BpcmError as error:
            self._fail(f"{type(error).__name__}: {error}")
        except Exception:
            self._fail(traceback.format_exc())

    def _fail(self, reason, *actions):
        doing = describe(self._doing, self._rank) or self._doing
        if isinstance(self._doing, Wait):
            actions = [self._started[self._doing.number][0]]
        lines = [f"Seed {self._program.seed} failed on rank {self._rank}, at: {doing}", reason]
        lines += [f"    {describe(action, self._rank)}" for action in actions]
        print(*lines, f"Replay: {self._replay}", sep="\n", file=sys.stderr, flush=True)
        os._exit(1)


def _cannot_block(message, direction):
    """A send to the same rank comes before its receive, and may wait for it. And torch's
    blocking wildcard receive refuses a message from its own rank."""
    return message.source == message.target and (direction == "send" or message.wildcard)
