"""Short runs of the fault suite. `make chaos` is the long one."""

from pathlib import Path

import pytest

from tests.chaos import checker, report, schedule
from tests.chaos.deployment import LAYOUTS, WITH_STORE
from tests.chaos.run import run
from tests.support.processes import Worker


def violations(evidence):
    # Only `make chaos` holds recovery to its time limit: here, other tests compete for the processors.
    evidence.resume_seconds = 90
    return checker.check(evidence)


@pytest.mark.timeout(480)
@pytest.mark.parametrize("layout", ["sqlite", "postgres"])
def test_every_guarantee_holds_through_each_kind_of_fault(layout, tmp_path):
    kinds = schedule.kinds_for(layout)
    one_outage = schedule.plan(layout, len(kinds), seed=1, at_once=[len(kinds)], long_share=0)
    if layout == "postgres":
        # A whole NATS 2.9 cluster can be slow to settle after a restart, so that is left to the long run.
        kinds = [kind for kind in kinds if kind != "restart NATS"]
        one_outage = [[fault for fault in outage if fault.kind in kinds] for outage in one_outage]
    evidence = run(layout, one_outage, tmp_path)
    assert violations(evidence) == {}
    figures = report.figures(evidence, {})
    assert [figures[f"- {kind}"] for kind in kinds] == [1] * len(kinds)
    for stats in evidence.stats.values():
        assert stats["bytes"] > 4e6, "writes in several parts are missing"


def test_a_killed_store_and_a_client_killed_before_its_commit_lose_and_leave_nothing(tmp_path):
    kinds = [name for name, kind in schedule.KINDS.items() if kind.layouts == WITH_STORE]
    outage = [schedule.Fault(kind, after=0, seconds=0.5, seed=1) for kind in kinds]
    evidence = run("s3", [outage], tmp_path, buffers=["named"])
    assert violations(evidence) == {}
    assert evidence.of("stalled")
    assert evidence.stats["named"]["store_bytes"]
    assert evidence.surplus == {"named": 0}


def test_the_checker_fails_without_deduplication(tmp_path):
    def forgetful_worker(*arguments, **settings):
        worker = Worker(*arguments, **settings)
        worker.command[1:3] = [str(Path(__file__).with_name("forgetful_worker.py"))]
        return worker

    # It takes no fault: each producer sends its first write twice, as it would after a lost reply.
    found = violations(run("sqlite", [], tmp_path, buffers=["named"], worker=forgetful_worker))
    assert "named-write/0 is stored more than once" in "\n".join(
        found["confirmed_writes_are_stored_once_and_intact"]
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_seed_fixes_the_schedule(layout):
    outages = schedule.plan(layout, 100, seed=7)
    assert outages == schedule.plan(layout, 100, seed=7) != schedule.plan(layout, 100, seed=8)
    assert sum(map(len, outages)) == 100
