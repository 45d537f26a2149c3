import asyncio
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import rollq
from rollq import InvalidInput, ReadTimeout, TooLarge
from rollq.core.limits import MAX_STATE_BYTES
from tests.experiments.support import answer, explore, speak, take, task_of, tasks_of, train
from tests.support.service import eventually, experience


def test_an_episode_is_stored_as_its_branches(lab):
    experiment, trainer = lab.started(groups_per_step=1)
    first, second = take(experiment, 2)
    assert (first.version.step, first.version.weights, first.task.raw_task) == (0, "0", {"n": 0})
    first.add_turn([1, 2], [3], [-0.5])
    first.add_turn([9], [8, 7], [-1.0, -1.0], trainable=False)
    first.add_turn([1, 2, 3, 4], [5], [-0.25], version=first.version)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(first.finish, 1.0, solved=True, scores=torch.ones(2), info={"a": 1}).result()
    answer(second)

    main, aside = trainer.read().episodes[0]
    assert (main.tokens.tolist(), main.action_mask.tolist()) == ([1, 2, 3, 4, 5], [True, False, True])
    assert [(one.eid.run, one.eid.step, one.info["branch"]) for one in (main, aside)] == [
        (0, 0, "first"),
        (0, 1, "conversation"),
    ]
    assert (main.info["episode"], main.info["turns"], main.info["a"]) == (first.id, 2, 1)
    assert main.fields["solved"] is True
    assert aside.fields["scores"].tolist() == [1, 1]


def test_a_job_finishes_its_episodes_in_one_call(lab):
    experiment, trainer = lab.started(group_size=4, groups_per_step=1)
    with next(experiment.jobs()) as job:
        for episode in job.episodes[:3]:
            speak(episode)
        # One is lost behind the job's back, and one has no turn.
        assert experiment.fail(job.episodes[1].id, "lost")
        assert not job.finish(torch.tensor([0.0, 9.0, 2.0, 9.0]), note=list("abcd"))
    with next(experiment.jobs()) as rest:
        assert (task_of(rest), [speak(one).run for one in rest.episodes]) == (0, [1, 3])
        assert rest.finish([1, 3], note=["B", "D"])
    assert sorted((one.reward, one.fields["note"]) for one in trainer.read()) == list(enumerate("aBcD"))


def test_every_way_to_fail_deals_the_episode_again_and_none_is_a_reward(lab_clocked):
    lab = lab_clocked
    experiment, trainer = lab.started(groups_per_step=1, max_staleness=0, max_attempts=9, hold_timeout=500)
    answer(experiment.deal())
    ids = []

    def again(**options):
        episode = experiment.deal(**options)
        assert (task_of(episode), episode.run, episode.turns) == (0, 1, [])
        ids.append(episode.id)
        return episode

    assert speak(again()).fail("the tool broke")
    with pytest.raises(KeyError), again() as episode:
        raise KeyError(episode.key)
    with again():
        pass
    assert not again().finish(1.0)
    silent = speak(again(lease=10))
    lab.service.advance(11)
    assert not silent.finish(1.0)
    slow = speak(again(lease=5000))
    lab.service.advance(400)
    assert experiment.renew(slow.id)
    lab.service.advance(101)
    assert not any([experiment.renew(slow.id), slow.save(), slow.finish(1.0), experiment.reward(slow.id, 1)])
    answer(again())

    assert [one.reward for one in trainer.read()] == [0.0, 1.0]
    failed = experiment.history().attempts
    assert [one.id for one in failed] == ids[:-1]
    assert len(set(ids)) == 7
    assert [one.reason for one in failed[:2]] == ["the tool broke", "KeyError: '<key>'"]


def test_an_explorer_that_lives_keeps_its_lease_and_one_that_closes_gives_it_back(lab_sqlite):
    experiment, _ = lab_sqlite.started()
    with lab_sqlite.open(experiment.name) as explorer:
        [kept] = take(explorer, 1, lease=1)
        lapsing = experiment.deal(lease=1.5)
        eventually(lambda: lab_sqlite.stats(experiment).failed_attempts)
    ended = {one.id: one.state for one in experiment.history().attempts}
    assert (ended[lapsing.id], ended[kept.id]) == ("failed", "cancelled")


def test_a_group_goes_on_without_an_episode_unless_too_few_are_left(lab):
    experiment, trainer = lab.started(group_size=3, max_attempts=2)
    broken = {(0, 1), (1, 0), (1, 2)}
    played = explore(
        experiment, lambda one: one.fail("no") if (task_of(one), one.run) in broken else answer(one)
    )
    assert (played.count(0), played.count(1)) == (4, 5)
    batch = trainer.read()
    assert (tasks_of(batch), batch.total_episodes) == ([0, 2], 5)
    assert (lab.stats(experiment).failed_groups, lab.stats(experiment).failed_attempts) == (1, 6)


def test_the_next_attempt_goes_on_from_the_last_save(lab):
    experiment, trainer = lab.started(group_size=1, groups_per_step=1, max_staleness=0)
    # Both need several messages.
    prompt, state = np.arange(400_000), {"files": b"x" * 1_500_000, "at": (1, np.arange(2))}
    episode = experiment.deal()
    episode.add_turn(prompt, [1], [-1.0], messages=[{"role": "user", "content": "hi"}])
    assert episode.save("early")
    episode.add_turn(np.append(prompt, [1, 2]), [3], [-3.0])
    assert episode.save(state)
    episode.add_turn(np.append(prompt, [1, 2, 3]), [4], [-4.0])
    episode.fail("preempted")
    experiment.deal().fail("and again, without a save")

    episode = experiment.deal()
    assert [(len(one.prompt_ids), one.response_ids.tolist()) for one in episode.turns] == [
        (400_000, [1]),
        (400_002, [3]),
    ]
    assert episode.turns[0].messages == [{"role": "user", "content": "hi"}]
    assert (episode.state["files"], episode.state["at"][1].tolist()) == (state["files"], [0, 1])
    episode.add_turn(np.append(prompt, [1, 2, 3]), [5], [-5.0])
    assert episode.finish(1.0)
    [stored] = trainer.read()
    assert (stored.tokens[400_000:].tolist(), stored.logprobs.tolist()) == ([1, 2, 3, 5], [-1, 0, -3, -5])


def test_a_reward_may_come_from_anywhere_and_the_first_wins(lab):
    experiment, trainer = lab.started(group_size=3, groups_per_step=1)
    early, late, judged = map(speak, take(experiment, 3))
    grader = lab.open(experiment.name)
    assert grader.reward(early.id, 5)
    assert grader.reward(early.id, 6)
    assert early.finish(7.0)
    judged.add_turn([8], [9], [-1.0])
    assert late.finish()
    assert judged.finish()
    assert grader.reward(late.id, 1)
    assert grader.reward(late.id, 2)

    batch = lab.service.consumer(experiment.name, reader="judge", groups=1, tensors="numpy").read()
    with pytest.raises(InvalidInput, match="must be finite"):
        batch.set(reward=[None, None, None, math.inf])
    batch.set(reward=[None, None, 100.0, None])
    with pytest.raises(ReadTimeout, match="awaits 1 reward"):
        trainer.read(timeout=0)
    batch.set(reward=[None, None, None, 3.0])
    assert [one.reward for one in trainer.read()] == [5, 1, 3, 3]


def test_bad_input_is_refused_in_the_caller_and_loses_nothing(lab):
    experiment, trainer = lab.started(groups_per_step=1)
    job = next(experiment.jobs())
    episode, other = map(speak, job.episodes)
    foreign = lab.started()[0].deal().version
    for refused, error, cause in [
        (lambda: episode.add_turn([1], [2, 3], [-1.0]), InvalidInput, "logprobs has length 1"),
        (
            lambda: episode.add_turn([1], [2], [-1.0], version="step-7"),
            InvalidInput,
            "no version with the id",
        ),
        (lambda: episode.add_turn([1], [2], [-1.0], version=foreign), InvalidInput, "no version with the id"),
        (lambda: episode.add_turn([1], [2], [-1.0], version=0), InvalidInput, "takes episode.version"),
        (lambda: episode.finish(math.nan), InvalidInput, "reward must be finite"),
        (lambda: episode.finish(1.0, tokens=[1]), InvalidInput, "cannot set 'tokens'"),
        (lambda: episode.finish(1.0, env=object()), InvalidInput, "cannot store"),
        (
            lambda: episode.finish(1.0, teacher_logprobs=[0.0] * 5),
            InvalidInput,
            "teacher_logprobs has length 5",
        ),
        (lambda: episode.save(b"x" * (MAX_STATE_BYTES + 1)), TooLarge, "the state has"),
        (lambda: job.finish([1.0]), InvalidInput, "the job has 2 episodes"),
        (lambda: job.finish([1.0, math.inf]), InvalidInput, "reward must be finite"),
        (lambda: experiment.reward(episode.id, math.nan), InvalidInput, "reward must be finite"),
        (lambda: experiment.reward("3", 1.0), InvalidInput, "not an episode's id"),
        (lambda: experiment.deal(["maths"]), InvalidInput, "no source 'maths'"),
        (lambda: pickle.dumps(episode), InvalidInput, "belongs to the process"),
    ]:
        with pytest.raises(error, match=cause):
            refused()
    assert job.finish([1.0, 0.0])
    for again in (episode.finish, job.finish, other.save, lambda: speak(other)):
        with pytest.raises(InvalidInput, match="finished already"):
            again()
    assert [(one.tokens.tolist(), one.reward) for one in trainer.read()] == [
        ([0, 0, 0], 1.0),
        ([0, 0, 1], 0.0),
    ]


def test_nothing_but_its_own_calls_steers_an_experiment(lab_sqlite):
    lab = lab_sqlite
    experiment, trainer = lab.started()
    name, source = experiment.name, next(iter(experiment.config().tasks))
    producer = lab.service.producer(name, source=source)
    for refused in (
        lambda: producer.write([experience(task="a", reward=1.0)]),
        lambda: producer.reserve(0),
        producer.acquire,
        lambda: lab.service.consumer(name, groups=1).read(model_version=0),
        lambda: lab.admin.update_buffer(name, pace=None),
        lambda: lab.admin.update_buffer(name, max_held=1),
        lambda: lab.admin.reset(name),
        lambda: lab.admin.drop_consumer(name, "trainer"),
    ):
        with pytest.raises(InvalidInput, match="is an experiment"):
            refused()
    assert len(train(experiment, trainer)) == 4


def test_an_engine_that_is_down_for_ten_minutes_costs_one_steps_tasks(lab_clocked):
    lab = lab_clocked
    experiment, trainer = lab.started(10, groups_per_step=3)
    held = take(experiment, 12)
    for episode in held:
        episode.fail("connection refused")
    while not lab.stats(experiment).outage:
        experiment.deal().fail("connection refused")
    probes = 0
    # Ten minutes, of which the first seconds show that the pauses grow.
    for pause in [0.5] * 8 + [60] * 10:
        if episode := experiment.deal():
            assert experiment.deal() is None
            probes += episode.fail("connection refused")
        lab.service.advance(pause)
    assert 12 <= probes < 18
    with pytest.raises(ReadTimeout, match=r"one at a time.*connection refused"):
        trainer.read(timeout=0)

    lab.service.advance(30)
    trained = [task for batch in train(experiment, trainer) for task in tasks_of(batch)]
    assert sorted(trained) == list(range(3, 10))


def test_tasks_that_always_fail_do_not_pass_for_an_outage_for_good(lab):
    experiment, trainer = lab.started(6, groups_per_step=1, max_staleness=0, max_attempts=1)
    for episode in experiment.episodes():
        if task_of(episode) < 2:
            episode.fail("poison")
        else:
            answer(episode)
            if episode.run:
                break
    assert tasks_of(trainer.read()) == [2]


async def test_the_async_twins_run_a_whole_experiment(lab_sqlite):
    lab = lab_sqlite
    twin = rollq.AsyncExperiment(lab.experiment(5).name, **lab.service.options)

    async def explorer(deals):
        async for dealt in deals:
            async with dealt:
                episodes = getattr(dealt, "episodes", [dealt])
                for episode in episodes:
                    await episode.add_turn([task_of(episode)], [1], [-1.0], version=episode.version.id)
                    assert await episode.save()
                assert await dealt.finish(1.0 if episodes == [dealt] else [1.0] * len(episodes))

    async with pickle.loads(pickle.dumps(twin)) as experiment:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(experiment.episodes()), 0.05)
        exploring = asyncio.gather(explorer(experiment.episodes()), explorer(experiment.jobs()))
        async with experiment.trainer(prefetch=1) as trainer:
            await trainer.publish(0)
            trained = []
            async for batch in trainer:
                trained += tasks_of(batch)
                await trainer.publish(batch.step)
                await trainer.saved(batch.step)
        await exploring
        assert sorted(trained) == list(range(5))
        assert (await experiment.history()).attempts == []
