import numpy as np

from tests.experiments.support import Lab


def test_an_experiments_tasks_and_episodes_may_lie_in_the_store(placed):
    lab, tasks = Lab(placed), placed.buffer(kind="task")
    placed.producer(tasks).write([{"n": n, "text": "x" * 200_000} for n in range(3)])
    experiment, trainer = lab.started(tasks, group_size=200, groups_per_step=3)
    response = np.arange(1000)
    for n, job in zip(range(3), experiment.jobs(), strict=False):
        assert job.task.raw_task["n"] == n
        for episode in job.episodes:
            episode.add_turn([n], response + episode.run, np.full(1000, -1.0))
        assert job.finish(range(200))
    assert all(placed.admin.stats(name).store_bytes for name in (tasks, experiment.name))
    assert [one.tokens[-1] for one in trainer.read()] == [*range(999, 1199)] * 3
