"""Plays the game with the trainer's latest weights, and writes every rollout to rollq."""

import itertools
import sys

import torch
from policy import DIGITS, LENGTH, Policy, reward

from rollq import EID, Experience, Pipeline

RUNS = 8


def spell(digits):
    return "".join(map(str, digits.tolist()))


def roll_out(policy, name, turn):
    """One group: several answers to one prompt."""
    prompts = torch.randint(DIGITS, (LENGTH,)).repeat(RUNS, 1)
    answers, logprobs = policy.answer(prompts)
    tokens, rewards = torch.cat([prompts, answers], 1), reward(prompts, answers).tolist()
    return [
        Experience(
            eid=EID(batch=name, task=turn, run=run),
            tokens=tokens[run],
            prompt_length=LENGTH,
            logprobs=logprobs[run],
            reward=rewards[run],
            prompt_text=spell(prompts[run]),
            response_text=spell(answers[run]),
            info={"explorer": name},
        )
        for run in range(RUNS)
    ]


def explore(name, url, weights):
    policy = Policy()

    def load_latest():
        latest = torch.load(weights)
        policy.load_state_dict(latest["policy"])
        return latest["version"]

    # The pipeline gives each rollout its advantage within its group.
    with Pipeline("rollouts", url=url, advantage_fn="grpo", acquire=False) as pipeline:
        for turn in itertools.count():
            # This waits until the trainer will have a use for the group, and loads new weights meanwhile.
            with pipeline.reserve(load_latest) as slot:
                pipeline.process(roll_out(policy, name, turn), slot=slot)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.seed()
    explore(*sys.argv[1:])
