"""A system's client process: it runs the trial on each line of its input, and answers with a line of JSON.

`contenders.py` starts it, in the environment that has the system.
"""

import asyncio
import json
import os
import sys
from functools import partial
from pkgutil import resolve_name

from benchmarks.crowd import Crowd
from benchmarks.trials import Case


def main(system_type: str, address: str, crowd_cases: str) -> None:
    # Whatever the system prints must not be taken for an answer.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    connect = partial(resolve_name(system_type), address)
    cases = [Case(**case) for case in json.loads(crowd_cases)]
    crowd = Crowd(connect, cases) if cases else None
    system = connect()
    for line in sys.stdin:
        trial, arguments = json.loads(line)
        if crowd:
            result = crowd.trial(system, Case(**arguments))
        else:
            result = asyncio.run(resolve_name(trial)(system, **arguments))
        print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
