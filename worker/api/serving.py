"""The reply that lists a batch's items, and the verb that sends their records."""

from collections.abc import Sequence

from rollq.core.limits import MESSAGE_BYTES
from rollq.core.packing import Blob, pack
from rollq.transport.protocol import ByteRange, Entry, by_record
from rollq.worker import messages
from rollq.worker.api import placing, singles
from rollq.worker.api.call import Call, Reply
from rollq.worker.store.delivery import batches
from rollq.worker.store.delivery.recorded import Served
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.model import formats
from rollq.worker.store.model.formats import Line
from rollq.worker.store.model.groups import Record
from rollq.worker.store.payloads import pieces


def _entry(line: Line) -> Entry:
    entry = Entry(
        *(line.position, line.stored, line.size, line.use_count, line.group, line.late_reward, line.resets),
        source=line.source,
        priority=line.priority,
        probability=line.probability,
        record=line.record,
        member=line.member,
        members=line.members,
    )
    if line.late:
        entry.late = [(one.name, one.stored, one.size) for one in formats.unpack_late(line.late)]
    return entry


def _fitting(entries: list[Entry], room: int, request: messages.Listing) -> tuple[list[Entry], int]:
    """As many as fit a message, and the room that they leave. The client asks again for the rest."""
    while (size := len(pack(entries))) > room and request.skip is not None and len(entries) > 1:
        entries = entries[: len(entries) // 2]
    return entries, room - size


def _lacks_much(distinct: Sequence[Sequence[Entry]]) -> bool:
    """Whether a share lacks enough of its records to fetch them in parts, at a round trip more."""
    stored = sum([sharing[0].stored for sharing in distinct])
    return sum([one[0].stored * len(one) // one[0].members for one in distinct]) < 0.9 * stored


def batch(call: Call, ledger: Ledger, served: Served, request: messages.Listing) -> Reply:
    """A share, for `send_off` to complete."""
    lines = served.share[request.skip or 0 :]
    entries, items = list(map(_entry, lines)), batches.items_of(ledger, lines)
    reply = {
        "status": "batch",
        "buffer_id": ledger.main.buffer.id,
        "number": served.batch.number,
        "lowest_version": served.shares.lowest_version,
        "tokens": served.shares.tokens,
        "count": len(served.share),
    }
    apart = not request.shared and any(entry.members > 1 for entry in entries)
    records: list[Record | None] = []
    distinct = [[entry] for entry in entries] if apart else by_record(entries)
    in_parts = _lacks_much(distinct)
    for sharing in distinct:
        item = items.get(sharing[0].position)
        records.append(record := None if item is None or (apart and sharing[0].members > 1) else item.record)
        if record and (request.layouts or (in_parts and len(sharing) < record.members)):
            sharing[0].layout = record.layout
    entries, room = _fitting(entries, call.worker.connection.message_bytes, request)
    # A batch that fits the reply comes with it, which saves a waiting trainer a round trip.
    stored = [record for record in records if record and not record.place]
    in_hand: Sequence[Blob] = []
    if len(stored) == len(records) and _may_come(entries, len(served.share), request, room, stored):
        in_hand = pieces.whole(ledger, stored)
    complete, located = len(in_hand) == len(records) and all(in_hand), None
    # Otherwise the way to its objects does.
    if call.worker.keeper.present and request.records and request.skip == 0 and not complete:
        located = [
            record and record.place for record in records[: len(entries if apart else by_record(entries))]
        ]
    return reply | {"items": entries, "located": located, "records": in_hand if complete else []}


def _may_come(
    entries: Sequence[Entry],
    count: int,
    request: messages.Listing,
    room: int,
    records: Sequence[Entry | Record],
) -> bool:
    """Whether the records are wanted whole, and fit."""
    wanted = request.records and len(entries) == count and not any(entry.layout for entry in entries)
    return wanted and sum([one.stored + 8 for one in records]) <= room


async def send_off(call: Call, reply: Reply, request: messages.Listing) -> Reply:
    """The payload store and its credentials may keep us waiting, which no transaction should."""
    if not request.shared and any(entry.members > 1 for entry in reply.get("items", ())):
        await _take_apart(call, reply, request)
    _count_sent(call, reply.get("records", ()))
    if found := reply.get("located"):
        room = call.worker.connection.message_bytes - len(pack(reply["items"]))
        reply["located"] = await placing.directions(call, found, room)
    return reply


async def _take_apart(call: Call, reply: Reply, request: messages.Listing) -> None:
    """List each member of a shared record as an item with a record of its own."""
    buffer_id, members = reply["buffer_id"], {one.position: one for one in reply["items"] if one.members > 1}
    for entry in members.values():
        entry.record, entry.member, entry.members = 0, 0, 1
    async for position, (row, _) in singles.make(call, buffer_id, list(members)):
        members[position].stored = row.stored
        members[position].layout = row.layout if request.layouts else None
    entries, room = _fitting(reply["items"], call.worker.connection.message_bytes, request)
    reply["items"], reply["located"] = entries, reply["located"] and reply["located"][: len(entries)]
    if _may_come(entries, reply["count"], request, room, entries):
        records = await singles.read(
            call, buffer_id, [ByteRange(one.position, 0, 0, one.stored) for one in entries]
        )
        if all(records):
            reply["records"], reply["located"] = records, None


def _count_sent(call: Call, records: Sequence[Blob]) -> None:
    if size := sum([sum(map(len, one)) if type(one) is list else len(one) for one in records if one]):
        call.worker.metrics.count_sent(call.buffer, size)


async def fetch(call: Call) -> Reply:
    request = messages.Fetch.parse(call.body)
    if request.locate:
        return await placing.locate(call, request)
    if request.shared:
        records = await placing.read(call, request.buffer_id, request.byte_ranges, MESSAGE_BYTES)
    else:
        records = await singles.read(call, request.buffer_id, request.byte_ranges)
    _count_sent(call, records)
    return {"records": records}
