"""The game, which is to say five digits backwards, and a tiny model that learns it from rewards alone."""

import torch
from torch import nn
from torch.distributions import Categorical

DIGITS = 10
LENGTH = 5
WIDTH = 64


def reward(prompts, answers):
    """The share of digits that are right."""
    return (answers == prompts.flip(1)).float().mean(1)


class Policy(nn.Module):
    """Each place of the answer attends to the prompt, and must find out where to look and what to say."""

    def __init__(self):
        super().__init__()
        self.digits = nn.Embedding(DIGITS, WIDTH)
        self.attention = nn.Parameter(torch.zeros(LENGTH, LENGTH))
        self.head = nn.Linear(WIDTH, DIGITS)
        nn.init.zeros_(self.head.weight)

    def forward(self, prompts):
        return Categorical(logits=self.head((4 * self.attention).softmax(1) @ self.digits(prompts)))

    @torch.no_grad()
    def answer(self, prompts):
        """Sampled answers, and the log-probabilities of their digits."""
        choices = self(prompts)
        answers = choices.sample()
        return answers, choices.log_prob(answers)
