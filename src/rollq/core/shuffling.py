"""A shuffle that is computed and not stored, so that a pass over tasks has to keep only how far it is."""

import struct

from xxhash import xxh3_64_intdigest

_ROUND = struct.Struct("<BQ")
_ROUNDS = 8


def shuffled(index: int, size: int, seed: int | None) -> int:
    """The index-th of a permutation of range(size). Without a seed, that is the identity.

    A Feistel network permutes the next power of four, and is applied again until it lands within the range.
    """
    if seed is None:
        return index
    bits = ((size - 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for number in range(_ROUNDS):
            left, right = right, left ^ xxh3_64_intdigest(_ROUND.pack(number, right), seed) & mask
        if (index := left << bits | right) < size:
            return index
