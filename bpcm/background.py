"""Keeps a failure of optional background work, such as status reports, from failing the job."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_logged: set[tuple[str, type[Exception]]] = set()


@contextmanager
def log_failures(what: str) -> Iterator[None]:
    """Swallows exceptions. Each kind is logged only once, as the work may be retried often."""
    try:
        yield
    except Exception as error:
        if (what, type(error)) not in _logged:
            _logged.add((what, type(error)))
            logging.getLogger("bpcm").warning("%s failed; carrying on", what, exc_info=True)


def in_background(name: str, body: Callable[[], object]) -> threading.Thread:
    name = f"bpcm-{name}"
    thread = threading.Thread(None, log_failures(f"the thread {name}")(body), name, daemon=True)
    thread.start()
    return thread
