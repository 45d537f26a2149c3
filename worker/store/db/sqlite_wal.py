"""Copying SQLite's log into its file beside the commits, rather than in their way.

Before SQLite 3.51.3, a checkpoint that starts just as a commit rewinds the log can corrupt the file. A
commit rewinds only a log that has been copied whole. So this makes every checkpoint itself, and starts one
only after a commit that followed the last: the log then holds pages that nothing else will copy.
"""

import logging
import os
import sqlite3
import threading
from pathlib import Path

from rollq.core.complaints import Complaints
from rollq.core.limits import MIB

log = logging.getLogger(__name__)

_PAUSE = 0.1
# Commits that never pause leave no moment at which the log is copied whole. Past this, they wait for one.
LONGEST_LOG = 128 * MIB


class Checkpointer:
    def __init__(self, path: Path, connection: sqlite3.Connection) -> None:
        """`connection` is for this alone."""
        self._connection = connection
        self.committing = threading.Lock()
        """Whoever commits holds this."""
        self._file = os.open(path, os.O_RDWR)
        self._page_bytes = self._ask("page_size")[0]
        # Changes with each commit of another connection that wrote something.
        self._version: tuple[int, ...] | None = self._ask("data_version")
        self._complaints = Complaints(log)
        self._due, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="checkpoints", daemon=True)
        self._thread.start()

    def _ask(self, pragma: str) -> tuple[int, ...]:
        [row] = self._connection.execute(f"PRAGMA {pragma}").fetchall()
        return tuple(row)

    def note_commit(self) -> None:
        if not self._due.is_set():
            self._due.set()

    def _run(self) -> None:
        # The first look is for a stop that came just before `clear`, which wipes out its wake-up.
        while not self._stopping.is_set() and self._due.wait() and not self._stopping.wait(_PAUSE):
            self._due.clear()
            try:
                self.run_once()
            except (sqlite3.Error, OSError) as error:
                self._complaints.note("cannot copy SQLite's log into its file", error)

    def run_once(self) -> int:
        """Returns how many bytes of the log are copied by now, or 0 if nothing was committed."""
        if self._version is None or self._version == self._ask("data_version"):
            self._version = self._ask("data_version")
            return 0
        # Should anything below fail, what was copied is unknown, and so a further commit is needed.
        self._version = None
        _, logged, copied = self._ask("wal_checkpoint(PASSIVE)")
        # SQLite syncs the file only when it has caught up, which would leave all of it for commits to await.
        os.fsync(self._file)
        if logged * self._page_bytes > LONGEST_LOG:
            with self.committing:
                _, _, copied = self._ask("wal_checkpoint(PASSIVE)")
        self._version = self._ask("data_version")
        return copied * self._page_bytes

    def stop(self) -> None:
        self._stopping.set()
        self._due.set()
        self._thread.join()

    def close(self) -> None:
        """Call this last: closing any descriptor of a file drops the process's locks on it."""
        self._connection.close()
        os.close(self._file)
