import pytest

import rollq
from rollq import Fenced, InvalidInput
from rollq.worker.store.experiments import rollback
from tests.experiments.support import answer, explore, speak, take, tasks_of, train, weights_of


def test_a_rollback_undoes_all_that_later_weights_have_touched_and_no_more(lab_clocked, monkeypatch):
    # So that it takes many steps.
    monkeypatch.setattr(rollback, "STEP", 2)
    lab = lab_clocked
    experiment, trainer = lab.started(16)
    held_out = lab.tasks(1, first=50)
    first = train(experiment, trainer, 2, save=True)
    trainer.evaluate(held_out)
    first += train(experiment, trainer, 3, save=True)
    trainer.evaluate(held_out)
    _, finished, unfinished = take(experiment, 3)
    answer(finished)

    experiment.rollback(2)
    before = experiment.history()
    experiment.rollback(2)
    assert experiment.history() == before
    with pytest.raises(Fenced):
        trainer.read()
    assert not speak(unfinished).finish(1.0)
    assert not experiment.reward(finished.id, 1.0)
    assert experiment.deal() is None
    assert [one.step for one in before.versions if one.revoked] == [3, 4, 5]
    assert [(one.step, one.state) for one in before.batches] == [
        (step, "trained" if step <= 2 else "undone") for step in range(1, 6)
    ]
    assert ([(one.step, one.discarded_groups) for one in before.rollbacks], before.saved) == ([(2, 5)], [2])
    assert [(one.step, one.cancelled) for one in before.evaluations] == [(2, False), (5, True)]
    assert [one.step for one in experiment.evaluations()] == [2]
    assert (lab.stats(experiment).failed_attempts, lab.stats(experiment).cancelled_attempts) == (0, 2)

    with pytest.raises(InvalidInput, match="has not been trained again"):
        experiment.trainer(4)
    trainer = lab.trainer(experiment, 2)
    trainer.publish(2, "102")
    # What older weights had made is trained on again as it is.
    assert explore(experiment) == []
    second = train(experiment, trainer, 1, offset=100)
    assert [one.eid.uid for one in second[0]] == [one.eid.uid for one in first[2]]
    # Reading a step is not training it.
    trainer.read()
    with pytest.raises(InvalidInput, match="has not been trained again"):
        experiment.trainer(4)
    trainer = lab.trainer(experiment, 3)
    second += train(experiment, trainer, offset=100)
    assert sorted(task for batch in first[:2] + second for task in tasks_of(batch)) == list(range(16))
    assert not set().union(*map(weights_of, second)) & {3, 4, 5}
    assert lab.admin.stats(experiment.name).stale == 0
    undone = rollq.replay(
        experiment.name, consumer="trainer", undone=True, tensors="numpy", **lab.service.options
    )
    assert [tasks_of(batch) for batch in undone][:5] == [tasks_of(batch) for batch in first]


def test_a_turn_that_does_not_name_its_version_may_be_of_any_since_the_deal(lab):
    experiment, trainer = lab.started(group_size=1, groups_per_step=1, max_staleness=6)
    answer(experiment.deal())
    stored, labelled, saved, late, late_labelled = take(experiment, 5)
    trainer.publish(trainer.read().step, "1")
    answer(stored)
    assert speak(labelled, version=labelled.version).finish(1.0)
    assert speak(saved).save()
    experiment.rollback(0)
    assert not saved.finish(1.0)
    assert not speak(late).finish(1.0)
    assert speak(late_labelled, version=late_labelled.version).finish(1.0)

    lab.trainer(experiment).publish(0, "100")
    again = [experiment.deal() for _ in range(3)]
    assert sorted((one.task.raw_task["n"], one.turns) for one in again) == [(1, []), (3, []), (4, [])]


def test_retention_spares_what_follows_the_last_three_saves(lab_clocked):
    lab = lab_clocked
    experiment, trainer = lab.started(20, retention_bytes=0)
    batches = train(experiment, trainer, 2)
    lab.service.advance()
    assert lab.admin.stats(experiment.name).deleted == 0
    batches += train(experiment, trainer, 4, save=True)
    lab.service.advance(61)
    assert lab.admin.stats(experiment.name).deleted == 16
    for refused in (experiment.rollback, experiment.trainer):
        with pytest.raises(InvalidInput, match=r"retention has deleted.*4, 5, 6"):
            refused(3)
    assert trainer.publish(6, "6")
    experiment.rollback(4)
    lab.service.advance(61)
    assert tasks_of(lab.trainer(experiment, 4).read()) == tasks_of(batches[4])


def test_a_rollback_opens_an_experiment_that_has_ended(lab):
    experiment, trainer = lab.started(5, max_staleness=0)
    train(experiment, trainer)
    trainer.close()
    assert list(experiment.episodes()) == []
    experiment.rollback(1)
    trainer = lab.trainer(experiment, 1)
    trainer.publish(1, "1")
    assert [(batch.step, tasks_of(batch)) for batch in train(experiment, trainer)] == [(2, [2, 3]), (3, [4])]
