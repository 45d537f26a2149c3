"""Where a record lies in the payload store.

The store holds *objects*, which are runs of bytes with no structure of their own. A record is some *extents*
of them, joined: usually one, and more if it shares a tensor with another record of its write.
"""

from collections.abc import Callable, Iterator
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct, msgpack

from rollq.core.errors import InvalidInput
from rollq.core.limits import MAX_EXTENTS, MAX_INT, MAX_WRITE_BYTES
from rollq.core.packing import Bytes, unpacker

HEADER_BYTES = 9

Key = Annotated[int, Meta(ge=0, le=MAX_INT)]


class Extent(NamedTuple):
    key: Key
    start: Annotated[int, Meta(ge=0, le=MAX_WRITE_BYTES)]
    stop: Annotated[int, Meta(ge=1, le=MAX_WRITE_BYTES)]


class Place(Struct, array_like=True, gc=False):
    header: Annotated[bytes, Meta(min_length=HEADER_BYTES, max_length=HEADER_BYTES)]
    """A copy of the record's, with its checksum. Without it, another sound record could pass for this one."""
    extents: Annotated[list[Extent], Meta(max_length=MAX_EXTENTS)]

    def cut(self, start: int, stop: int) -> Iterator[Extent]:
        """The extents that hold this range of the record."""
        for key, low, high in self.extents:
            length = high - low
            if start < length and stop > 0:
                yield Extent(key, low + max(start, 0), low + min(stop, length))
            start, stop = start - length, stop - length

    def opens(self, data: Bytes) -> bool:
        """Whether these can be the record's first bytes."""
        return self.header.startswith(data[:HEADER_BYTES])


_unpack = unpacker(Place, "place")
parse: Callable[[bytes], Place] = msgpack.Decoder(Place).decode
"""For a place that has passed `check`."""


def check(place: bytes, stored: int) -> Place:
    """Parse a place from anywhere, which must hold a record of `stored` bytes."""
    parsed: Place = _unpack(place)
    lengths = [stop - start for _, start, stop in parsed.extents]
    if sum(lengths) != stored or min(lengths) <= 0:
        raise InvalidInput("invalid place: its extents do not add up to its record")
    return parsed
