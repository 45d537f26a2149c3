"""The reply that lists a batch's items, and the verb that sends their records."""

from collections.abc import Sequence

from rollq.core.errors import UnknownBuffer
from rollq.core.packing import Blob, pack
from rollq.transport.protocol import Entry
from rollq.worker import messages
from rollq.worker.api import placing
from rollq.worker.api.call import Call, Reply
from rollq.worker.store.delivery import batches
from rollq.worker.store.delivery.recorded import Served
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.model import formats
from rollq.worker.store.model.formats import Line
from rollq.worker.store.model.groups import Record
from rollq.worker.store.payloads import pieces
from rollq.worker.store.payloads.pieces import Outside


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
        entry.late = [(one.name, one.stored, one.size) for one in formats.LATE_FIELDS.read(line.late)]
    return entry


def _by_record(entries: Sequence[Entry]) -> dict[int, list[Entry]]:
    by_record: dict[int, list[Entry]] = {}
    for entry in entries:
        by_record.setdefault(entry.record or entry.position, []).append(entry)
    return by_record


def batch(call: Call, ledger: Ledger, served: Served, request: messages.Listing) -> Reply:
    """As much of a share as fits a message. The client asks again for the rest of its list."""
    room, lines = call.worker.connection.message_bytes, served.share[request.skip or 0 :]
    entries, items = list(map(_entry, lines)), batches.items_of(ledger, lines)
    records: dict[int, Record | None] = {}
    for key, sharing in _by_record(entries).items():
        item = items.get(sharing[0].position)
        record = records[key] = item and item.record
        if record and (request.layouts or len(sharing) < record.members):
            sharing[0].layout = record.layout
    while (size := len(pack(entries))) > room and request.skip is not None and len(entries) > 1:
        entries = entries[: len(entries) // 2]
    in_hand: Sequence[Blob] = []
    # A batch that fits the reply comes with it, which saves a waiting trainer a round trip.
    stored = [record for record in records.values() if record and not record.place]
    wanted = (
        request.records and not request.skip and len(entries) == len(lines) and len(stored) == len(records)
    )
    if (
        wanted
        and not any(entry.layout for entry in entries)
        and size + sum([one.stored + 8 for one in stored]) <= room
    ):
        in_hand = pieces.whole(ledger, stored)
    complete, located = len(in_hand) == len(records) and all(in_hand), None
    # Otherwise the way to its objects does.
    if call.worker.keeper.present and request.records and request.skip == 0 and not complete:
        located = [(record := records[key]) and record.place for key in _by_record(entries)]
    return {
        "status": "batch",
        "buffer_id": ledger.main.buffer.id,
        "number": served.batch.number,
        "lowest_version": served.shares.lowest_version,
        "tokens": served.shares.tokens,
        "count": len(served.share),
        "items": entries,
        "located": located,
        "records": in_hand if complete else [],
    }


async def send_off(call: Call, reply: Reply) -> Reply:
    """Signing addresses may wait for the store's credentials, which no transaction should."""
    _count_sent(call, reply.get("records", ()))
    if found := reply.get("located"):
        room = call.worker.connection.message_bytes - len(pack(reply["items"]))
        reply["located"] = await placing.directions(call, found, room)
    return reply


def _count_sent(call: Call, records: Sequence[Blob]) -> None:
    if size := sum([sum(map(len, one)) if type(one) is list else len(one) for one in records if one]):
        call.worker.metrics.count_sent(call.buffer, size)


async def fetch(call: Call) -> Reply:
    request = messages.Fetch.parse(call.body)
    if request.locate:
        return await placing.locate(call, request)
    ranges = request.byte_ranges
    found: list[Blob | Outside] = [None] * len(ranges)
    async with call.worker.fetching:
        await call.worker.connection.wait_until_sent()
        try:
            found = await call.look(
                lambda main: pieces.fetch(main, ranges) if main.buffer.id == request.buffer_id else found
            )
        except UnknownBuffer:
            return {"records": found}
    records = await placing.fill_in(call, request.buffer_id, found)
    _count_sent(call, records)
    return {"records": records}
