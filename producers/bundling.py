"""Laying the records of a write out in objects, with each large tensor only once."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from xxhash import xxh3_128_intdigest

from rollq.core.limits import MAX_EXTENTS, OBJECT_BYTES, SHARED_BYTES
from rollq.core.packing import Bytes, pack
from rollq.items.layout import Range, large_values
from rollq.items.places import HEADER_BYTES, Extent, Place
from rollq.items.records import Encoded, Row
from rollq.items.shared.format import is_shared, parse_head


def _large_stretches(record: memoryview) -> list[Range]:
    """Where a record has long runs of bytes, which another may have too."""
    if len(record) < SHARED_BYTES:
        return []
    if not is_shared(record):
        return sorted(large_values(record, HEADER_BYTES, len(record)))
    _, offsets = parse_head(record, len(record))
    return [(start, stop) for start, stop in pairwise(offsets) if stop - start >= SHARED_BYTES]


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
        self._placed: list[tuple[Row, Place | None]] = []
        self._seen: dict[int, Extent] = {}

    def bundles(self, items: Iterable[Encoded]) -> Iterator[Bundle]:
        for row, record in items:
            place = Place(bytes(record[:HEADER_BYTES]), self._add(memoryview(record))) if record else None
            self._placed.append((row, place))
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

        for start, stop in _large_stretches(record):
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

    def placed(self, keys: Mapping[int, int]) -> list[tuple[Row, bytes | None]]:
        """Each row with its packed place, given the key of each bundle. A row with an opener has none."""

        def packed(place: Place) -> bytes:
            return pack(
                (place.header, [(keys[number], start, stop) for number, start, stop in place.extents])
            )

        return [(row, None if place is None else packed(place)) for row, place in self._placed]
