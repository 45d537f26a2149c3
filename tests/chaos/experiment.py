"""The whole run of `tests/experiments`, with a fault in every ten steps."""

import contextlib
import itertools
import random
import statistics
import time
import traceback
from functools import partial

from tests.chaos import schedule
from tests.chaos.deployment import deploy
from tests.chaos.report import say
from tests.experiments import whole_run
from tests.experiments.support import Lab
from tests.support.processes import Process
from tests.support.service import Service

_ROUND = 10
# A version's weights have three digits for its step.
_MOST_FAULTS = 999 // _ROUND
_PATIENCE = 180
KINDS = [
    *("kill an explorer", "kill the judge", "kill the trainer", "roll back"),
    *("kill a worker", "freeze a worker", "restart NATS", "kill NATS", "crash PostgreSQL"),
    *("cut clients from NATS", "cut workers from NATS", "cut workers from PostgreSQL"),
]


class _Run:
    def __init__(self, site, stack, folder, steps):
        self._site, self._stack, self._folder, self._launches = site, stack, folder, itertools.count(1)
        self._lab = Lab(stack.enter_context(Service(url=site.direct_url, timeout=_PATIENCE)))
        self._experiment, self._processes = whole_run.three_sources(self._lab, 4 * steps + 100), []
        to_grade = partial(whole_run.events_of, self._processes, '"to grade"')
        stack.enter_context(whole_run.grading(self._experiment, to_grade))
        self._judge, self._explorers = self._start("judge"), [self._start("explorer") for _ in range(3)]

    def _start(self, role, *arguments):
        command = whole_run.command(role, self._experiment, *arguments)
        process = Process(command, '"started"', env={"ROLLQ_URL": self._site.url("clients")})
        log = self._folder / f"{role}-{len(self._processes)}.log"
        self._stack.callback(lambda: log.write_text(process.output))
        self._processes.append(process)
        self._stack.callback(process.start(wait=False).kill)
        return process

    def _train(self, start, stop):
        return self._start("trainer", start, next(self._launches), stop)

    def survive(self, fault, start):
        """Train a round's steps through a fault. Returns the seconds from its end to the round's."""
        stop = start + _ROUND
        trainer = self._train(start, stop)
        # A client that has never had an answer takes an outage for a wrong URL.
        for process in (self._judge, *self._explorers):
            process.wait_for(process.ready, _PATIENCE)
        trainer.wait_for(rf'"step": {start + fault.choose([1, 2, 3])}, "episodes"', _PATIENCE)
        if fault.kind in schedule.KINDS:
            schedule.strike(self._site, [fault])
        elif fault.kind in ("kill an explorer", "kill the judge"):
            victim = self._judge if fault.kind == "kill the judge" else fault.choose(self._explorers)
            victim.kill()
            time.sleep(fault.seconds)
            victim.start()
        else:
            if fault.kind == "roll back":
                self._experiment.rollback(max(start - _ROUND // 2, 0))
            trainer.kill()
            time.sleep(fault.seconds)
            trainer = self._train(max(one for one in self._experiment.history().saved if one < stop), stop)
        over = time.monotonic()
        assert trainer.wait(_PATIENCE) == 0, trainer.output[-1500:]
        return time.monotonic() - over

    def check(self, steps):
        self._experiment.end()
        for one in (*self._explorers, self._judge):
            assert one.wait(_PATIENCE) == 0, one.output[-1500:]
        for worker in self._site.workers:
            assert "Traceback" not in worker.output, worker.output.partition("Traceback")[2][:1500]
        events, stats = whole_run.events_of(self._processes), self._lab.stats(self._experiment)
        whole_run.check_training(self._lab, self._experiment, events, steps)
        return {
            "steps": steps,
            "episodes finished": stats.finished_episodes,
            "attempts that failed": stats.failed_attempts,
            "attempts that were cancelled": stats.cancelled_attempts,
            "attempts that went on from a save": whole_run.check_dealing(self._experiment, events),
        }


def run_and_count(faults, seed, folder):
    """It stops at the first violation."""
    (folder := folder / "experiment").mkdir(parents=True)
    draw, delays = random.Random(seed), []
    deck = itertools.chain.from_iterable(draw.sample(KINDS, len(KINDS)) for _ in itertools.count())
    kinds = list(itertools.islice(deck, min(max(faults, 1), _MOST_FAULTS)))
    figures = {"faults": len(kinds), **{f"- {kind}": kinds.count(kind) for kind in KINDS}}
    try:
        with deploy("folder", folder, seed) as site, contextlib.ExitStack() as stack:
            run = _Run(site, stack, folder, len(kinds) * _ROUND)
            for number, kind in enumerate(kinds):
                fault = schedule.Fault(kind, after=0, seconds=draw.uniform(0, 1.5), seed=draw.getrandbits(32))
                delays.append(run.survive(fault, number * _ROUND))
                say(f"experiment: {kind}: at step {(number + 1) * _ROUND} after {delays[-1]:.1f} s")
            figures |= run.check(len(kinds) * _ROUND)
    except Exception:
        say(f"experiment: VIOLATED\n{traceback.format_exc()}")
        return figures | {"violations": 1}
    return figures | {
        "seconds to end the round, median": f"{statistics.median(delays):.1f}",
        "seconds to end the round, longest": f"{max(delays):.1f}",
        "violations": 0,
    }
