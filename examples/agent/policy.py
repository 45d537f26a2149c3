"""A tiny language model, whose every message is one word, and its chat template."""

import json

import torch
from torch import nn

BOXES = ["A", "B", "C", "D"]
COLOURS = ["red", "green", "blue", "yellow"]
CALLS = {f"<open {box}>": box for box in BOXES}
WORDS = ["<unknown>", "<user>", "<assistant>", "<tool>", *BOXES, *COLOURS, *CALLS]


def encode(messages):
    """A role and a word for each message. Of a text, the model sees the last word."""
    words = []
    for message in messages:
        if message.get("tool_calls"):
            word = f"<open {json.loads(message['tool_calls'][0]['function']['arguments'])['box']}>"
        else:
            word = message["content"].rstrip("?").rpartition(" ")[2]
        words += [f"<{message['role']}>", word]
    return [WORDS.index(word) if word in WORDS else 0 for word in [*words, "<assistant>"]]


class Policy(nn.Module):
    """Predicts a token from the two before it."""

    def __init__(self, width=32):
        super().__init__()
        self.embedding = nn.Embedding(len(WORDS), width)
        self.head = nn.Linear(2 * width, len(WORDS))
        nn.init.normal_(self.head.weight, std=0.01)

    def forward(self, tokens, temperature=1.0):
        """At each place, the log-probabilities of the next token."""
        embedded = self.embedding(tokens)
        return (self.head(torch.cat([embedded.roll(1, 0), embedded], 1)) / temperature).log_softmax(1)
