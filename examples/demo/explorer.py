"""Plays the game with the trainer's latest weights, a group of episodes at a time."""

import sys

import torch
from policy import Policy, reward

import rollq


def explore(name, experiment):
    policy, loaded = Policy(), None
    # This waits until the trainer will have a use for another group.
    for job in experiment.jobs():
        with job:
            if job.version != loaded:
                policy.load_state_dict(torch.load(job.version.weights))
                loaded = job.version
            prompt = torch.tensor(job.task.raw_task["digits"])
            prompts = prompt.repeat(len(job.episodes), 1)
            answers, logprobs = policy.answer(prompts)
            for run, episode in enumerate(job.episodes):
                episode.add_turn(prompt, answers[run], logprobs[run])
            job.finish(reward(prompts, answers).tolist(), explorer=[name] * len(job.episodes))


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.seed()
    name, experiment_name, url = sys.argv[1:]
    with rollq.Experiment(experiment_name, url=url) as experiment:
        explore(name, experiment)
