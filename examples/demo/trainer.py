"""Trains the policy by GRPO on groups of rollouts from rollq."""

import torch
from policy import LENGTH, Policy

from rollq import BufferConfig, Pace, collate

GROUPS = 16
# Explorers may run two steps ahead, and then wait before they generate. So no rollout goes stale.
BUFFER = BufferConfig(name="rollouts", pace=Pace(groups_per_version=GROUPS, max_staleness=2))
CLIP = 0.2
ENTROPY_BONUS = 0.1


class Trainer:
    def __init__(self, weights):
        self.version = 0
        self._weights = weights
        self._policy = Policy()
        self._optimizer = torch.optim.Adam(self._policy.parameters(), lr=0.005)
        self._publish()

    def _publish(self):
        # A rename is atomic, so explorers never see half a file.
        draft = self._weights.with_suffix(".draft")
        torch.save({"version": self.version, "policy": self._policy.state_dict()}, draft)
        draft.replace(self._weights)

    def learn(self, batch):
        padded = collate(batch, pad_token_id=0)
        choices = self._policy(padded.tokens[:, :LENGTH])
        ratio = (choices.log_prob(padded.tokens[:, LENGTH:]) - padded.logprobs).exp()
        gain = torch.min(ratio * padded.advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * padded.advantages)
        self._optimizer.zero_grad()
        (-gain - ENTROPY_BONUS * choices.entropy()).mean().backward()
        self._optimizer.step()
        self.version += 1
        self._publish()
