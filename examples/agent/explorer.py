"""Gives the agent each episode's key, and judges what it did."""

import random
import sys
from concurrent.futures import ThreadPoolExecutor

from agent import ask
from openai import OpenAI

import rollq

AGENTS = 8


def play(client, task):
    """Half for looking into the right box, and half for naming the ball that is there."""
    # The balls are dealt anew each time, so that only the tool can tell.
    balls, opened = dict(zip(task["boxes"], random.sample(task["colours"], k=4), strict=True)), []

    def open_box(box):
        opened.append(box)
        return balls[box]

    answer = ask(client, f"What colour is the ball in box {task['box']}?", open_box)
    looked = task["box"] in opened
    return 0.5 * looked + 0.5 * (looked and answer == balls[task["box"]])


def explore(experiment, client):
    for episode in experiment.episodes():
        with episode:
            episode.finish(reward=play(client.with_options(api_key=episode.key), episode.task.raw_task))


if __name__ == "__main__":
    name, gateway = sys.argv[1:]
    client = OpenAI(base_url=f"{gateway}/v1", api_key="each episode has its own")
    with rollq.Experiment(name) as experiment, ThreadPoolExecutor(AGENTS) as threads:
        print("explorer ready", flush=True)
        list(threads.map(explore, [experiment] * AGENTS, [client] * AGENTS))
