"""The token ids in an engine's answer."""

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollq.gateway.engines.link import EngineFailure, Unsuitable

Ids = NDArray[np.int64]

NO_IDS = msgspec.Raw(b"null")
_IGNORED = "it ignores return_token_ids, so it is too old, or a proxy drops the field"
_SPACES = b" \r\n\t"
_WORD = 8
# Each step joins the neighbouring numbers in a word: digits into pairs, those into fours, those into one.
_STEPS = [
    (np.uint64(mask), np.uint64((scale << bits) + 1), np.uint64(bits))
    for mask, scale, bits in (
        (0x0F0F0F0F0F0F0F0F, 10, 8),
        (0x00FF00FF00FF00FF, 100, 16),
        (0x0000FFFF0000FFFF, 10_000, 32),
    )
]


def require_ids(ids: list[int] | None) -> list[int]:
    if ids is None:
        raise Unsuitable(_IGNORED)
    if not ids:
        raise EngineFailure("it answered with no tokens")
    return ids


def parse_ids(raw: msgspec.Raw) -> Ids:
    """A prompt's, from valid JSON. Parsed one by one, they would cost more than the rest of a long turn."""
    if (text := bytes(raw)) == b"null":
        raise Unsuitable(_IGNORED)
    if any(space in text for space in _SPACES):
        text = text.translate(None, _SPACES)
    padded = np.frombuffer(text + bytes(_WORD), np.uint8)
    gaps = np.flatnonzero(padded[: len(text)] - np.uint8(ord("0")) > 9)
    if text == b"[]" or padded.take(gaps).tobytes() != b"[%b]" % (b"," * (len(gaps) - 2)):
        raise Unsuitable("the ids of its prompt are not a list of integers")
    spare = gaps[:-1] - gaps[1:]
    spare += _WORD + 1
    if spare.min() < 0:
        raise Unsuitable(f"an id of its prompt has more than {_WORD} digits")
    # The eight bytes after each gap as one word, shifted until only the id's own digits are left in it.
    words: NDArray[np.uint64] = np.ndarray(len(text), "<u8", padded, 1, (1,))[gaps[:-1]]
    spare *= 8
    words <<= spare.view(np.uint64)
    for mask, factor, bits in _STEPS:
        words &= mask
        words *= factor
        words >>= bits
    return words.view(np.int64)
