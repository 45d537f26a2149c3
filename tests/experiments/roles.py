"""The processes of a whole run. Each says what it does, in lines of JSON, and may be killed at any moment.

A version's weights are a number that is never used again, and every sampled token is that number.
"""

import json
import os
import random
import sys
import threading
import time

import rollq

LEASE = 2


def say(event, **facts):
    os.write(1, f"{json.dumps({'event': event, 'at': time.time(), **facts})}\n".encode())


def reward_of(task, run):
    """A third of the tasks get the same reward in every episode."""
    return float(task % 3 and run)


def play(episode, say):
    task, weights = episode.task.raw_task["n"], int(episode.version.weights)
    name = episode.id.rpartition(".")[0]
    say("dealt", name=name, attempt=episode.id, turns=len(episode.turns), state=episode.state)
    turns = random.Random(task).randint(3, 12) if episode.source == "agent" else 1
    for turn in range(len(episode.turns), turns):
        context = [*episode.turns[-1].prompt_ids, *episode.turns[-1].response_ids, 0] if turn else [task]
        episode.add_turn(context, [weights], [-1.0])
        if turn % 4 == 2 and episode.save(turn + 1):
            say("saved", name=name, turns=turn + 1)
    reward = reward_of(task, episode.run)
    if episode.source == "late":
        say("to grade", episode=episode.id, reward=reward)
    if episode.finish(reward if episode.source == "single" else None):
        say("finished", name=name)


def explorer(name, say=say, **connection):
    with rollq.Experiment(name, **connection) as experiment:
        say("started", of=experiment.config().name)
        for episode in experiment.episodes(lease=LEASE):
            with episode:
                play(episode, say)


def judge(name, say=say, **connection):
    reader = rollq.ReaderConfig("judge", sources=["agent"])
    with rollq.Consumer(
        name, reader=reader, name="judge", groups=1, tensors="numpy", **connection
    ) as consumer:
        say("started", at_batch=consumer.state_dict()["next"])
        for batch in consumer:
            say("judged", sources=[one.source for one in batch])
            batch.set(reward=[reward_of(int(one.tokens[0]), one.eid.run) for one in batch])


def trainer(name, start, launch, steps, say=say, **connection):
    """Two ranks. A barrier stands in for their collectives."""
    start, launch, barrier = int(start), int(launch), threading.Barrier(2)

    def rank(number):
        ranks = {"dp_rank": number, "dp_size": 2, "launch": str(launch)}
        with experiment.trainer(start, **ranks, prefetch=1, tensors="numpy") as trainer:
            trainer.publish(start, str(launch * 1000 + start))
            say("started", launch=launch)
            for batch in trainer:
                episodes = [
                    (
                        one.source,
                        int(one.tokens[0]),
                        one.eid.run,
                        one.reward,
                        one.tokens[1:][one.action_mask].tolist(),
                    )
                    for one in batch
                ]
                say("trained", launch=launch, step=batch.step, episodes=episodes)
                barrier.wait()
                trainer.publish(batch.step, str(launch * 1000 + batch.step))
                if batch.step % 5 == 0:
                    trainer.saved(batch.step)
                if batch.step == int(steps):
                    return

    with rollq.Experiment(name, **connection) as experiment:
        other = threading.Thread(target=rank, args=(1,), daemon=True)
        other.start()
        rank(0)
        other.join()


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
