"""An operator of your own."""

from rollq import Operator


class LengthPenalty(Operator):
    def __init__(self, per_token=0.001):
        self.per_token = per_token

    def process(self, experiences):
        lengths = [len(one.tokens) - one.prompt_length for one in experiences]
        for one, length in zip(experiences, lengths, strict=True):
            one.reward -= self.per_token * length
        return experiences, {"longest_response": max(lengths, default=0)}
