"""Starting Python programs as forks of one warm process. Imports would take half of the suite's time."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import runpy
import subprocess
import sys
import tempfile
import threading

from tests.support import processes

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preloaded"])
# These act while Python starts or imports, which a fork has behind it.
_EARLY = ("PYTHON", "LD_", "OMP_")
# Starting one process polls all others, and two threads must not read one exit code.
_reaping = threading.Lock()


def popen(command, *, env, **options):
    """As `processes.popen`. What asks for anything unusual gets a fresh interpreter, and so does `-c`."""
    program, *arguments = command
    early = [{key: one[key] for key in one if key.startswith(_EARLY)} for one in (env, os.environ)]
    plain = options.keys() <= {"cwd"} and early[0] == early[1]
    if program == sys.executable and plain and (arguments[0] == "-m" or not arguments[0].startswith("-")):
        return Fork(arguments, env, os.path.abspath(options.get("cwd") or "."))
    return processes.popen(command, env=env, **options)


def _run(arguments, env, cwd, output):
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    output.close()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    # The server has remembered its own TMPDIR.
    tempfile.tempdir = None
    if arguments[0] == "-m":
        sys.argv, sys.path[:0] = arguments[1:], [cwd]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[:0] = arguments, [os.path.dirname(arguments[0])]
        runpy.run_path(arguments[0], run_name="__main__")


class Fork:
    """As much of `Popen` as `Process` uses."""

    def __init__(self, arguments, env, cwd):
        reader, writer = CONTEXT.Pipe(duplex=False)
        self._process = CONTEXT.Process(target=_run, args=(arguments, env, cwd, writer))
        with reader, writer, _reaping:
            self._process.start()
            self.stdout = open(os.dup(reader.fileno()), errors="replace")  # noqa: SIM115
        self.pid, self._arguments = self._process.pid, arguments

    def poll(self):
        with _reaping:
            return self._process.exitcode

    def wait(self, timeout):
        if self.poll() is None:
            multiprocessing.connection.wait([self._process.sentinel], timeout)
        if (code := self.poll()) is None:
            raise subprocess.TimeoutExpired(self._arguments, timeout)
        return code

    def send_signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, number)
