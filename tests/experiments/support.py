"""Experiments whose tokens tell their origin: a prompt is its task, and a response its weights."""

import rollq
from tests.support.service import unique


class Lab:
    """Makes experiments and trainers on a `Service`, which closes and deletes them after the test."""

    def __init__(self, service):
        self.service, self.admin = service, service.admin

    def tasks(self, count, first=0):
        name = self.service.buffer(kind="task")
        self.service.producer(name).write([{"n": n} for n in range(first, first + count)])
        return name

    def open(self, name, **options):
        return self.service._open(rollq.Experiment, name, **options)

    def experiment(self, tasks=8, **settings):
        usual = {"group_size": 2, "groups_per_step": 2, "max_staleness": 1, "seed": None}
        self.service._buffers.append(name := unique("e"))
        experiment = self.open(
            name, tasks=self.tasks(tasks) if isinstance(tasks, int) else tasks, **usual | settings
        )
        experiment.config()
        return experiment

    def trainer(self, experiment, step=0, **options):
        return self.service._clients.enter_context(experiment.trainer(step, **{"tensors": "numpy"} | options))

    def started(self, tasks=8, **settings):
        """An experiment and its trainer, which has published step 0."""
        experiment = self.experiment(tasks, **settings)
        trainer = self.trainer(experiment)
        trainer.publish(0, "0")
        return experiment, trainer

    def stats(self, experiment):
        return self.admin.stats(experiment.name).experiment


def speak(episode, **options):
    episode.add_turn(
        [episode.task.raw_task["n"]], [int(episode.version.weights), episode.run], [-1.0, -2.0], **options
    )
    return episode


def answer(episode):
    assert speak(episode).finish(reward=float(episode.run))


def take(experiment, count, **options):
    episodes = experiment.episodes(**options)
    return [next(episodes) for _ in range(count)]


def explore(experiment, play=answer):
    """Play all that can be dealt now. Returns each one's task."""
    played = []
    while episode := experiment.deal():
        play(episode)
        played.append(task_of(episode))
    return played


def task_of(episode):
    return episode.task.raw_task["n"]


def tasks_of(batch):
    return [int(group[0].tokens[0]) for group in batch.groups]


def weights_of(batch):
    return {int(one.tokens[1]) for one in batch}


def train(experiment, trainer, steps=None, *, offset=0, save=False):
    """Take turns at exploring and training. A version's weights are its step plus `offset`."""
    batches = []
    while len(batches) != steps:
        explore(experiment)
        if (batch := next(trainer, None)) is None:
            break
        trainer.publish(batch.step, str(batch.step + offset))
        if save:
            trainer.saved(batch.step)
        batches.append(batch)
    return batches
