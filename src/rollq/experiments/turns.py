"""One call of the model, as its caller gives it: checked, and copied into memory of our own."""

from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from rollq.core.errors import InvalidInput
from rollq.core.packing import pack
from rollq.items.arrays import Array, from_list
from rollq.items.values import Misfit, flatten, is_tensor

TOKEN, LOGPROB = np.dtype("<i4"), np.dtype("<f4")


@dataclass(frozen=True, eq=False)
class Turn:
    """The tokens that the engine saw, and those that it sampled."""

    prompt_ids: Array
    response_ids: Array
    logprobs: Array
    trainable: Array
    """For each token of the response, whether it is in the loss."""
    messages: list[Any] | None
    truncated: bool


class TurnOptions(TypedDict, total=False):
    messages: list[Any] | None
    tools: list[Any] | None
    routed_experts: Any
    truncated: bool
    trainable: Any


@dataclass(slots=True)
class Sample:
    """A turn that has passed its checks."""

    tokens: Array
    """The prompt and then the response."""
    logprobs: Array
    trainable: Array
    routing: Array | None
    """A row for each token but the last, which was sampled and never fed to the model."""
    messages: list[Any] | None
    conversation: list[bytes]
    """The tools and then each message, packed. Empty without messages."""
    truncated: bool

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - len(self.logprobs)


def check_turn(
    prompt_ids: Any,
    response_ids: Any,
    logprobs: Any,
    *,
    messages: Any = None,
    tools: Any = None,
    routed_experts: Any = None,
    truncated: Any = False,
    trainable: Any = True,
) -> Sample:
    prompt, response = _ids(prompt_ids, "prompt_ids"), _ids(response_ids, "response_ids")
    if not len(prompt):
        raise InvalidInput("prompt_ids is empty, so nothing predicts the first token of the response")
    joined = np.concatenate((prompt, response), dtype=TOKEN, casting="unsafe")
    mask = _mask(trainable, len(response))
    return Sample(
        joined,
        _logprobs(logprobs, mask),
        mask,
        None if routed_experts is None else _routing(routed_experts, len(joined)),
        messages,
        _conversation(messages, tools),
        bool(truncated),
    )


def _array(value: Any, name: str) -> Array:
    if is_tensor(value):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value
    try:
        return from_list(value, None)
    except InvalidInput as error:
        raise Misfit.within(name, error) from None


def _ids(value: Any, name: str) -> Array:
    ids = _array(value, name)
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise InvalidInput(f"{name} must be one row of integers, not {ids.dtype} of shape {list(ids.shape)}")
    # In this, a negative id sets the highest bit, so one pass finds it too.
    if len(ids) and not 0 <= int(np.bitwise_or.reduce(ids)) < 2**31:
        raise InvalidInput(f"token ids must be from 0 to {2**31 - 1}")
    return ids


def _per_token(value: Any, name: str, length: int) -> Array:
    values = _array(value, name)
    if values.shape != (length,):
        has = f"length {len(values)}" if values.ndim == 1 else f"shape {list(values.shape)}"
        raise InvalidInput(f"{name} has {has}, but the response has {length} tokens")
    return values


def _mask(trainable: Any, length: int) -> Array:
    if isinstance(trainable, bool | np.bool_):
        return np.full(length, trainable)
    return _per_token(trainable, "trainable", length).astype(bool)


def _logprobs(logprobs: Any, mask: Array) -> Array:
    if logprobs is None:
        if mask.any():
            raise InvalidInput("logprobs is None; a turn without them needs trainable=False")
        return np.zeros(len(mask), LOGPROB)
    values = _per_token(logprobs, "logprobs", len(mask)).astype(LOGPROB)
    if not (known := np.isfinite(values)).all():
        if (wrong := np.flatnonzero(mask & ~known)).size:
            raise InvalidInput(
                f"logprobs[{wrong[0]}] is {values[wrong[0]]}; a token without one must not be trainable"
            )
        # A loss multiplies by the mask, and that would not get rid of a NaN.
        values[~known] = 0
    return values


def _routing(routed_experts: Any, tokens: int) -> Array:
    rows = _array(routed_experts, "routed_experts")
    if rows.dtype.kind not in "iu" or not rows.ndim or len(rows) not in (tokens - 1, tokens):
        raise InvalidInput(
            f"routed_experts must be integers with a row for each of the {tokens} tokens of the prompt and "
            f"the response, with or without the last, not {rows.dtype} of shape {list(rows.shape)}"
        )
    return rows[: tokens - 1]


def _conversation(messages: Any, tools: Any) -> list[bytes]:
    if messages is None:
        if tools is not None:
            raise InvalidInput("tools are stored with the conversation, so they need messages")
        return []
    if not isinstance(messages, list) or not isinstance(tools, list | None):
        raise InvalidInput("messages and tools must be lists")
    try:
        flat = flatten({"tools": tools, "messages": messages}, None)
    except InvalidInput as error:
        raise Misfit.within("the turn's ", error) from None
    return [pack(flat["tools"]), *map(pack, flat["messages"])]
