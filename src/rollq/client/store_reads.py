"""Reading records straight from the payload store."""

import enum
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TypedDict

import numpy as np

from rollq.client.session import Description, Session
from rollq.client.store_access import Access
from rollq.core.limits import KIB, MAX_INT, MAX_PAGE_ITEMS, OBJECT_BYTES
from rollq.core.packing import Bytes
from rollq.items import places
from rollq.items.arrays import Spare
from rollq.items.places import Extent, Place
from rollq.transport.flow_control import Deadline
from rollq.transport.protocol import ByteRange, reply_unpacker

# Reading across a gap this small costs less than another request.
_GAP_BYTES = 4 * KIB
# Requests to S3 take long whatever their size, so scattered records are spread over more threads.
_REQUESTS_PER_JOB = 4
# A tensor that stays where it was read keeps its neighbours' bytes in memory too, so they must be few.
_WORTH_STAYING = 256 * KIB


class Route(enum.Enum):
    DIRECT = enum.auto()
    RENEWED = enum.auto()
    """Direct again, with fresh addresses, once a worker has said that the store is up."""
    WORKERS = enum.auto()


class Directions(TypedDict):
    """The way to the first so many of some items."""

    store: Access | None
    places: list[bytes | None]
    addresses: dict[int, str]


_unpack_reply = reply_unpacker(Directions)


@dataclass
class Located:
    """The items that are in the store, by position, and the address of each of their objects."""

    store: Access | None = None
    places: dict[int, Place] = field(default_factory=dict)
    addresses: dict[int, str] = field(default_factory=dict)


async def locate(
    session: Session,
    buffer: Description,
    positions: Sequence[int],
    route: Route,
    deadline: Deadline,
    given: Directions | None,
) -> Located:
    found, probe = Located(), route is Route.RENEWED
    if not buffer.payloads or route is Route.WORKERS or session.detour:
        return found
    while positions:
        request = {
            "buffer_id": buffer.id,
            "locate": positions[:MAX_PAGE_ITEMS],
            "probe": probe,
            "shared": True,
        }
        reply: Directions = given or await session.call(
            buffer.config.name, "fetch", request, deadline, _unpack_reply
        )
        found.store = reply["store"] or found.store
        found.places |= {
            position: places.parse(place)
            for position, place in zip(positions, reply["places"], strict=False)
            if place
        }
        found.addresses |= reply["addresses"]
        positions, given = positions[len(reply["places"]) :], None
    return found


@dataclass
class _Job:
    """Ranges that one thread reads. What several of them share is read once."""

    ranges: list[tuple[ByteRange, list[Extent]]] = field(default_factory=list)
    extents: set[Extent] = field(default_factory=set)
    ends: set[tuple[int, int]] = field(default_factory=set)
    size: int = 0
    requests: int = 0

    def add(self, where: ByteRange, extents: list[Extent]) -> None:
        self.ranges.append((where, extents))
        for extent in extents:
            if extent not in self.extents:
                self.extents.add(extent)
                self.size += extent.stop - extent.start
                self.requests += (extent.key, extent.start) not in self.ends
                self.ends.add((extent.key, extent.stop))

    def may_stay(self) -> bool:
        """Whether tensors may stay where they are read: its ranges are large, and do not overlap."""
        if any(where.stop - where.start < _WORTH_STAYING for where, _ in self.ranges):
            return False
        extents = sorted(extent for _, extents in self.ranges for extent in extents)
        return all(one.key != other.key or one.stop <= other.start for one, other in pairwise(extents))

    def stretches(self) -> list[Extent]:
        """Its extents in order, with neighbours merged."""
        merged: list[Extent] = []
        for key, start, stop in sorted(self.extents):
            if merged and merged[-1].key == key and start <= merged[-1].stop + _GAP_BYTES:
                merged[-1] = Extent(key, merged[-1].start, max(stop, merged[-1].stop))
            else:
                merged.append(Extent(key, start, stop))
        return merged


def _unzeroed(size: int) -> memoryview:
    return np.empty(size, np.uint8).data


def _jobs(found: Located, ranges: Iterable[ByteRange]) -> Iterator[_Job]:
    job, remote = _Job(), found.store and found.store.folder is None
    for where in ranges:
        job.add(where, list(found.places[where.position].cut(where.start, where.stop)))
        if job.size >= OBJECT_BYTES or (remote and job.requests >= _REQUESTS_PER_JOB):
            yield job
            job = _Job()
    if job.ranges:
        yield job


async def read(
    session: Session,
    found: Located,
    ranges: Sequence[ByteRange],
    arrive: Callable[[ByteRange, Bytes], None],
    route: Route,
    deadline: Deadline,
) -> Route:
    """Hand each range to `arrive`. Returns the route to take for those that are left, if any are.

    A range that is missing, short or another record's is passed over: a worker is to judge what that means.
    """

    store, progress = found.store, False
    assert store is not None

    async def run(job: _Job) -> None:
        nonlocal progress
        stretches, allocate = job.stretches(), Spare.of if job.may_stay() else _unzeroed
        chunks = await store.get(found.addresses, stretches, allocate, deadline)
        data = [memoryview(one) for one in chunks]
        progress = True
        deadline.restart()

        def bytes_of(extent: Extent) -> memoryview:
            index = bisect_right(stretches, (extent.key, extent.start, MAX_INT)) - 1
            return data[index][extent.start - stretches[index].start : extent.stop - stretches[index].start]

        for where, extents in job.ranges:
            joined = bytes_of(extents[0]) if len(extents) == 1 else b"".join(map(bytes_of, extents))
            if len(joined) == where.stop - where.start and (
                where.start or found.places[where.position].opens(joined)
            ):
                arrive(where, joined)

    try:
        await store.window().each(run, _jobs(found, ranges))
    except OSError as error:
        if route is Route.DIRECT or progress:
            return Route.RENEWED
        session.detour.begin(store.label, error.strerror or str(error))
    else:
        session.detour.forget()
    return Route.WORKERS
