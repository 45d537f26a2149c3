"""The token ids in an engine's answer."""

import functools
import re
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollq.gateway.engines.link import EngineFailure, Unsuitable, understand

Ids = NDArray[np.integer[Any]]
TakenOut = Annotated[list[int], msgspec.Meta(max_length=0)]
"""What `take_prompt_ids` leaves. So an answer is refused if that took another list than the prompt's."""

# Inside a text, the quotes would be escaped.
_PROMPT_IDS = re.compile(rb'"prompt_token_ids"\s*:\s*\[')
_IGNORED = "it ignores return_token_ids, so it is too old, or a proxy drops the field"
_BETWEEN_BRACKETS = b"0123456789, \r\n\t"
_MOST_DIGITS = 8
_BLOCK_BYTES, _KEPT_BYTES = 8192, 16 * 2**20


def require_ids(ids: list[int] | None) -> list[int]:
    if ids is None:
        raise Unsuitable(_IGNORED)
    if not ids:
        raise EngineFailure("it answered with no tokens")
    return ids


def _parse(text: bytes) -> Ids:
    """By way of a list of Python's integers, this would take twice as long."""
    if text.translate(None, _BETWEEN_BRACKETS) or not text.strip():
        raise Unsuitable("the ids of its prompt are not a list of integers")
    understand(b"[%b]" % text, msgspec.Raw, "list of prompt ids")
    ids = np.fromstring(text, np.int64, sep=",")
    # NumPy reads a number beyond 64 bits as the largest that fits, without a word.
    if ids.max() >= 10**_MOST_DIGITS:
        raise Unsuitable(f"an id of its prompt has more than {_MOST_DIGITS} digits")
    return ids.astype(np.int32)


_parse_block = functools.lru_cache(_KEPT_BYTES // _BLOCK_BYTES)(_parse)


def take_prompt_ids(answer: bytes) -> tuple[Ids, bytes]:
    """Returns them, and the answer without them.

    A prompt mostly begins as an earlier one did. So its ids are read in blocks, and the latest are kept.
    """
    if (found := _PROMPT_IDS.search(answer)) is None:
        raise Unsuitable(_IGNORED)
    blocks, start, end = [], found.end(), answer.find(b"]", found.end())
    while (stop := answer.find(b",", start + _BLOCK_BYTES, end)) > 0:
        blocks.append(_parse_block(answer[start:stop]))
        start = stop + 1
    return np.concatenate([*blocks, _parse(answer[start:end])]), answer[: found.end()] + answer[end:]
