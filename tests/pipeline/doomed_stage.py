"""`rollq`, which kills itself "before" or "after" a request: doomed_stage.py MOMENT VERB OCCURRENCE ..."""

import itertools
import os
import signal
import sys

from rollq.cli.main import main
from rollq.client.session import Session

moment, verb, occurrence = sys.argv[1:4]
send, seen = Session.send, itertools.count(1)


async def send_or_die(self, buffer, sent, *arguments, **options):
    due = sent == verb and next(seen) == int(occurrence)
    if not due or moment == "after":
        reply = await send(self, buffer, sent, *arguments, **options)
    if due:
        os.kill(os.getpid(), signal.SIGKILL)
    return reply


Session.send = send_or_die
del sys.argv[1:4]
main()
