"""Keeps several jobs alive at once, asleep but for the one whose turn it is to be timed.

The machine's speed drifts, so only contenders that take turns can be compared.
"""

import json
import socket
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

#: Open MPI's launcher hangs now and then, so a job gets several attempts.
START_SECONDS, ATTEMPTS = 40, 3
CASE_SECONDS = 300


@contextmanager
def job(start, ranks):
    """Gives `seconds(contender, case)`, of the slowest rank.

    `start(path)` is a context in which that many ranks run `timing.serve(path, ...)`.
    """
    with ExitStack() as stack:
        for attempts_left in reversed(range(ATTEMPTS)):
            try:
                lines = stack.enter_context(_lines_to_ranks(start, ranks))
                break
            except TimeoutError:
                if not attempts_left:
                    raise

        def seconds(contender, case):
            for line in lines:
                print(json.dumps([contender, case]), file=line, flush=True)
            return max(float(line.readline()) for line in lines)

        yield seconds


@contextmanager
def _lines_to_ranks(start, ranks):
    with ExitStack() as stack:
        path = str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "turns"))
        listener = stack.enter_context(socket.create_server(path, family=socket.AF_UNIX))
        listener.settimeout(START_SECONDS)
        stack.enter_context(start(path))
        lines = []
        for _ in range(ranks):
            with listener.accept()[0] as connection:
                connection.settimeout(CASE_SECONDS)
                lines.append(stack.enter_context(connection.makefile("rw")))
        yield lines
