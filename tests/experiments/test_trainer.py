import json
import sys
from collections import Counter

import pytest

import rollq
from rollq import ConfigConflict, EndOfStream, Fenced, InvalidInput, ReadTimeout, UnknownBuffer
from rollq.core.shuffling import shuffled
from tests.cli.invoke import as_json, invoke, unwrapped
from tests.experiments.support import answer, explore, speak, take, task_of, tasks_of, train
from tests.support.processes import ROOT, Process
from tests.support.service import unique


def trained(batches):
    return [task for batch in batches for task in tasks_of(batch)]


def uids(*batches):
    return sorted(one.eid.uid for batch in batches for one in batch)


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_a_shuffle_is_a_permutation(size):
    assert sorted(shuffled(index, size, 7) for index in range(size)) == list(range(size))


def test_two_experiments_share_a_task_buffer_without_touching_each_other(lab):
    tasks = lab.tasks(12)
    lab.admin.discard(tasks, positions=[4])
    runs = [
        lab.started(tasks, epochs=2, seed=seed, groups_per_step=11, group_size=1, max_staleness=0)
        for seed in (0, 0, 1)
    ]
    epochs = [[tasks_of(train(*run, steps=1)[0]) for run in runs] for _ in range(2)]
    assert {tuple(sorted(order)) for epoch in epochs for order in epoch} == {(0, 1, 2, *range(4, 12))}
    assert epochs[0][2] != epochs[0][0] == epochs[0][1] != epochs[1][1]
    assert lab.service.counts(tasks) == {"ready": 11, "dropped": 1}


def test_a_pass_covers_what_was_stored_when_it_began_and_an_empty_buffer_is_waited_for(lab):
    tasks = lab.tasks(0)
    experiment, trainer = lab.started(tasks, epochs=2)
    with pytest.raises(ReadTimeout, match="has no tasks"):
        next(lab.open(experiment.name, timeout=0.1).episodes())
    large = {"n": 1, "text": "x" * 2_500_000}
    lab.service.producer(tasks).write([{"n": 0}, large])
    first = take(experiment, 3)
    lab.service.producer(tasks).write([{"n": 2}])
    assert first[2].task.raw_task == large
    for episode in first:
        answer(episode)
    batches = train(experiment, trainer)
    assert trained(batches) == [0, 1, 0, 1, 2]
    assert len({one.eid.task for batch in batches for one in batch}) == 3


def test_the_trainer_ends_first_and_the_explorers_when_it_closes(lab):
    experiment, trainer = lab.started({"a": lab.tasks(6), "b": lab.tasks(1, first=10)})
    batches = train(experiment, trainer)
    assert [sorted(tasks_of(batch)) for batch in batches] == [[0, 10], [1, 2], [3, 4], [5]]
    trainer.evaluate(lab.tasks(1, first=20))
    trainer.close()
    answer(experiment.deal(["a"]))
    assert list(experiment.episodes()) == []

    experiment.update(epochs=2)
    trainer = lab.trainer(experiment, 4)
    again = train(experiment, trainer)
    assert (again[0].step, sorted(trained(again))) == (5, [*range(6), 10])


def test_ending_it_lets_open_episodes_finish(lab):
    experiment, trainer = lab.started()
    *whole, half = take(experiment, 3)
    experiment.end()
    with pytest.raises(EndOfStream):
        experiment.deal()
    for episode in whole:
        answer(episode)
    assert not speak(half).finish(1.0)
    assert trained(trainer) == [0]


def test_advantages_compare_episodes_whichever_rank_has_them(lab):
    experiment = lab.experiment(group_size=4, groups_per_step=1, advantage_fn="rloo")
    ranks = [lab.trainer(experiment, dp_rank=rank, dp_size=2, launch="a", tensors="torch") for rank in (0, 1)]
    ranks[0].publish(0, "0")
    job = next(experiment.jobs())
    for episode, length in zip(job.episodes, (90, 30, 30, 30), strict=True):
        episode.add_turn([1], [2] * (length - 1), [-1.0] * (length - 1), trainable=episode.run < 3)
    job.finish([3.0, 0.0, 0.0, 100.0])
    shares = [rank.read() for rank in ranks]
    assert [sum(len(one.tokens) for one in share) for share in shares] == [90, 90]
    assert [one.advantages.unique().item() for share in shares for one in share] == pytest.approx(
        [3, -1.5, -1.5, 0], abs=0.4
    )
    assert {(share.step, share.trained_tokens, share.total_episodes) for share in shares} == {(1, 147, 4)}
    assert shares[0].rewards == shares[1].rewards == {job.source: [3, 0, 0, 100]}
    packed = [[int(one.action_mask.sum()) for one in share.microbatches(40)] for share in shares]
    assert packed == [[89, 0, 0], [29, 29, 0]]


@pytest.mark.parametrize(("rule", "expected"), [("reinforce", [[0, 0], [1, 1]]), (None, [None, None])])
def test_a_trainer_may_read_some_fields_and_go_without_advantages(lab_sqlite, rule, expected):
    experiment, _ = lab_sqlite.started(1, advantage_fn=rule)
    explore(experiment)
    batch = lab_sqlite.trainer(experiment, fields=["tokens"]).read()
    assert [one.advantages if rule is None else one.advantages.tolist() for one in batch] == expected
    assert ([one.logprobs for one in batch], batch.trained_tokens) == ([None, None], 4)


def test_a_batch_that_is_given_back_comes_again_as_the_same_step(lab):
    experiment, _ = lab.started()
    explore(experiment)
    trainer = lab.trainer(experiment, prefetch=1)
    (first := trainer.read()).nack()
    assert [(batch.step, tasks_of(batch)) for batch in (first, trainer.read(), trainer.read())] == [
        (1, [0, 1]),
        (1, [0, 1]),
        (2, [2, 3]),
    ]
    assert tasks_of(lab.trainer(experiment, 1).read()) == [2, 3]


RANK = """
import json, pathlib, sys, rollq
from tests.consumers.programs import distributed, join_ranks

join_ranks(pathlib.Path(sys.argv[2]), int(sys.argv[3]), 2)
experiment, shares = rollq.Experiment(sys.argv[1]), []
for ranks in ({}, {"process_group": distributed.new_group([0, 1])}):
    with experiment.trainer(**ranks) as trainer:
        shares.append([one.eid.run for one in trainer.read()])
print(json.dumps(shares))
distributed.destroy_process_group()
"""


def test_ranks_come_from_torch_distributed(lab_sqlite, tmp_path):
    experiment, _ = lab_sqlite.started(1, groups_per_step=1)
    explore(experiment)
    command, env = [sys.executable, "-c", RANK, experiment.name, tmp_path / "ranks"], lab_sqlite.service.env
    with (
        Process([*command, 0], env=env, cwd=ROOT) as first,
        Process([*command, 1], env=env, cwd=ROOT) as second,
    ):
        shares = [json.loads(rank.wait_for(r"\[\[.*\]\]\n")[0]) for rank in (first, second)]
    assert shares == [[[0], [0]], [[1], [1]]]


def test_a_checkpoint_needs_only_its_step(lab):
    experiment, trainer = lab.started(12)
    first = train(experiment, trainer, 4)
    trainer.saved(2)
    for step, cause in ((0, r"trainer\(step=2\).*rollback.*new name"), (5, "reached only step 4")):
        with pytest.raises(InvalidInput, match=cause):
            experiment.trainer(step)
    earlier = trainer.publish(2, "2")

    experiment.update(groups_per_step=3)
    ranks = [lab.trainer(experiment, 2, dp_rank=rank, dp_size=3, launch="b", prefetch=1) for rank in range(3)]
    with pytest.raises(Fenced):
        trainer.publish(5)
    with pytest.raises(InvalidInput, match="All ranks must resume from one step"):
        experiment.trainer(3, dp_rank=0, dp_size=3, launch="b")
    assert len({earlier.id, *(rank.publish(2, "2").id for rank in ranks)}) == 2
    for before in first[2:]:
        shares = [rank.read() for rank in ranks]
        assert ({one.step for one in shares}, uids(*shares)) == ({before.step}, uids(before))
    # A rank that lags does not bring an earlier version back.
    ranks[0].publish(3, "3"), ranks[0].publish(4, "4"), ranks[1].publish(3, "3")
    assert experiment.deal().version.step == 4


def test_a_read_that_only_an_unpublished_version_could_fill_says_so(lab):
    experiment = lab.experiment()
    trainer = lab.trainer(experiment)
    with pytest.raises(ReadTimeout, match=r"no version has been published.*trainer.publish\(0\)"):
        trainer.read(timeout=0)
    trainer.publish(0, "0")
    explore(experiment)
    trainer.read(), trainer.read()
    with pytest.raises(ReadTimeout, match="the last is of step 0, and step 3 needs step 1"):
        trainer.read(timeout=0)


@pytest.mark.parametrize(("before", "after", "sizes"), [(6, 2, [6, 6, 6, 2, 2]), (2, 4, [2, 4, 4, 4, 4])])
def test_what_was_dealt_before_a_change_of_size_is_trained_on(lab, before, after, sizes):
    experiment, trainer = lab.started(40, groups_per_step=before, max_staleness=2, group_size=1)
    explore(experiment)
    batches = [trainer.read()]
    assert experiment.update(groups_per_step=after).groups_per_step == after
    trainer.publish(1, "1")
    batches += train(experiment, trainer, 4)
    assert [len(batch.groups) for batch in batches] == sizes
    assert trained(batches) == list(range(sum(sizes)))


def test_a_change_of_mix_applies_to_the_places_that_are_free(lab):
    experiment, trainer = lab.started({"a": lab.tasks(20), "b": lab.tasks(20, first=100)}, group_size=1)
    explore(experiment)
    experiment.update(mix={"b": 1})
    batches = train(experiment, trainer, 4)
    assert sorted(trained(batches)) == [0, 1, *range(100, 106)]
    assert lab.admin.stats(experiment.name).wasted == 0


def test_an_evaluation_comes_first_reaches_judges_and_is_never_trained_on(lab, tmp_path):
    experiment, trainer = lab.started(4, drop_constant_groups=True, requires=["teacher"])
    held_out = lab.tasks(2, first=50)
    trainer.evaluate(held_out, episodes=3)
    trainer.evaluate(held_out, episodes=3)
    for task in (50, 51):
        job = next(experiment.jobs())
        assert (task_of(job), job.evaluation, len([*map(speak, job.episodes)])) == (task, True, 3)
        assert job.finish([1.0] * 3 if task == 50 else [0.0, None, None])
    assert [(one.finished, one.total, one.mean_reward) for one in experiment.evaluations()] == [(6, 6, 0.75)]
    batch = lab.service.consumer(experiment.name, reader="judge", groups=2, tensors="numpy").read()
    assert {one.info["evaluation"] for one in batch} == {job.version.id}
    batch.set(reward=[None] * 4 + [0.0, 0.0])
    [evaluation] = experiment.evaluations()
    assert (evaluation.step, evaluation.tasks, evaluation.mean_reward) == (0, held_out, 0.5)

    assert explore(experiment, lambda one: speak(one).finish(one.run, teacher=1)) == [0, 0, 1, 1, 2, 2, 3, 3]
    assert trained(trainer) == [0, 1, 2, 3]
    assert lab.admin.stats(experiment.name).wasted == 0
    for asked, count in (({}, 8), ({"evaluation": True}, 6)):
        rollq.export(experiment.name, path := tmp_path / f"{count}.jsonl", **asked, **lab.service.options)
        assert len(path.read_text().splitlines()) == count


def test_settings_are_checked_and_compared(lab_sqlite, caplog):
    lab = lab_sqlite
    experiment, tasks = lab.experiment(), lab.tasks(1)
    usual = {"tasks": tasks, "group_size": 2, "groups_per_step": 2}
    for settings, cause in [
        ({"group_size": 2}, "needs tasks and groups_per_step"),
        (usual | {"group_size": 1, "drop_constant_groups": True}, "would drop every group"),
        (usual | {"mix": {"other": 1}}, "has no tasks"),
        (usual | {"advantage_fn": "ppo"}, "not one of those"),
        (usual | {"temperature": 0}, "temperature"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            rollq.Experiment("e", **settings)
    stored = experiment.config().model_dump(exclude={"name"})
    for name, settings, error, cause in [
        (unique(), {}, UnknownBuffer, "no experiment"),
        (unique(), usual | {"tasks": unique()}, UnknownBuffer, "no task buffer"),
        (unique(), usual | {"tasks": experiment.name}, InvalidInput, "not tasks"),
        (tasks, {}, InvalidInput, "not an experiment"),
        (experiment.name, stored | {"seed": 5}, ConfigConflict, "seed is None, not 5"),
    ]:
        with pytest.raises(error, match=cause):
            lab.open(name, **settings).config()
    with pytest.raises(ConfigConflict, match="group_size cannot change"):
        experiment.update(group_size=4)
    assert (
        lab.open(experiment.name, **stored | {"epochs": 3, "advantage_fn": {"name": "grpo"}}).config().epochs
        == 1
    )
    assert "epochs is 1, not 3" in caplog.text


def test_the_commands(lab_sqlite):
    lab, name = lab_sqlite, unique()
    rq, tasks = lab.service, f"a={lab.tasks(4)},b={lab.tasks(4)}"
    rq._buffers.append(name)
    flags = "--tasks", tasks, "--group-size", 2, "--groups-per-step", 2, "--seed", "none"
    rule = {"name": "rec", "args": {"std_normalize": True}}
    created = as_json(rq, "experiments", "create", name, *flags, "--advantage-fn", json.dumps(rule))
    assert (created["mix"], created["seed"], created["advantage_fn"]) == ({"a": 1, "b": 1}, None, rule)
    assert (
        as_json(rq, "experiments", "update", name, "--epochs", "none", "--retention-bytes", "1KiB")["epochs"]
        is None
    )

    experiment = lab.open(name)
    trainer = lab.trainer(experiment)
    trainer.publish(0, "0")
    trainer.evaluate(lab.tasks(1))
    experiment.deal().fail("[red]\x1b[2J")
    assert Counter(one.source for one in train(experiment, trainer, 1)[0]) == {"a": 2, "b": 2}
    for command in (("experiments", "show"), ("status",)):
        shown = unwrapped(invoke(rq, *command, name).stdout)
        assert "published step 1, as v1-" in shown
        assert r"last failure [red]\x1b[2J" in shown
    assert as_json(rq, "experiments", "show", name)["evaluations"][0]["finished"] == 1
    assert lab.admin.stats(name).metrics()["buffer/experiment/failed_attempts"] == 1

    invoke(rq, "experiments", "rollback", name, 0, answer="n\n", code=1)
    assert lab.stats(experiment).rollbacks == 0
    invoke(rq, "experiments", "rollback", name, 0, "--yes")
    assert (lab.stats(experiment).rollbacks, lab.stats(experiment).version) == (1, None)
    invoke(rq, "experiments", "end", name, "--yes")
    assert list(experiment.episodes()) == []
