"""A turn as what it adds to earlier ones, so that storing it does not cost its whole context.

Each turn leaves a few *marks*: the lengths and digests of its tokens and of its conversation. They are all
that the next turn needs to find what it repeats, so a process that has none of the earlier turns can do it.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct
from xxhash import xxh3_64_digest, xxh3_128

from rollq.core.errors import InvalidInput, TooLarge
from rollq.core.limits import MAX_EPISODE_BYTES, MAX_TURNS
from rollq.core.packing import Bytes, pack, unpacker
from rollq.experiments.turns import Sample

Cause = Literal["first", "drift", "reasoning", "conversation"]
"""Why a branch began: it is the episode's first; the same text came as other tokens; earlier reasoning
was left out of the prompt; or it is another conversation, such as a sub-agent's or one after compaction."""
Mark = tuple[int, bytes]
Routing = tuple[str, tuple[int, ...]]
"""The dtype of routed experts, and the shape of one row."""

# A template that drops reasoning also drops the tokens that invited it, at the very end of the prompt.
_INVITATION_TOKENS = 16
_THOUGHT_ENDS = "</think>"


class Marks(Struct, array_like=True, gc=False):
    id: bytes
    extends: bytes | None
    """The turn whose branch this one goes on with."""
    tokens: list[Mark]
    """Of all its tokens, and then of most of its prompt."""
    conversation: list[Mark]
    """With its reply, and without."""
    gist: Mark | None
    reasoned: bool
    routing: Routing | None
    size: int


class Kept(Struct, array_like=True, gc=False):
    """The beginning of an earlier turn's tokens or conversation."""

    turn: bytes = b""
    length: int = 0


class Delta(Struct, array_like=True, gc=False):
    id: bytes
    cause: Cause | None
    """None if it extended a branch when it was made."""
    version: int
    """The step of the oldest weights that it came from."""
    truncated: bool
    kept_tokens: Kept
    tokens: bytes
    logprobs: bytes
    trainable: bytes
    routing: Routing | None
    routed: bytes
    """The rows from that of the last kept token on."""
    kept_conversation: Kept
    conversation: list[bytes]


unpack_marks: Callable[[Bytes], list[Marks]] = unpacker(list[Marks], "marks of turns")
_unpack_deltas = unpacker(list[Delta], "turns")


def seal(deltas: Sequence[Delta]) -> bytes:
    body = pack(deltas)
    return xxh3_64_digest(body) + body


def unseal(record: bytes) -> list[Delta]:
    body = memoryview(record)[8:]
    if xxh3_64_digest(body) != record[:8]:
        raise InvalidInput("the checksum of a stored turn does not match")
    deltas: list[Delta] = _unpack_deltas(body)
    return deltas


def _digests(cut: Callable[[int, int], Bytes], total: int, lengths: Iterable[int]) -> dict[int, bytes]:
    """The digest of each beginning of these lengths, in one pass."""
    digests, running, done = {}, xxh3_128(), 0
    for length in sorted({length for length in lengths if 0 < length <= total}):
        running.update(cut(done, length))
        digests[length], done = running.digest(), length
    return digests


def _digests_of(parts: Sequence[bytes], lengths: Iterable[int]) -> dict[int, bytes]:
    return _digests(lambda start, stop: b"".join(parts[start:stop]), len(parts), lengths)


def _longest(marks: Iterable[tuple[bytes, Mark]], digests: Mapping[int, bytes], most: int) -> Kept:
    kept = Kept()
    for turn, (length, digest) in marks:
        if kept.length < length <= most and digests.get(length) == digest:
            kept = Kept(turn, length)
    return kept


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(str(part.get("text", "") if isinstance(part, Mapping) else part) for part in content)
    return "" if content is None else str(content)


def _gists(messages: Sequence[Any]) -> tuple[list[bytes], bool]:
    """What was said, less what harnesses drop or spell anew: reasoning, and the arguments of tools.

    Also whether there was any reasoning.
    """
    gists, reasoned = [], False
    for given in messages:
        message = given if type(given) is dict or isinstance(given, Mapping) else {"content": given}
        text = content if type(content := message.get("content")) is str else _text(content)
        # A search for one character is far quicker, and most texts fail it.
        if "<" in text and _THOUGHT_ENDS in text:
            text, reasoned = text.rpartition(_THOUGHT_ENDS)[2], True
        reasoned = reasoned or bool(message.get("reasoning_content") or message.get("reasoning"))
        gists.append(pack((str(message.get("role")), text.strip())))
    return gists, reasoned


class Outline:
    """The marks of an episode's turns so far."""

    def __init__(self, marks: Iterable[Marks] = ()) -> None:
        self.marks = list(marks)

    def delta(self, sample: Sample, version: int) -> tuple[Delta, Marks]:
        """Describe the next turn. The outline does not change."""
        tokens, conversation, prompt = sample.tokens, sample.conversation, sample.prompt_length
        own_tokens, own_parts = [len(tokens), prompt - _INVITATION_TOKENS], [len(conversation)]
        own_parts.append(len(conversation) - 1)
        token_marks = [(turn.id, mark) for turn in self.marks for mark in turn.tokens]
        part_marks = [(turn.id, mark) for turn in self.marks for mark in turn.conversation]
        of_tokens = _digests(
            lambda start, stop: tokens[start:stop].data,
            len(tokens),
            [*own_tokens, *(mark[0] for _, mark in token_marks)],
        )
        of_parts = _digests_of(conversation, [*own_parts, *(mark[0] for _, mark in part_marks)])
        kept_tokens = _longest(token_marks, of_tokens, prompt)
        kept_parts = _longest(part_marks, of_parts, len(conversation))

        extended = {turn.extends for turn in self.marks}
        tips = [turn for turn in self.marks if turn.id not in extended]
        extends = _longest(((tip.id, tip.tokens[0]) for tip in tips), of_tokens, prompt).turn or None
        gists, reasoned = _gists(sample.messages or ())
        gist, cause = self._compare(gists, tips)
        routing, routed = self._routing(sample, kept_tokens.length)
        delta = Delta(
            os.urandom(8),
            None if extends else cause,
            version,
            sample.truncated,
            kept_tokens,
            tokens[kept_tokens.length :].tobytes(),
            sample.logprobs.tobytes(),
            sample.trainable.tobytes(),
            routing,
            routed,
            kept_parts,
            conversation[kept_parts.length :],
        )
        marks = Marks(
            delta.id,
            extends,
            [(length, of_tokens[length]) for length in own_tokens if length > 0],
            [(length, of_parts[length]) for length in own_parts if length > 0],
            gist,
            reasoned,
            routing,
            sum(map(len, (delta.tokens, delta.logprobs, delta.trainable, routed, *delta.conversation))),
        )
        self._check_room(marks.size)
        return delta, marks

    def _compare(self, gists: list[bytes], tips: list[Marks]) -> tuple[Mark | None, Cause]:
        """This conversation's gist, and the cause if it begins a branch."""
        if not gists:
            return None, "conversation" if self.marks else "first"
        lengths = [len(gists), *(tip.gist[0] for tip in tips if tip.gist)]
        digests = _digests_of(gists, lengths)
        told = _longest(((tip.id, tip.gist) for tip in tips if tip.gist), digests, len(gists) - 1)
        cause: Cause = "conversation" if self.marks else "first"
        if told.length:
            cause = "reasoning" if any(tip.reasoned for tip in tips if tip.id == told.turn) else "drift"
        return (len(gists), digests[len(gists)]), cause

    def _routing(self, sample: Sample, kept: int) -> tuple[Routing | None, bytes]:
        rows = sample.routing
        earlier = self.marks[0].routing if self.marks else None
        if self.marks and (earlier and earlier[1]) != (None if rows is None else rows.shape[1:]):
            before = "have none" if earlier is None else f"have rows of shape {list(earlier[1])}"
            raise InvalidInput(f"routed_experts must be alike in all turns, and the earlier ones {before}")
        if rows is None:
            return None, b""
        return (rows.dtype.str, rows.shape[1:]), rows[max(kept - 1, 0) :].tobytes()

    def _check_room(self, size: int) -> None:
        if (count := len(self.marks) + 1) > MAX_TURNS:
            raise TooLarge(f"an episode has at most {MAX_TURNS} turns", size=count, limit=MAX_TURNS)
        if (size := size + sum(turn.size for turn in self.marks)) > MAX_EPISODE_BYTES:
            raise TooLarge(
                f"with this turn the episode would have {size} bytes; the limit is {MAX_EPISODE_BYTES}",
                size=size,
                limit=MAX_EPISODE_BYTES,
            )
