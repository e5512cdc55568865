"""Contains the failures of background work that a job can do without, such as its reports."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_logged: set[tuple[str, type[Exception]]] = set()


@contextmanager
def contained(what: str) -> Iterator[None]:
    """Each kind of failure is logged once, as the work may be tried again on every tick."""
    try:
        yield
    except Exception as error:
        if (what, type(error)) not in _logged:
            _logged.add((what, type(error)))
            logging.getLogger("bpcm").warning("%s failed; carrying on", what, exc_info=True)


def in_background(name: str, body: Callable[[], object]) -> threading.Thread:
    name = f"bpcm-{name}"
    thread = threading.Thread(None, contained(f"the thread {name}")(body), name, daemon=True)
    thread.start()
    return thread
