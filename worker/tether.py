"""A child process that always stops when told to, and never outlives its parent."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

# Runs a command until standard input gives a line or closes. The kernel closes that pipe however its owner
# dies, on any Unix, so even SIGKILL leaves no server behind. `kill 0` ends the watcher and its `sleep`.
_SCRIPT = """
grace=$1; shift
exec 3<&0
"$@" </dev/null 3<&- & child=$!
(read -r _ <&3; kill "$child"; sleep "$grace"; kill -9 0) &
wait "$child"
kill -9 0
"""


class Tethered:
    def __init__(
        self, command: Sequence[str | Path], log: Path, *, grace: int, env: Mapping[str, str] | None = None
    ) -> None:
        """Start the command. Once asked to stop, it has `grace` seconds before it is killed."""
        self._grace = grace
        with log.open("a") as output:
            self._shell = subprocess.Popen(
                ["/bin/sh", "-c", _SCRIPT, "sh", str(grace), *command],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                bufsize=0,
                env=env,
                # In a group of its own, it is all that `kill 0` reaches, and Ctrl-C does not reach it.
                start_new_session=True,
            )

    @property
    def running(self) -> bool:
        return self._shell.poll() is None

    def stop(self, patience: float | None = None) -> None:
        """Return once the command has ended. `patience` cuts its grace short."""
        assert self._shell.stdin is not None
        # A line, because a forked child of ours may keep the pipe from closing.
        with contextlib.suppress(BrokenPipeError, ValueError), self._shell.stdin as pipe:
            pipe.write(b"\n")
        try:
            self._shell.wait(patience or self._grace + 1)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._shell.pid, signal.SIGKILL)
            self._shell.wait()
