"""The shape of a shared record. docs/protocol.md is the specification.

A shared record is a *head* and then *blocks*. Block 0 has the members' small values, in columns. Each other
block continues its *parent*, so a large value is named by its last block, and values that begin alike share
their first blocks. The head says all this, with each block's checksum, and serves as the record's layout.
"""

import struct
from collections.abc import Iterator
from itertools import accumulate
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct
from xxhash import xxh3_64_intdigest

from rollq.core.errors import InvalidInput
from rollq.core.limits import KIB, MAX_DIMENSIONS, MAX_WRITE_BYTES
from rollq.core.packing import Bytes, pack, unpacker
from rollq.items.arrays import DTYPES, Array, join_bits, split_bits

VERSION = 2
MAX_MEMBERS = 1024
MAX_BLOCKS = 16_384
_BYTES_A_PASS = 128 * KIB
# The version, the checksum of the index, and the index's length.
_HEADER = struct.Struct("<BQI")

_Bytes = Annotated[int, Meta(ge=1, le=MAX_WRITE_BYTES)]
_Block = Annotated[int, Meta(ge=1, lt=MAX_BLOCKS)]


class Fill(Struct, array_like=True, gc=False):
    """A tensor whose elements are all the same."""

    element: bytes
    count: _Bytes


class TensorColumn(Struct, array_like=True, gc=False):
    """One field of those members that have it with this dtype and this shape of a row."""

    name: str
    dtype: str
    row: Annotated[tuple[_Bytes, ...], Meta(max_length=MAX_DIMENSIONS - 1)]
    high_bits: Annotated[int, Meta(ge=0, le=8)] | None
    """How many bits an element has beyond 16, if the blocks are narrowed."""
    # With a tuple in place of the struct, msgspec 0.23 crashes the garbage collector.
    cells: list[_Block | Fill | None]
    """For each member, its last block."""


class ValueColumn(Struct, array_like=True, gc=False):
    """One built-in or custom field, of those members whose value is too large for block 0."""

    name: str
    cells: list[tuple[bytes, list[_Block]] | None]
    """For each member the first bytes of its packed value, and the last block of each further stretch."""


class Index(Struct, array_like=True, gc=False):
    members: Annotated[int, Meta(ge=1, le=MAX_MEMBERS)]
    stored: Annotated[list[_Bytes], Meta(min_length=1, max_length=MAX_BLOCKS)]
    sizes: list[_Bytes]
    """What each block unpacks to."""
    parents: list[Annotated[int, Meta(ge=0)]]
    """Each comes before its block. 0 is none."""
    checksums: list[int]
    tensors: list[TensorColumn]
    values: list[ValueColumn]


_unpack_index = unpacker(Index, "record")


def is_shared(start: Bytes) -> bool:
    """Whether a record, or a layout, is of this version."""
    return len(start) > 0 and start[0] == VERSION


def pack_head(index: Index) -> bytes:
    packed = pack(index)
    return _HEADER.pack(VERSION, xxh3_64_intdigest(packed), len(packed)) + packed


def parse_head(start: Bytes, stored: int) -> tuple[Index, list[int]]:
    """Verify the head of a record of `stored` bytes. Returns where each block begins, and the last ends."""
    if len(start) < _HEADER.size:
        raise InvalidInput("the record is cut short")
    version, checksum, length = _HEADER.unpack_from(start)
    if version != VERSION:
        raise InvalidInput(f"the record has format version {version}, and a shared one has {VERSION}")
    packed = memoryview(start)[_HEADER.size : _HEADER.size + length]
    if xxh3_64_intdigest(packed) != checksum:
        raise InvalidInput("the record's checksum does not match")
    index: Index = _unpack_index(packed)
    offsets = list(accumulate(index.stored, initial=_HEADER.size + length))
    if offsets[-1] != stored:
        raise InvalidInput(f"the record has {stored} bytes, and its head says {offsets[-1]}")
    return index, offsets


def _every(buffer: Bytes | Array, stride: int) -> Array:
    """The first 16 of every `stride` bytes, as single elements, which numpy copies far quicker than rows."""
    return np.ndarray(len(buffer) // stride, "V16", buffer, 0, (stride,))


def _runs(sizes: list[int]) -> Iterator[slice]:
    """Blocks to take in one pass. Small ones save calls that way, and large ones would leave the cache."""
    start = total = 0
    for stop, size in enumerate(sizes, 1):
        total += size
        if total >= _BYTES_A_PASS or stop == len(sizes):
            yield slice(start, stop)
            start, total = stop, 0


def narrow(blocks: list[Bytes], dtype: str) -> tuple[int, list[Bytes]] | None:
    """Pack the integers of these blocks, unless one needs more than 24 bits.

    Eight of them become their low 16 bits and a byte for each of the `high_bits`, so a block stays one range.
    """
    eight, split = 8 * DTYPES[dtype].itemsize, []
    for run in _runs(list(map(len, blocks))):
        padded = [part for block in blocks[run] for part in (block, bytes(-len(block) % eight))]
        if (parts := split_bits(np.frombuffer(b"".join(padded), DTYPES[dtype]))) is None:
            return None
        split.append((blocks[run], *parts))
    high_bits, narrowed = max([len(bitmaps) for _, _, bitmaps in split]), list[Bytes]()
    stride = 16 + high_bits
    for some, low, bitmaps in split:
        packed = np.empty(low.size // 8 * stride, "u1")
        _every(packed, stride)[:] = low.view("V16")
        for bit in range(high_bits):
            packed[16 + bit :: stride] = bitmaps[bit] if bit < len(bitmaps) else 0
        view, stop = packed.data, 0
        narrowed += [view[stop : (stop := stop - -len(one) // eight * stride)] for one in some]
    return high_bits, narrowed


def widen(blocks: list[memoryview], sizes: list[int], dtype: str, high_bits: int) -> list[memoryview]:
    """The inverse of `narrow`, for any of its blocks."""
    eight, stride, widened = 8 * DTYPES[dtype].itemsize, 16 + high_bits, list[memoryview]()
    for run in _runs(sizes):
        packed = blocks[run.start] if run.stop == run.start + 1 else b"".join(blocks[run])
        starts = list(accumulate([-(-size // eight) * eight for size in sizes[run]], initial=0))
        if starts[-1] // eight * stride != len(packed):
            raise ValueError
        low = _every(packed, stride).copy().view("<u2")
        bitmaps = np.ndarray((high_bits, low.size // 8), "u1", packed, 16, (1, stride)).copy()
        view = join_bits(low, bitmaps, DTYPES[dtype]).view("u1").data
        widened += [view[start : start + size] for start, size in zip(starts, sizes[run], strict=False)]
    return widened
