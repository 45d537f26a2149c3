"""What an experiment adds to a buffer: its history, and the branches of its episodes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rollq.admin.browsing import Browser
from rollq.admin.texts import decode
from rollq.core.errors import InvalidInput
from rollq.core.experiment_config import TRAINER
from rollq.items.arrays import Array
from rollq.items.records import Document
from rollq.ui.tokens import decode_after

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_LISTED = 500
_MARKS = {"branch": str, "turns": int, "last_turn": int, "epoch": int, "evaluation": str}
# How many tokens are shown on either side of the place where two branches part.
_AROUND = 12


async def history(admin: Browser, name: str, known_batches: int) -> dict[str, Any]:
    """The latest of each kind. Batches are dear to list, so only those that the page lacks are."""
    stats = await admin.stats(name)
    if (figures := stats.experiment) is None:
        raise InvalidInput(f"{name!r} is an ordinary buffer, and only an experiment has a history")
    last_batch = max((one.next_batch - 1 for one in stats.consumer_stats if one.name == TRAINER), default=0)
    ended = figures.failed_attempts + figures.cancelled_attempts
    batches = await admin.history(name, "batches", max(known_batches, last_batch - _LISTED))
    return {
        "id": stats.id,
        "figures": figures,
        "batches": [{key: one[key] for key in ("step", "number", "state")} for one in batches],
        "open": (await admin.history(name, "open"))[:_LISTED],
        "failures": await admin.history(name, "failures", max(ended - _LISTED, 0)),
        **{of: (await admin.history(name, of))[-_LISTED:] for of in ("versions", "rollbacks", "evaluations")},
    }


def marks_of(document: Document | str) -> dict[str, Any] | None:
    """What an experiment has noted of a branch, if this is one."""
    info = document.get("info", {}) if isinstance(document, dict) else {}
    marks = {name: info[name] for name, kind in _MARKS.items() if isinstance(info.get(name), kind)}
    return marks if {"branch", "turns", "last_turn"} <= marks.keys() else None


class Fork(NamedTuple):
    parent: Document
    shared: int
    """How many tokens the two begin with alike."""


def _shared(one: Array, other: Array) -> int:
    length = min(one.size, other.size)
    differing = np.flatnonzero(one.ravel()[:length] != other.ravel()[:length])
    return int(differing[0]) if differing.size else length


def fork_of(document: Document | str, earlier: Sequence[Document | str]) -> Fork | None:
    """Among earlier branches of its episode, the one that a branch follows furthest."""
    if isinstance(document, str) or not marks_of(document):
        return None
    opened = [one for one in reversed(earlier) if isinstance(one, dict)]
    forks = [Fork(one, _shared(one["tokens"], document["tokens"])) for one in opened]
    return max(forks, key=lambda fork: fork.shared, default=None)


def describe_fork(document: Document, fork: Fork, tokenizer: "Tokenizer | None") -> dict[str, Any]:
    """How each of the two goes on. With drift the text is the same, so the ids are given too."""
    before = document["tokens"].ravel()[max(fork.shared - _AROUND, 0) : fork.shared]

    def onwards(branch: Document) -> dict[str, Any]:
        ids = branch["tokens"].ravel()[fork.shared : fork.shared + _AROUND]
        return {"ids": ids, "text": tokenizer and decode_after(tokenizer, before, ids)}

    return {
        "parent": fork.parent["eid"].get("step", 0),
        "shared": fork.shared,
        "before": tokenizer and decode(tokenizer, before),
        "there": onwards(fork.parent),
        "here": onwards(document),
    }
