"""Explorers, judges, a teacher and a trainer, which share one copy of each rollout.

The game is to count on from a digit: the answer to 7 is 8 9 0 1. A model is a table of logits, with a row
for the last digit and a column for the next.
"""

import contextlib
import itertools
import time

import torch
from torch.distributions import Categorical

from rollq import EID, BufferConfig, Consumer, EndOfStream, Experience, Pace, Producer, collate, new_launch

DIGITS, LENGTH, RUNS, GROUPS = 10, 4, 4, 8
TEACHER = 2 * torch.eye(DIGITS).roll(1, 1)
TEACHER_WEIGHT = 0.5

# The trainer gets a group only once it has both fields. The pace holds explorers back if a judge is slow.
BUFFER = BufferConfig(
    name="rollouts",
    requires=["reward", "ref_logprobs"],
    pace=Pace(groups_per_version=GROUPS, max_staleness=2),
    check_lengths=True,
)


class Weights:
    """Stands for the way that weights reach the explorers, such as a shared disk."""

    def __init__(self):
        self.version, self.logits = 0, torch.zeros(DIGITS, DIGITS)


def logprobs_of(logits, tokens):
    """The log-probability of each token after the first."""
    tokens = tokens.long()
    return logits.log_softmax(-1)[tokens[..., :-1], tokens[..., 1:]]


def explore(name, weights, **connection):
    """Writes rollouts without rewards, until the buffer ends."""
    with Producer(BUFFER, **connection) as producer, contextlib.suppress(EndOfStream):
        for task in itertools.count():
            with producer.reserve(lambda: weights.version) as slot:
                logits, digits = weights.logits, [torch.randint(DIGITS, (1,)).repeat(RUNS)]
                for _ in range(LENGTH):
                    digits.append(Categorical(logits=logits[digits[-1]]).sample())
                slot.write(
                    Experience(
                        eid=EID(batch=name, task=task, run=run),
                        tokens=tokens,
                        prompt_length=1,
                        logprobs=logprobs_of(logits, tokens),
                    )
                    for run, tokens in enumerate(torch.stack(digits, 1))
                )


def judge(**connection):
    """Consumers of one reader share its work. If one dies, its batch goes to another."""
    count = 0
    with Consumer(BUFFER, reader="judge", groups=2, **connection) as consumer:
        for batch in consumer:
            time.sleep(0.02)  # A real judge would call a reward model.
            batch.set(reward=[float((one.tokens.diff() % DIGITS == 1).float().mean()) for one in batch])
            count += len(batch)
    return count


def teach(**connection):
    """Another reader gets every rollout too. This one downloads only the tokens."""
    count = 0
    with Consumer(BUFFER, reader="teacher", batch_size=16, fields=["tokens"], **connection) as consumer:
        for batch in consumer:
            batch.set(ref_logprobs=[logprobs_of(TEACHER, one.tokens) for one in batch])
            count += len(batch)
    return count


def train(steps, weights, **connection):
    """Yields the mean reward of each step."""
    logits = weights.logits.clone().requires_grad_()
    optimizer = torch.optim.SGD([logits], lr=10)
    with Consumer(BUFFER, name="trainer", launch=new_launch(), groups=GROUPS, **connection) as consumer:
        for step in range(steps):
            padded = collate(consumer.read(model_version=step), per_token=["ref_logprobs"])
            logprobs = logprobs_of(logits, padded.tokens)
            # A token is good if its answer beat the rest of its group, or if the teacher likes it more.
            means = torch.zeros(GROUPS).index_add(0, padded.group_ids, padded.rewards) / RUNS
            lead = padded.rewards - means[padded.group_ids]
            advantages = lead[:, None] + TEACHER_WEIGHT * (padded.fields["ref_logprobs"] - logprobs.detach())
            optimizer.zero_grad()
            (-(logprobs - padded.logprobs).exp().clamp(max=2) * advantages).mean().backward()
            optimizer.step()
            weights.logits, weights.version = logits.detach().clone(), step + 1
            yield float(padded.rewards.mean())
