"""From an episode's turns to its branches.

A turn whose prompt begins with a branch's tokens extends that branch; any other begins a new one. So every
branch is a sequence that the engine really saw, and each sampled token is in the loss of exactly one.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollq.core.packing import unpack
from rollq.experiments.deltas import Cause, Delta
from rollq.experiments.turns import LOGPROB, TOKEN, Turn
from rollq.items.arrays import Array, ArrayReader, as_numpy
from rollq.items.values import restore


@dataclass(slots=True)
class _Placed:
    """A turn within its branch."""

    index: int
    end: int
    logprobs: Array
    trainable: Array
    conversation: list[bytes]
    truncated: bool

    @property
    def start(self) -> int:
        return self.end - len(self.logprobs)


@dataclass(slots=True, eq=False)
class Branch:
    cause: Cause
    tokens: Array
    routing: Array | None
    turns: list[_Placed] = field(default_factory=list)

    def begins(self, prompt: Array) -> bool:
        length = len(self.tokens)
        # Most branches differ in their last token already.
        return (
            length <= len(prompt)
            and self.tokens[-1] == prompt[length - 1]
            and np.array_equal(self.tokens, prompt[:length])
        )

    def document(self) -> dict[str, Any]:
        """The fields of its experience that the turns decide."""
        first = self.turns[0]
        logprobs, mask = first.logprobs, first.trainable
        if len(self.turns) > 1:
            response = len(self.tokens) - first.start
            logprobs, mask = np.zeros(response, LOGPROB), np.zeros(response, bool)
            for turn in self.turns:
                span = slice(turn.start - first.start, turn.end - first.start)
                logprobs[span], mask[span] = turn.logprobs, turn.trainable
        said = next((turn.conversation for turn in reversed(self.turns) if turn.conversation), None)
        return {
            "tokens": self.tokens,
            "prompt_length": first.start,
            "logprobs": logprobs,
            "action_mask": mask,
            "routed_experts": self.routing,
            "truncate_status": "response_truncated" if any(turn.truncated for turn in self.turns) else None,
            "tools": said and _opened(said[0]),
            "messages": said and [_opened(message) for message in said[1:]],
        }


def _opened(packed: bytes) -> Any:
    return restore(unpack(packed), ArrayReader(as_numpy, 0))


def branches_of(deltas: Iterable[Delta]) -> list[Branch]:
    """In the order in which they began."""
    branches: list[Branch] = []
    placed: dict[bytes, tuple[Branch, _Placed]] = {}
    for index, delta in enumerate(deltas):
        tokens, routing = np.frombuffer(delta.tokens, TOKEN), None
        if delta.routing:
            routing = np.frombuffer(delta.routed, delta.routing[0]).reshape(-1, *delta.routing[1])
        if kept := delta.kept_tokens.length:
            base = placed[delta.kept_tokens.turn][0]
            tokens, routing = np.concatenate((base.tokens[:kept], tokens)), _joined(base, kept - 1, routing)
        conversation = delta.conversation
        if kept := delta.kept_conversation.length:
            conversation = placed[delta.kept_conversation.turn][1].conversation[:kept] + conversation
        logprobs, trainable = np.frombuffer(delta.logprobs, LOGPROB), np.frombuffer(delta.trainable, bool)
        turn = _Placed(index, len(tokens), logprobs, trainable, conversation, delta.truncated)

        prompt = tokens[: turn.start]
        if fitting := [branch for branch in branches if branch.begins(prompt)]:
            branch = max(fitting, key=lambda branch: len(branch.tokens))
            known = len(branch.tokens) - 1
            # The earlier tokens keep the routing that they were sampled with.
            branch.routing = _joined(branch, known, None if routing is None else routing[known:])
            branch.tokens = tokens
        else:
            # Two calls that were made at once may both have counted on extending one branch.
            cause = "conversation" if branches and delta.cause == "first" else delta.cause or "conversation"
            branches.append(branch := Branch(cause, tokens, routing))
        branch.turns.append(turn)
        placed[delta.id] = branch, turn
    return branches


def _joined(branch: Branch, rows: int, more: Array | None) -> Array | None:
    return None if more is None or branch.routing is None else np.concatenate((branch.routing[:rows], more))


def turns_of(deltas: Iterable[Delta]) -> list[Turn]:
    """The turns as they were given, but for log-probabilities that were not finite, which are 0."""
    turns = {
        turn.index: Turn(
            branch.tokens[: turn.start],
            branch.tokens[turn.start : turn.end],
            turn.logprobs,
            turn.trainable,
            [_opened(message) for message in turn.conversation[1:]] if turn.conversation else None,
            turn.truncated,
        )
        for branch in branches_of(deltas)
        for turn in branch.turns
    }
    return [turns[index] for index in sorted(turns)]
