"""From an episode's turns, reward and fields to the experiences that are stored."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import msgpack

from rollq.core.checks import check_number
from rollq.core.errors import InvalidInput
from rollq.core.packing import unpack
from rollq.experiments.branches import branches_of
from rollq.experiments.deltas import Delta
from rollq.items.arrays import ArrayReader, ArrayWriter, Tally, as_numpy
from rollq.items.eid import EID
from rollq.items.experience import Experience, assemble
from rollq.items.fields import BUILT_IN
from rollq.items.values import Misfit, flatten, restore
from rollq.transport.episodes import AttemptId, task_id

# What the turns decide, or an episode cannot have.
_NOT_FIELDS = frozenset(
    {"eid", "source", "tokens", "prompt_length", "logprobs", "action_mask", "routed_experts", "fields"}
    | {"chosen", "rejected", "chosen_messages", "rejected_messages", "custom_fields"}
)


def check_reward(reward: Any, what: str = "reward") -> float:
    if not math.isfinite(number := check_number(reward, what)):
        raise InvalidInput(
            f"{what} must be finite, not {number}. To give an attempt up, call episode.fail(reason)"
        )
    return number


def pack_value(value: Any, what: str) -> bytes:
    """Anything that `info` takes."""
    arrays = Tally()
    try:
        flat = flatten(value, arrays)
    except InvalidInput as error:
        raise Misfit.within(what, error) from None
    return msgpack.encode((arrays.size, flat), enc_hook=ArrayWriter().write)


def unpack_value(packed: bytes) -> Any:
    size, flat = unpack(packed)
    return restore(flat, ArrayReader(as_numpy, size))


@dataclass(slots=True)
class Outcome:
    """The arguments of one `finish`, checked and copied. Make it on the caller's thread."""

    reward: float | None
    fields: dict[str, Any]

    @classmethod
    def of(cls, reward: Any, fields: Mapping[str, Any]) -> "Outcome":
        for name in sorted(fields.keys() & _NOT_FIELDS):
            raise InvalidInput(f"finish cannot set {name!r}, which comes from the episode and its turns")
        if not isinstance(fields.get("info") or {}, Mapping):
            raise InvalidInput(f"info must be a dict, not {type(fields['info']).__name__}")
        return cls(
            None if reward is None else check_reward(reward),
            {
                name: unpack_value(pack_value(value, name))
                for name, value in fields.items()
                if value is not None
            },
        )


def experiences_of(
    attempt: AttemptId, group: Mapping[str, Any], deltas: Sequence[Delta], outcome: Outcome
) -> list[Experience]:
    """One for each branch. `group` is as a worker describes it."""
    branches, task = branches_of(deltas), task_id(group["tasks"], group["position"])
    given = {name: value for name, value in outcome.fields.items() if name in BUILT_IN}
    custom = {name: value for name, value in outcome.fields.items() if name not in BUILT_IN}
    info = {
        **given.pop("info", {}),
        "episode": str(attempt),
        "epoch": group["epoch"],
        "branches": len(branches),
    }
    if group["evaluation"] is not None:
        info["evaluation"] = group["evaluation"]
    experiences = []
    for step, branch in enumerate(branches):
        oldest = min(deltas[turn.index].version for turn in branch.turns)
        own = {"branch": branch.cause, "turns": len(branch.turns), "last_turn": branch.turns[-1].index}
        document = branch.document() | given
        document |= {"eid": EID(attempt.group, task, attempt.run, step), "source": group["source"]}
        document |= {
            "reward": outcome.reward,
            "fields": custom,
            "info": info | own | {"model_version": oldest},
        }
        # Its arrays stay arrays, so an explorer needs no torch.
        experiences.append(assemble(document, None))
    return experiences


def figures_of(branches: Sequence[Experience]) -> dict[str, Any]:
    """What a worker keeps of an episode beside its records, which it never opens."""
    return {
        "trained": [int(np.count_nonzero(one.action_mask)) for one in branches],  # type: ignore[arg-type]
        "turns": [one.info["turns"] for one in branches],
        "truncated": any(one.truncate_status is not None for one in branches),
    }
