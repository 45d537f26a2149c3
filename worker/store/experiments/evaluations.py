"""Evaluations: jobs that take no place, and whose groups are used up as soon as they have their rewards."""

from collections.abc import Collection

from sqlalchemy import bindparam

from rollq.core.checks import suggest
from rollq.core.errors import InvalidInput
from rollq.worker import experiment_messages as messages
from rollq.worker.store.experiments import jobs, tasks, versions
from rollq.worker.store.experiments.settings import config_of, state_of
from rollq.worker.store.ledger import Awaited, Ledger
from rollq.worker.store.model.experiment import Evaluation, Stage
from rollq.worker.store.model.groups import WITHDRAWN, Group

OF_VERSIONS_FROM = Evaluation.own.where(Evaluation.c.version >= bindparam("version"))


def begin(ledger: Ledger, request: messages.Evaluate) -> None:
    state, sources = state_of(ledger), config_of(ledger).tasks
    version = state.latest if request.version is None else versions.named(ledger, request.version)
    if version is None:
        raise InvalidInput("there is no version to evaluate; call trainer.publish(step, weights) first")
    if request.source is not None and request.source not in sources:
        raise InvalidInput(
            f"{ledger.label} has no source {request.source!r}; {suggest(request.source, sources)}"
        )
    if state.ended:
        return
    earlier = ledger.track(Evaluation).load(OF_VERSIONS_FROM, version=version.number)
    if any((one.version, one.tasks) == (version.number, request.tasks) for one in earlier):
        return
    if not (way := tasks.begin(ledger.transaction, request.tasks, None)).size:
        raise InvalidInput(f"the task buffer {request.tasks!r} is empty, so there is nothing to evaluate")
    fitting = [source for source, name in sources.items() if name == request.tasks or len(sources) == 1]
    source = request.source or next(iter(fitting), request.tasks)
    state.counts.evaluations += 1
    number = state.counts.evaluations
    ledger.track(Evaluation).add(
        Evaluation(number, version.number, request.tasks, source, request.episodes, way)
    )
    state.evaluating.append(number)
    ledger.wake(Awaited.ROOM)


def rewards_of(group: Group) -> list[float]:
    """Of those of its episodes that have one. An episode's reward is that of its last branch."""
    last = {member.run: member for member in group.members if member.drop_reason not in WITHDRAWN}
    return [member.reward for member in last.values() if member.reward is not None]


def count_rewards(evaluation: Evaluation, group: Group) -> None:
    rewards = rewards_of(group)
    evaluation.rewarded += len(rewards)
    evaluation.reward_sum += sum(rewards)


def unfinished(ledger: Ledger) -> set[int]:
    begun = {job.evaluation for job in jobs.every_open(ledger) if job.evaluation is not None}
    return begun.union(state_of(ledger).evaluating)


def cancel(ledger: Ledger, numbers: Collection[int], why: str) -> None:
    state = state_of(ledger)
    for number in numbers:
        jobs.evaluation_of(ledger, number).cancelled = True
    state.evaluating = [number for number in state.evaluating if number not in numbers]
    for job in jobs.every_open(ledger) if numbers else ():
        if job.evaluation in numbers:
            jobs.close(ledger, job, Stage.DONE, "partial_group", why)
