"""What keeps an experiment's explorers from filling the batch that its trainer waits for."""

from collections.abc import Iterator

from rollq.worker.store.ledger import Ledger
from rollq.worker.store.model.experiment import OPEN_JOBS, Job, Status
from rollq.worker.store.policies.selection import Selection


def explain(ledger: Ledger, selection: Selection) -> Iterator[str]:
    state, want = ledger.buffer.experiment, selection.want
    assert state is not None
    if state.ended:
        return
    lacks = want.size > selection.supply.groups + selection.supply.held_groups + ledger.buffer.slots
    if state.latest is None:
        since = " since the rollback" if state.counts.rollbacks else ""
        yield f"no version has been published{since}, and explorers wait for trainer.publish({want.version})"
        return
    if lacks and state.latest.step < want.floor:
        yield (
            f"only a version that is not published could fill this batch: "
            f"the last is of step {state.latest.step}, and step {(want.version or 0) + 1} needs "
            f"step {want.floor} or later; call trainer.publish"
        )
        return
    if state.outage:
        yield f"{state.failed_in_a_row} groups in a row have failed, so episodes are dealt one at a time"
    if state.last_failure and (state.outage or state.counts.waiting_jobs):
        yield f"the last attempt failed with {state.last_failure!r}"
    jobs = ledger.track(Job).load(OPEN_JOBS) if state.counts.open_jobs else []
    if waiting := sum(one.status == Status.WAITING for job in jobs for one in job.episodes):
        yield f"{waiting} episodes wait for an explorer"
    busy = {job.source for job in jobs if any(one.is_open for one in job.episodes)}
    for source in list(selection.short_sources())[:3]:
        way = state.ways[source]
        if way.current is not None and way.current.is_over and not way.current.dealt:
            yield f"the task buffer of {source} has no tasks"
        elif source not in busy:
            yield f"no explorer has an episode of {source}"
