"""The tuning history: the best settings that earlier jobs found, kept in SQLite."""

import logging
import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

import msgspec

from bpcm.daemon.protocol import Tuning

T = TypeVar("T")

VERSION = 1
#: The limit for each user. The oldest rows are deleted first.
MOST_ROWS = 2000
_SCHEMA = f"""
BEGIN;
CREATE TABLE tuning (
    uid INTEGER, topology TEXT, operation TEXT, found_at REAL,
    algorithm TEXT, segment INTEGER, window INTEGER, rails TEXT, seconds_per_byte REAL,
    PRIMARY KEY (uid, topology, operation)
);
PRAGMA user_version = {VERSION};
COMMIT;
"""
log = logging.getLogger("bpcm")


def default_path() -> Path:
    if folder := os.environ.get("STATE_DIRECTORY"):  # set by systemd
        return Path(folder, "history.db")
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "bpcm/history.db")


class History:
    """Errors are logged and never raised: without the history, jobs only have to tune again."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, uid: int, topology: str) -> dict[str, Tuning]:
        def select(database: sqlite3.Connection) -> dict[str, Tuning]:
            fields = Tuning.__struct_fields__
            columns = ", ".join(fields)
            query = f"SELECT operation, {columns} FROM tuning WHERE uid = ? AND topology = ?"
            rows = database.execute(query, (uid, topology))
            found = {row[0]: dict(zip(fields, row[1:], strict=True)) for row in rows}
            return msgspec.convert(found, dict[str, Tuning])

        return (self._transact(select) if os.path.exists(self._path) else None) or {}

    def keep(self, uid: int, topology: str, operation: str, found: Tuning) -> None:
        def insert(database: sqlite3.Connection) -> None:
            row = uid, topology, operation, time.time(), *msgspec.structs.astuple(found)
            database.execute("REPLACE INTO tuning VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
            old = "SELECT rowid FROM tuning WHERE uid = ? ORDER BY found_at DESC LIMIT -1 OFFSET ?"
            database.execute(f"DELETE FROM tuning WHERE rowid IN ({old})", (uid, MOST_ROWS))

        self._transact(insert)

    def _transact(self, action: Callable[[sqlite3.Connection], T], retry: bool = True) -> T | None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, timeout=0.2)) as database, database:
                [version] = database.execute("PRAGMA user_version").fetchone()
                if version > VERSION:
                    raise OSError(f"it has format {version}, of a later BPCM")
                if not version:
                    if database.execute("SELECT 1 FROM sqlite_master").fetchone():
                        raise OSError("it is another program's database")
                    database.executescript(_SCHEMA)
                return action(database)
        except (OSError, sqlite3.Error, ValueError) as error:
            if retry and _is_corruption(error):
                with suppress(OSError):
                    aside = self._path.rename(f"{self._path}.damaged-{time.time_ns()}")
                    log.warning("the tuning history is damaged (%s); it is now %s", error, aside)
                    return self._transact(action, retry=False)
            log.warning("the tuning history %s cannot be used: %s", self._path, error)
            return None


def _is_corruption(error: Exception) -> bool:
    """False for a full disk, a lock or a missing permission, which a new file would not fix."""
    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
    damage = sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB
    return not isinstance(error, OSError) and code in damage
