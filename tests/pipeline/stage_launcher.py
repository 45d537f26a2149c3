"""Forks `rollq pipeline run`, so that dozens of stages cost one import of torch.

Each line of input is a JSON object of `arguments`, `env` and `kill_at`. The child prints "started PID",
then its own output; the launcher prints "exited STATUS".
"""

import itertools
import json
import os
import signal
import sys
import traceback

import torch  # noqa: F401

import rollq.items.codec
import rollq.pipeline.input_file
import rollq.pipeline.stage  # noqa: F401
from rollq.cli.main import main
from rollq.client.session import Session


def arrange_kill(moment, verb, occurrence):
    """SIGKILL this process just "before" or "after" one of its requests."""
    send, seen = Session.send, itertools.count(1)

    async def send_or_die(self, buffer, sent, *arguments, **options):
        due = sent == verb and next(seen) == occurrence
        if not due or moment == "after":
            reply = await send(self, buffer, sent, *arguments, **options)
        if due:
            os.kill(os.getpid(), signal.SIGKILL)
        return reply

    Session.send = send_or_die


def run_stage(arguments, env, kill_at):
    print("started", os.getpid(), flush=True)
    os.environ.update(env)
    sys.argv[1:] = ["pipeline", "run", *arguments]
    if kill_at:
        arrange_kill(*kill_at)
    try:
        main()
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, flush=True)
            return 1
        return stop.code
    except BaseException:
        traceback.print_exc()
    return 70


if __name__ == "__main__":
    for line in sys.stdin:
        if (child := os.fork()) == 0:
            os._exit(run_stage(**json.loads(line)))
        print("exited", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    # Unloading torch takes longer than most of these tests.
    os._exit(0)
