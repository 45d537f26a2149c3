"""Finished episodes and their rewards."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from rollq.core.errors import InvalidInput, LeaseLost
from rollq.transport.episodes import task_id
from rollq.worker import experiment_messages as messages
from rollq.worker.store.admission import holds
from rollq.worker.store.experiments import jobs, journal, journal_rows, versions
from rollq.worker.store.experiments.jobs import Attempt
from rollq.worker.store.experiments.settings import state_of
from rollq.worker.store.fields.late_fields import check_reward, set_reward
from rollq.worker.store.ingest import grouping
from rollq.worker.store.ledger import Awaited, Ledger
from rollq.worker.store.model.experiment import Episode, Journal, Status
from rollq.worker.store.model.formats import Arrival
from rollq.worker.store.model.groups import Group, Hold


@dataclass
class Finishing:
    """Makes a write the end of some attempts of one job. It is the write's `staging.Episodes`."""

    episodes: Sequence[messages.Finished]
    _admitted: list[tuple[Attempt, int]] = field(default_factory=list)

    def admit(self, ledger: Ledger, rows: Sequence[Arrival]) -> None:
        found = {one.id: one for one in jobs.find_open(ledger, [one.episode for one in self.episodes])}
        self._admitted, lost = [], []
        for finished in self.episodes:
            attempt = found.get(str(finished.episode))
            if attempt and (newest := versions.newest_step(ledger, attempt.episode, finished)) is not None:
                self._admitted.append((attempt, max(newest, attempt.episode.stored.newest)))
            else:
                lost.append(str(finished.episode))
        if lost:
            jobs.cancel(ledger, [found[one] for one in lost if one in found], journal.REVOKED)
            # The others may share a record with these, so their client sends them again by themselves.
            raise LeaseLost("these attempts have been lost or cancelled", episodes=lost)
        self._check(ledger, rows)

    def _check(self, ledger: Ledger, rows: Sequence[Arrival]) -> None:
        job = self._admitted[0][0].job
        own = job.source, str(job.number), task_id(job.tasks, job.position)
        branches = [(one.episode.run, step) for one in self.episodes for step in range(len(one.trained))]
        if (
            any(attempt.job is not job for attempt, _ in self._admitted)
            or max(Counter(branches).values()) > 1
            or [(row.run, row.step) for row in rows] != branches
            or any((row.source, row.batch, row.task) != own for row in rows)
        ):
            raise InvalidInput(
                "a finish takes the branches of its episodes, in order, and those of one group"
            )
        for row in rows:
            check_reward(ledger, row.reward)

    def join(self, ledger: Ledger, arrival: Group) -> Group:
        state, job, members = state_of(ledger), self._admitted[0][0].job, iter(arrival.members)
        for (attempt, newest), finished in zip(self._admitted, self.episodes, strict=True):
            episode = attempt.episode
            turns = iter(finished.turns)
            for trained, member in zip(finished.trained, members, strict=False):
                member.turns, member.truncated = next(turns, 1), finished.truncated
                member.trained, member.newest = min(trained, member.tokens), max(member.version, newest)
                if episode.reward is not None:
                    member.reward, member.reward_was_late = episode.reward, True
            journal_rows.clear(ledger, job.number, attempt.run, episode)
            job.episodes[attempt.run] = Episode(
                Status.FINISHED, episode.failures, stored=Journal(newest=newest)
            )
            attempt.episode.ticket = episode.ticket
        runs = {attempt.run for attempt, _ in self._admitted}
        group = grouping.join(jobs.group_of(ledger, job), arrival, runs, Hold.ASSEMBLING)
        # Until it is whole, the job's slot holds its place.
        group.planned, group.evaluation, job.group_id = False, job.evaluation, group.id
        state.counts.finished_episodes += len(runs)
        if job.evaluation is not None:
            jobs.evaluation_of(ledger, job.evaluation).finished += len(runs)
        if state.outage:
            ledger.wake(Awaited.ROOM)
        state.failed_in_a_row, state.outage = 0, None
        return group

    def settle(self, ledger: Ledger) -> None:
        jobs.settle(ledger, self._admitted[0][0].job)


def reward(ledger: Ledger, request: messages.Reward) -> bool:
    """Returns whether the attempt counts, whether or not this was its first reward."""
    for job, run in jobs.find(ledger, [request.episode]):
        if (episode := job.episodes[run]).is_open:
            episode.reward = request.reward if episode.reward is None else episode.reward
        elif group := jobs.group_of(ledger, job):
            branches = [member for member in group.members if member.run == run]
            if branches and branches[-1].reward is None:
                set_reward(branches, request.reward)
                holds.review(ledger, [group])
        return True
    return False
