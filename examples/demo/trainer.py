"""Declares the experiment, and trains the policy by GRPO on its batches."""

import torch
from policy import DIGITS, LENGTH, Policy

import rollq

CLIP = 0.2
ENTROPY_BONUS = 0.1


def declare(url):
    prompts = torch.randint(DIGITS, (2000, LENGTH)).tolist()
    rollq.load("prompts", [{"digits": digits} for digits in prompts], kind="task", url=url)
    # Explorers may run two steps ahead, and then wait before they generate. So no rollout goes stale.
    return rollq.Experiment(
        "backwards", tasks="prompts", group_size=8, groups_per_step=16, max_staleness=2, epochs=None, url=url
    )


class Learner:
    def __init__(self, folder):
        self._folder = folder
        self._policy = Policy()
        self._optimizer = torch.optim.Adam(self._policy.parameters(), lr=0.005)

    def save(self, step):
        """Write the weights where explorers can read them, and return the path."""
        torch.save(self._policy.state_dict(), path := self._folder / f"step-{step}.pt")
        return path

    def learn(self, batch):
        padded = rollq.collate(batch, pad_token_id=0)
        choices = self._policy(padded.tokens[:, :LENGTH])
        ratio = (choices.log_prob(padded.tokens[:, LENGTH:]) - padded.logprobs).exp()
        gain = torch.min(ratio * padded.advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * padded.advantages)
        self._optimizer.zero_grad()
        (-gain - ENTROPY_BONUS * choices.entropy()).mean().backward()
        self._optimizer.step()
