"""A function in a child process, whose result or error reaches the test."""

import inspect
import pickle
import threading
import traceback

import pytest


def _run(pipe, function, arguments, options):
    def send(failed, value):
        # Not `pipe.send`, which would share tensors' memory with a process that is about to be killed.
        pipe.send_bytes(pickle.dumps((failed, value)))

    try:
        result = function(*arguments, **options)
        if inspect.isgenerator(result):
            send(False, next(result))
            threading.Event().wait()
        send(False, result)
    except Exception:
        send(True, traceback.format_exc())


class Child:
    """A function that yields instead of returning stands still at that point, until it is killed."""

    def __init__(self, context, function, arguments, options):
        self._pipe, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_run, args=(theirs, function, arguments, options), daemon=True)
        self._process.start()
        theirs.close()

    def result(self, timeout=90):
        assert self._pipe.poll(timeout), f"the child is still busy after {timeout} s"
        failed, value = pickle.loads(self._pipe.recv_bytes())
        if failed:
            pytest.fail(value)
        return value

    def kill(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()
