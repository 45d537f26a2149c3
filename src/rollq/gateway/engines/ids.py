"""The token ids in an engine's answer."""

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollq.gateway.engines.link import EngineFailure, Unsuitable

Ids = NDArray[np.int64]

NO_IDS = msgspec.Raw(b"null")
_IGNORED = "it ignores return_token_ids, so it is too old, or a proxy drops the field"
_BETWEEN_BRACKETS = b"0123456789, \r\n\t"
_MOST_DIGITS = 8


def require_ids(ids: list[int] | None) -> list[int]:
    if ids is None:
        raise Unsuitable(_IGNORED)
    if not ids:
        raise EngineFailure("it answered with no tokens")
    return ids


def parse_ids(raw: msgspec.Raw) -> Ids:
    """A prompt's, from valid JSON. By way of a list of Python's integers, they would take twice as long."""
    if (text := bytes(raw)) == b"null":
        raise Unsuitable(_IGNORED)
    if text.translate(None, _BETWEEN_BRACKETS) != b"[]" or not (inner := text[1:-1].strip()):
        raise Unsuitable("the ids of its prompt are not a list of integers")
    ids = np.fromstring(inner, np.int64, sep=",")
    # NumPy reads a number beyond 64 bits as the largest that fits, without a word.
    if ids.max() >= 10**_MOST_DIGITS:
        raise Unsuitable(f"an id of its prompt has more than {_MOST_DIGITS} digits")
    return ids
