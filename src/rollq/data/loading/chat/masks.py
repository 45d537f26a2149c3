"""What a row says, outside its messages, about the turns that are learned."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput
from rollq.data.common import find_column, option
from rollq.data.loading.cells import is_blank, parsed, structure
from rollq.data.loading.chat.messages import FLAGS, Messages

MASK = "message_loss_mask"

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_WEIGHT_WORDS = {"weight", "weights", "loss", "trainable", "learn"}
_MASK_WORDS = {"mask", "masks", "masked", "labels", *_WEIGHT_WORDS}
_IGNORED_LABEL = -100


def with_mask(messages: Messages, given: Any) -> Messages:
    flags = parsed(given, MASK)
    if not isinstance(flags, list) or len(flags) != len(messages):
        raise InvalidInput(f"{MASK} needs a 0 or 1 for each of {len(messages)} messages, not {brief(given)}")
    masked = []
    for number, (message, flag) in enumerate(zip(messages, flags, strict=True), 1):
        if (learned := FLAGS.get(str(flag).strip().lower())) is None:
            raise InvalidInput(f"{MASK} has {brief(flag)}, and a mask holds only 0 or 1")
        if learned and message.get("weight") == 0:
            raise InvalidInput(f"{MASK} turns on message {number}, whose own weight is 0")
        masked.append(message | {"weight": 0} if message["role"] == "assistant" and not learned else message)
    return masked


@functools.lru_cache(1024)
def _words(name: object) -> tuple[str, ...]:
    return tuple(word.lower() for word in _WORD.findall(str(name)))


def is_named_like_a_mask(name: object) -> bool:
    words = _words(name)
    return words[:2] == ("train", "on") or not ("attention" in words or _MASK_WORDS.isdisjoint(words))


def refuse_unused_masks(values: Mapping[Any, Any], what: str, settled: Sequence[str]) -> None:
    """`settled` are the names that are used, or that the user has turned off."""
    for name in filter(is_named_like_a_mask, values):
        if all(find_column([name], one) is None for one in settled) and _changes_the_loss(name, values[name]):
            remedy = f"To train without it, say {option('columns', {name: ''})}"
            if isinstance(structure(values[name]), list):
                remedy += f". If it has a 0 or 1 for each SFT message, say {option('columns', {MASK: name})}"
            raise InvalidInput(
                f"{what} {brief(name)} looks like a mask or a weight, but is not used. {remedy}"
            )


def _changes_the_loss(name: object, value: Any) -> bool:
    """Whether something that `is_named_like_a_mask` holds one, and one that is not all ones."""
    words, value = _words(name), structure(value)
    if is_blank(value):
        return False
    if words[:2] == ("train", "on"):
        return True
    numbers = _numbers(value)
    if "labels" in words:
        return _IGNORED_LABEL in numbers
    # A single true under "masked" turns something off.
    ones_are_neutral = isinstance(value, list) or not _WEIGHT_WORDS.isdisjoint(words)
    return any(number != 1 or not ones_are_neutral for number in numbers)


def _numbers(value: Any) -> list[float]:
    if isinstance(value, list | tuple | dict):
        elements = value.values() if isinstance(value, dict) else value
        return [number for element in elements for number in _numbers(element)]
    if hasattr(value, "tolist"):
        return _numbers(value.tolist())
    text = str(value).strip().lower()
    try:
        return [float(FLAGS.get(word, word)) for word in re.split(r"[\s,;]+", text.strip("[] "))]
    except ValueError:
        return []
