"""Plays the game with the trainer's latest weights, and writes every rollout to rollq."""

import itertools
import sys

import torch
from policy import DIGITS, LENGTH, Policy, reward

from rollq import EID, Experience, Pipeline

PROMPTS = 8
RUNS = 8


def spell(digits):
    return "".join(map(str, digits.tolist()))


def explore(name, url, weights):
    policy = Policy()
    # The pipeline gives each rollout its advantage within its group. A full buffer makes it wait.
    with Pipeline("rollouts", url=url, advantage_fn="grpo", acquire=False) as pipeline:
        for turn in itertools.count():
            latest = torch.load(weights)
            policy.load_state_dict(latest["policy"])
            prompts = torch.randint(DIGITS, (PROMPTS, LENGTH)).repeat_interleave(RUNS, 0)
            answers, logprobs = policy.answer(prompts)
            tokens, rewards = torch.cat([prompts, answers], 1), reward(prompts, answers).tolist()
            pipeline.process(
                [
                    Experience(
                        eid=EID(batch=f"{name}-{turn}", task=row // RUNS, run=row % RUNS),
                        tokens=tokens[row],
                        prompt_length=LENGTH,
                        logprobs=logprobs[row],
                        reward=rewards[row],
                        prompt_text=spell(prompts[row]),
                        response_text=spell(answers[row]),
                        info={"model_version": latest["version"], "explorer": name},
                    )
                    for row in range(len(prompts))
                ]
            )


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.seed()
    explore(*sys.argv[1:])
