"""The forms of `write` and `fetch` that concern the payload store.

They have no verbs of their own, so a role that may write or read a buffer may do so there too, and no other.
"""

from collections.abc import Iterable, Sequence
from functools import partial

from rollq.core.errors import CorruptItem, UnknownBuffer
from rollq.core.packing import Blob
from rollq.items import places
from rollq.transport.protocol import ByteRange
from rollq.worker import messages
from rollq.worker.api.call import Call, Reply
from rollq.worker.store.db.statements import Transaction
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.model.groups import Item
from rollq.worker.store.payloads import objects, pieces
from rollq.worker.store.payloads.pieces import Outside

# The most that a signed URL takes, with a session token in it.
_URL_BYTES = 4096


async def reserve(call: Call) -> Reply:
    request, keeper = messages.ReserveObjects.parse(call.body), call.worker.keeper
    if request.release:
        await call.change(partial(objects.release, keys=request.release))

    def work(transaction: Transaction) -> list[int]:
        return objects.reserve(Ledger.open(transaction, call.buffer, lock=False), request.reserve)

    keys = []
    if keeper.present and request.reserve:
        if request.probe:
            await keeper.probe()
        keys = await call.worker.store.database.write(work)
    addresses = await keeper.addresses("PUT", call.buffer, keys)
    return {"store": keeper.describe(), "addresses": addresses, "seconds": keeper.address_seconds}


async def stored_items(call: Call, buffer_id: int, positions: Sequence[int]) -> dict[int, Item]:
    """Those of these items that are still stored."""

    try:
        return await call.look(lambda main: main.groups.at(positions) if main.buffer.id == buffer_id else {})
    except UnknownBuffer:
        return {}


async def directions(call: Call, found: Iterable[bytes | None], room: int, *, at_least: int = 0) -> Reply:
    """As many of these places as fit the room, and the addresses of their objects."""
    listed: list[bytes | None] = []
    keys: set[int] = set()
    for place in found:
        new = [key for key, _, _ in places.parse(place).extents if key not in keys] if place else ()
        room -= 5 + len(place or b"") + _URL_BYTES * len(new)
        if room < 0 and len(listed) >= at_least:
            break
        listed.append(place)
        keys.update(new)
    addresses = await call.worker.keeper.addresses("GET", call.buffer, list(keys))
    return {"store": call.worker.keeper.describe(), "places": listed, "addresses": addresses}


async def locate(call: Call, request: messages.Fetch) -> Reply:
    keeper, room = call.worker.keeper, call.worker.connection.message_bytes
    if request.probe:
        await keeper.probe()
    items = await stored_items(call, request.buffer_id, request.locate) if keeper.present else {}
    # A client that reads no shared records has to fetch their items.
    found = {
        at: item.record.place for at, item in items.items() if request.shared or item.record.members == 1
    }
    return await directions(call, map(found.get, request.locate), room, at_least=1)


async def read(call: Call, buffer_id: int, ranges: Sequence[ByteRange], limit: int) -> list[Blob]:
    """Up to `limit` stored bytes, also from the payload store, for a client that cannot reach that."""
    gone: list[Blob | Outside] = [None] * len(ranges)
    async with call.worker.fetching:
        await call.worker.connection.wait_until_sent()
        try:
            records = await call.look(
                lambda main: pieces.fetch(main, ranges, limit) if main.buffer.id == buffer_id else gone
            )
        except UnknownBuffer:
            records = gone
    return await fill_in(call, buffer_id, records)


async def fill_in(call: Call, buffer_id: int, records: list[Blob | Outside]) -> list[Blob]:
    """Read those of these ranges that lie in the store."""
    if not (outside := [one for one in records if isinstance(one, Outside)]):
        return records  # type: ignore[return-value]
    keeper = call.worker.keeper
    data = dict(zip(outside, await keeper.read(call.buffer, outside), strict=True))
    # Retention may have deleted them since their rows were read, which is no fault.
    if lost := [one.position for one, chunks in data.items() if chunks is None]:
        for position in await stored_items(call, buffer_id, lost):
            raise CorruptItem(
                f"the item at position {position} of {call.buffer!r} is missing, cut short or altered in "
                f"{keeper.store.label}. To go on without it, call "
                f"Admin.discard({call.buffer!r}, positions=[{position}])",
                position=position,
            )
    return [data[one] if isinstance(one, Outside) else one for one in records]
