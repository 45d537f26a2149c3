"""Laying the records of a write out in objects, with each large tensor only once."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw, msgpack
from xxhash import xxh3_128_intdigest

from rollq.core.limits import MAX_EXTENTS, OBJECT_BYTES, SHARED_BYTES
from rollq.core.packing import Bytes, pack
from rollq.items.places import HEADER_BYTES, Extent, Place
from rollq.items.records import Encoded, Row

# The first bytes of msgpack's maps and arrays.
_MAPS, _ARRAYS = {*range(0x80, 0x90), 0xDE, 0xDF}, {*range(0x90, 0xA0), 0xDC, 0xDD}
_unpack_map, _unpack_array = msgpack.Decoder(dict[Any, Raw]).decode, msgpack.Decoder(list[Raw]).decode


def _large_values(record: memoryview, start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Where the packed value between `start` and `stop` has long runs of bytes, last first."""
    if stop - start < SHARED_BYTES:
        return
    if record[start] in _MAPS:
        sizes = [(len(pack(key)), len(value)) for key, value in _unpack_map(record[start:stop]).items()]
    elif record[start] in _ARRAYS:
        sizes = [(0, len(value)) for value in _unpack_array(record[start:stop])]
    else:
        yield start, stop
        return
    for key, value in reversed(sizes):
        if value >= SHARED_BYTES:
            yield from _large_values(record, stop - value, stop)
        stop -= key + value


@dataclass
class Bundle:
    """What will be one object."""

    number: int
    size: int = 0
    chunks: list[Bytes] = field(default_factory=list)


class Bundler:
    """Keeps only rows and places, so a record's memory is free once its bundle has been put."""

    def __init__(self) -> None:
        self._bundle = Bundle(0)
        # Until the objects have keys, extents hold their bundles' numbers.
        self._placed: list[tuple[Row, Place]] = []
        self._seen: dict[int, Extent] = {}

    def bundles(self, items: Iterable[Encoded]) -> Iterator[Bundle]:
        for row, record in items:
            self._placed.append((row, Place(bytes(record[:HEADER_BYTES]), self._add(memoryview(record)))))
            if self._bundle.size >= OBJECT_BYTES:
                yield self._next()
        if self._bundle.size:
            yield self._next()

    def _next(self) -> Bundle:
        full, self._bundle = self._bundle, Bundle(self._bundle.number + 1)
        return full

    def _add(self, record: memoryview) -> list[Extent]:
        bundle, extents, done = self._bundle, list[Extent](), 0
        own: list[memoryview] = []

        def keep(stop: int) -> None:
            if stop > done:
                own.append(record[done:stop])
                extents.append(Extent(bundle.number, bundle.size, bundle.size + stop - done))
                bundle.size += stop - done

        for start, stop in sorted(_large_values(record, HEADER_BYTES, len(record))):
            here = Extent(bundle.number, bundle.size + start - done, bundle.size + stop - done)
            first = self._seen.setdefault(xxh3_128_intdigest(record[start:stop]), here)
            if first is not here and len(extents) + 3 <= MAX_EXTENTS:
                keep(start)
                extents.append(first)
                done = stop
        keep(len(record))
        # A view would keep the repeated tensor in memory too.
        bundle.chunks += map(bytes, own) if done else own
        return extents

    def placed(self, keys: Mapping[int, int]) -> list[tuple[Row, bytes]]:
        """Each row with its packed place, given the key of each bundle."""
        return [
            (
                row,
                pack((place.header, [(keys[number], start, stop) for number, start, stop in place.extents])),
            )
            for row, place in self._placed
        ]
