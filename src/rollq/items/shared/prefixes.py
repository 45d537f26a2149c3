"""Cutting runs of bytes into blocks, so that what several of them begin with is kept once: a radix tree."""

from collections.abc import Iterable

import numpy as np
from msgspec import Struct
from xxhash import xxh3_128_intdigest

from rollq.core.packing import Bytes

# A block costs about this much to describe, so a shorter beginning is not worth sharing.
_KEY_BYTES = 32


class Block(Struct, eq=False, gc=False):
    data: Bytes
    parent: "Block | None"
    owner: int
    """The first member that has these bytes. Fields are added in turn, so another may have brought them."""
    start: int
    """How many bytes come before them."""
    number: int = 0


def _common(known: bytes, other: Bytes) -> int:
    """How many bytes `known` begins with that `other`, which is no longer, does too."""
    differs = np.frombuffer(known, "u1", len(other)) != np.frombuffer(other, "u1")
    first = int(differs.argmax())
    return first if differs[first] else len(other)


class Prefixes:
    def __init__(self, width: int = 1) -> None:
        """Blocks hold whole elements of `width` bytes."""
        self._width = width
        self._branches: dict[object, Block] = {}
        self.blocks: list[Block] = []
        self.size = 0

    def add(self, raws: Iterable[Bytes], first: int) -> list[Block]:
        """For each run, the block that ends it, also after any further `add`. Owners count from `first`."""
        branches, ends = self._branches, []
        for owner, raw in enumerate(raws, first):
            last, start, length = None, 0, len(raw)
            while start < length:
                key = last, raw[start : start + _KEY_BYTES]
                if type(raw) is not bytes:
                    key = last, bytes(key[1])
                block = branches.get(key)
                if block is None:
                    # A view of a small part would keep all of `raw` in memory.
                    data = raw[start:] if 2 * start < length else bytes(raw[start:])
                    last = branches[key] = Block(data, last, owner, start)
                    self.blocks.append(last)
                    self.size += length - start
                    break
                if type(known := block.data) is not bytes:
                    known = block.data = bytes(known)
                rest = raw[start : start + len(known)]
                if len(rest) < len(known) or not known.startswith(rest):
                    block = branches[key] = self._split(block, _common(known, rest))
                block.owner = min(block.owner, owner)
                last, start = block, start + len(block.data)
            assert last is not None
            ends.append(last)
        return ends

    def _split(self, block: Block, common: int) -> Block:
        """Give up to `common` bytes of a block to a new parent."""
        data = block.data
        # A block that is shorter than a key would not be found again, and nor would those that continue it.
        cut = min(common - common % self._width, max(len(data) - _KEY_BYTES, _KEY_BYTES))
        parent = Block(data[:cut], block.parent, block.owner, block.start)
        block.data, block.parent, block.start = memoryview(data)[cut:], parent, block.start + cut
        self._branches[parent, bytes(block.data[:_KEY_BYTES])] = block
        self.blocks.append(parent)
        return parent

    def add_whole(self, raw: Bytes, owner: int) -> Block:
        """A block that is never split, so that it looks the same in every record that has it."""
        key = xxh3_128_intdigest(raw)
        if (block := self._branches.get(key)) is None:
            block = self._branches[key] = Block(bytes(raw), None, owner, 0)
            self.size += len(raw)
            self.blocks.append(block)
        block.owner = min(block.owner, owner)
        return block
