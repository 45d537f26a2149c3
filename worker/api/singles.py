"""A record for each item, made from its group's, for clients that do not read shared ones."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Hashable, Sequence

from rollq.core.errors import CorruptItem, InvalidInput, TooLarge
from rollq.core.limits import MAX_WRITE_BYTES, MESSAGE_BYTES, MIB
from rollq.core.packing import Blob
from rollq.items.records import Encoded
from rollq.items.shared.reading import Parts, SharedRecord
from rollq.transport.protocol import ByteRange
from rollq.worker.api import placing
from rollq.worker.api.call import Call, Reply
from rollq.worker.store.model.groups import Item

# How much is read and unpacked at a time, and how much of it is kept for the requests that follow.
_AT_ONCE_BYTES, _KEPT_BYTES = 8 * MIB, 32 * MIB


def _key(buffer_id: int, item: Item) -> Hashable:
    # After a restore from a backup, a position can be another item's. An upload's id cannot.
    return buffer_id, item.record.upload, item.member.position


async def make(call: Call, buffer_id: int, positions: Sequence[int]) -> AsyncIterator[tuple[int, Encoded]]:
    """The records of those of these items that are still stored, and share one."""
    kept, turn, size = call.worker.singles, list[Item](), 0
    for position, item in sorted((await placing.stored_items(call, buffer_id, positions)).items()):
        if item.record.members == 1:
            continue
        if (encoded := kept.get(_key(buffer_id, item))) is not None:
            yield position, encoded
            continue
        turn.append(item)
        if (size := size + item.member.size) >= _AT_ONCE_BYTES:
            async for made in _make_all(call, buffer_id, turn):
                yield made
            turn, size = [], 0
    async for made in _make_all(call, buffer_id, turn):
        yield made


async def _make_all(call: Call, buffer_id: int, items: Sequence[Item]) -> AsyncIterator[tuple[int, Encoded]]:
    by_record: dict[int, list[Item]] = defaultdict(list)
    for item in items:
        by_record[item.record.first].append(item)
    wanted = {first: _ranges(members) for first, members in by_record.items()}
    ranges = [one for some in wanted.values() for one in some]
    blobs = iter(await placing.read(call, buffer_id, ranges, MAX_WRITE_BYTES) if ranges else ())
    for first, members in by_record.items():
        found = {one.start: next(blobs) for one in wanted[first]}
        parts = {start: b"".join(one) if type(one) is list else one for start, one in found.items() if one}
        if len(parts) == len(found):
            for item, encoded in zip(members, _take_apart(call, members, parts), strict=True):  # type: ignore[arg-type]
                _keep(call.worker.singles, _key(buffer_id, item), encoded)
                yield item.member.position, encoded
        # Other requests share this thread.
        await asyncio.sleep(0)


def _ranges(members: Sequence[Item]) -> list[ByteRange]:
    record, ends = members[0].record, [(0, members[0].record.stored)]
    if record.layout is not None and len(members) < record.members:
        ends = SharedRecord(record.layout, record.stored, [item.member.rank for item in members]).ranges()
    return [ByteRange(members[0].member.position, 0, *pair) for pair in ends]


def _take_apart(call: Call, members: Sequence[Item], parts: Parts) -> list[Encoded]:
    record, ranks = members[0].record, [item.member.rank for item in members]
    try:
        shared = SharedRecord(parts.get(0) or record.layout or b"", record.stored, ranks)
        return shared.singles(parts, sum(item.member.size for item in members))
    except InvalidInput as error:
        # Damage to one member's bytes spares the others, so the error has to name that member.
        for item in members if len(members) > 1 else ():
            _take_apart(call, [item], parts)
        position = members[0].member.position
        raise CorruptItem(
            f"the item at position {position} of {call.buffer!r} does not decode: {error}. "
            "To go on without it, discard that position",
            position=position,
        ) from None


def _keep(kept: dict[Hashable, Encoded], key: Hashable, encoded: Encoded) -> None:
    """Only a record that takes several requests is worth keeping."""
    if encoded.row.stored > MESSAGE_BYTES // 2:
        while kept and sum(one.row.stored for one in kept.values()) + encoded.row.stored > _KEPT_BYTES:
            del kept[next(iter(kept))]
        kept[key] = encoded


async def read(call: Call, buffer_id: int, ranges: Sequence[ByteRange]) -> list[Blob]:
    """Ranges of the items' own records, and of their late fields."""
    asked: dict[int, list[int]] = defaultdict(list)
    for index, one in enumerate(ranges):
        if not one.record:
            asked[one.position].append(index)
    made: dict[int, Blob] = {}
    size = 0
    async for position, (_, record) in make(call, buffer_id, list(asked)):
        for index in asked[position]:
            cut = record[ranges[index].start : ranges[index].stop]
            made[index], size = cut or None, size + len(cut)
        if size > MESSAGE_BYTES:
            raise TooLarge("a fetch must fit one message", size=size, limit=MESSAGE_BYTES)
    rest = [one for index, one in enumerate(ranges) if index not in made]
    others = iter(await placing.read(call, buffer_id, rest, MESSAGE_BYTES - size) if rest else ())
    return [made[index] if index in made else next(others) for index in range(len(ranges))]


async def listed(call: Call, buffer_id: int, page: Reply) -> Reply:
    """A page of `query`, with each item's `stored` as the length of its own record."""
    items = [dict(zip(page["fields"], row, strict=True)) for row in page["items"]]
    if not (members := {item["position"]: item for item in items if item["members"] > 1}):
        return page
    async for position, (row, _) in make(call, buffer_id, list(members)):
        members[position] |= {"stored": row.stored, "record_stored": row.stored}
        members[position] |= {"record": 0, "member": 0, "members": 1}
    return page | {"items": [list(item.values()) for item in items]}
