"""Keeps machine code between runs, in the user's cache folder.

Numba's own cache notices changes only in a function's own file, and trusts what it reads. Here an
entry is one file, named after its `cache_key`. It opens with a checksum, which is verified before
anything is unpickled, and it appears by a rename. So readers need no lock, and a damaged entry is
simply a missing one. No failure of the cache is an error.

On a miss, one process takes the entry's lock and compiles, while the others wait for the file. The
holder touches the lock as a heartbeat; when that stops, the others compile for themselves.
"""

import fcntl
import hashlib
import logging
import os
import pickle
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps

from bpcm_transport.native.cache_key import cache_key

HEARTBEAT_SECONDS = 0.25
#: The lock's holder is considered stopped after this long without a heartbeat.
PATIENCE_SECONDS = 5.0
_POLL_SECONDS = 0.01
_CHECKSUM_BYTES = hashlib.sha256().digest_size

#: Folders that this process has failed to write to. It warns once, and waits for no lock there.
_unwritable: set[Path] = set()


@contextmanager
def cache_entry(function: Callable[..., Any], kind: str) -> Iterator["Entry"]:
    """The cache for Numba to use while it compiles `function` in this block."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("BPCM_CACHE_DIR") or Path(home, "bpcm"))
    key = cache_key(function, kind)
    entry = Entry(folder / f"{function.__qualname__[-100:]}-{key.hex()[:32]}", key)
    with ExitStack() as held:
        if not entry.read() and folder not in _unwritable:
            with suppress(OSError):  # the folder is read-only, or its file system has no locks
                folder.mkdir(parents=True, exist_ok=True)
                _lock_or_wait(Path(f"{entry.path}.lock"), held)
            entry.read()
        yield entry


class Entry(NullCache):  # type: ignore[misc]
    def __init__(self, path: Path, key: bytes) -> None:
        self.path, self._key, self._payload = path, key, b""

    def read(self) -> bool:
        with suppress(OSError):
            data = self.path.read_bytes()
            checksum, payload = data[:_CHECKSUM_BYTES], data[_CHECKSUM_BYTES:]
            if checksum == self._checksum(payload):
                self._payload = payload
        return bool(self._payload)

    def load_overload(self, _: Any, target_context: Any) -> Any:
        payload, self._payload = self._payload, b""
        if not payload:
            return None
        target_context.refresh()
        return CompileResult._rebuild(target_context, *pickle.loads(payload))

    def save_overload(self, _: Any, result: Any) -> None:
        if result.library.has_dynamic_globals:  # the code holds addresses of this process
            return
        payload = dumps(result._reduce())
        temporary = Path(f"{self.path}.{secrets.token_hex(8)}.tmp")
        try:
            temporary.write_bytes(self._checksum(payload) + payload)
            temporary.replace(self.path)
        except OSError as error:
            if self.path.parent not in _unwritable:
                _unwritable.add(self.path.parent)
                logging.getLogger("bpcm").warning(
                    "compiling anew at every start, because %s cannot be written to: %s. "
                    "Set BPCM_CACHE_DIR to a writable folder.",
                    self.path.parent,
                    error.strerror,
                )
        finally:
            with suppress(OSError):
                temporary.unlink()

    def _checksum(self, payload: bytes) -> bytes:
        """It covers the key, so that another entry's file under this name is refused too."""
        return hashlib.sha256(self._key + payload).digest()


def _lock_or_wait(path: Path, held: ExitStack) -> None:
    """Takes the lock for as long as `held` lasts, or waits for its holder to finish or stop.

    A process that has waited does not keep the lock. If the holder could not write the entry, the
    others would otherwise compile one after another.
    """
    lock = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    held.callback(os.close, lock)
    if _try_lock(lock, fcntl.LOCK_EX):
        held.enter_context(_holding(path, lock))
        return
    # Count polls, not seconds, so that a stop of the whole job does not use up the timeout.
    last_beat, silent_polls = 0, 0
    while silent_polls < PATIENCE_SECONDS / _POLL_SECONDS:
        time.sleep(_POLL_SECONDS)
        if _try_lock(lock, fcntl.LOCK_SH):
            fcntl.flock(lock, fcntl.LOCK_UN)
            return
        beat = os.fstat(lock).st_mtime_ns
        last_beat, silent_polls = beat, silent_polls + 1 if beat == last_beat else 0


def _try_lock(lock: int, how: int) -> bool:
    try:
        fcntl.flock(lock, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _holding(path: Path, lock: int) -> Iterator[None]:
    def beat() -> None:
        with suppress(OSError):  # the others then compile for themselves
            while not done.wait(HEARTBEAT_SECONDS):
                os.utime(lock)

    done = threading.Event()
    heartbeat = threading.Thread(target=beat, name="bpcm-compile-heartbeat", daemon=True)
    heartbeat.start()
    try:
        yield
    finally:
        done.set()
        heartbeat.join()
        with suppress(OSError):
            path.unlink()
        # Closing would not release it while a forked child has a copy of the descriptor.
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_UN)
