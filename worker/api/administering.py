"""The verbs that declare, inspect and administer buffers."""

import contextlib
import json
from typing import Any

from rollq.core.errors import InvalidInput, Unavailable, UnknownBuffer
from rollq.worker import messages
from rollq.worker.api import singles
from rollq.worker.api.call import Call, Reply
from rollq.worker.store import readers
from rollq.worker.store.admission import writers
from rollq.worker.store.db.base import Work
from rollq.worker.store.delivery import consumers
from rollq.worker.store.experiments import course
from rollq.worker.store.experiments import reports as experiment_reports
from rollq.worker.store.ledger import Ledger
from rollq.worker.store.managing import amendments, buffers, chores, history, listing, reports
from rollq.worker.store.model.entities import Buffer

_BUFFERS_PER_PAGE = 100


def _description(call: Call, buffer_id: int, config: dict[str, Any]) -> Reply:
    stream = call.worker.streams.describe(config["name"])
    worker = {"payloads": call.worker.keeper.present, "max_payload": call.worker.connection.max_payload}
    return {"id": buffer_id, "config": config, **worker, **stream}


def _describe(call: Call, buffer: Buffer) -> Reply:
    experiment = buffer.experiment and json.loads(buffer.experiment.settings)
    return _description(call, buffer.id, buffer.config.model_dump()) | {"experiment_settings": experiment}


async def describe(call: Call) -> Reply:
    return await call.look(lambda ledger: _describe(call, ledger.buffer))


async def declare(call: Call) -> Reply:
    config = messages.Declare.parse(call.body).config
    return await create(call, config.name, lambda transaction: buffers.declare(transaction, config))


async def create(call: Call, name: str, work: Work[Buffer]) -> Reply:
    if name != call.buffer:
        raise InvalidInput(f"the config is for {name!r}, but the subject is for {call.buffer!r}")
    buffer = await call.worker.store.database.write(work)
    # Created before the reply, so that a publish can follow at once. Failing that, the feeder keeps trying.
    with contextlib.suppress(Unavailable):
        await call.worker.streams.ensure(call.buffer)
    call.worker.feeders.start(call.buffer, buffer.id)
    return _describe(call, buffer)


async def list_buffers(call: Call) -> Reply:
    after = messages.List.parse(call.body).after
    page = await call.worker.store.database.read(
        lambda transaction: buffers.page(transaction, after, _BUFFERS_PER_PAGE)
    )
    return {
        "buffers": [_description(call, *buffer) for buffer in page],
        "more": len(page) == _BUFFERS_PER_PAGE,
    }


async def stats(call: Call) -> Reply:
    # In this order, a message that is stored in between is counted twice rather than not at all.
    reader, backlog = messages.OfReader.parse(call.body).reader, await call.backlog()
    stats = await call.look(
        lambda ledger: (
            reports.stats(ledger.reader_named(reader))
            | _describe(call, ledger.buffer)
            | {"experiment": ledger.buffer.experiment and experiment_reports.stats(ledger)}
        )
    )
    stats["uncollected_objects"], stats["uncollected_reason"] = call.worker.keeper.uncollected
    return stats | {"publish_backlog": backlog, "ended": stats["ended"] and not backlog}


async def count(call: Call) -> Reply:
    request = messages.CountItems.parse(call.body)
    return await call.look(lambda ledger: listing.count(ledger, request))


async def query(call: Call) -> Reply:
    request, room = messages.Query.parse(call.body), call.worker.connection.message_bytes
    buffer_id, page = await call.look(lambda main: (main.buffer.id, listing.page(main, request, room)))
    return page if request.shared else await singles.listed(call, buffer_id, page)


async def episodes(call: Call) -> Reply:
    request, room = messages.Episodes.parse(call.body), call.worker.connection.message_bytes
    backlog = request.settled and await call.backlog()
    page = await call.look(lambda ledger: history.episodes(ledger, request, room))
    return page | {"over": page["over"] and not backlog}


async def entries(call: Call) -> Reply:
    request, room = messages.Entries.parse(call.body), call.worker.connection.message_bytes
    return await call.look(lambda ledger: history.entries(ledger, request, room))


async def consumer_names(call: Call) -> Reply:
    return {"names": await call.look(history.consumer_names)}


async def batches(call: Call) -> Reply:
    request = messages.Batches.parse(call.body)
    return await call.look(lambda ledger: history.trained(ledger, request))


async def archive(call: Call) -> Reply:
    request = messages.Archive.parse(call.body)
    return await call.change(lambda ledger: history.claim(ledger, request))


async def set_aside(call: Call) -> Reply:
    return {"messages": await call.look(listing.set_aside)}


async def _finish_long_jobs(call: Call, reader: str | None) -> None:
    """So that the caller finds its change complete. Should this worker die, upkeep does the rest."""

    def step(main: Ledger) -> bool:
        ledger = main.find_reader(reader)
        return ledger is not None and ledger.buffer.has_chores and chores.finish_long_jobs(ledger)

    while await call.change(step):
        pass


async def update(call: Call) -> Reply:
    request = messages.Update.parse(call.body)
    await call.once(request, lambda ledger: buffers.update(ledger, request.changes))
    await _finish_long_jobs(call, None)
    return await describe(call)


async def delete(call: Call) -> Reply:
    buffer_id = messages.Delete.parse(call.body).buffer_id
    gone = True
    # An earlier copy of this request may have got this far and no further.
    with contextlib.suppress(UnknownBuffer):
        gone = await call.change(lambda ledger: buffers.mark_deleted(ledger, buffer_id))
    if gone:
        await call.worker.streams.delete(call.buffer)
    return {}


async def end(call: Call) -> Reply:
    await call.once(
        messages.Change.parse(call.body),
        lambda ledger: (course.end if ledger.buffer.experiment else writers.end)(ledger),
    )
    return {}


async def reset(call: Call) -> Reply:
    request = messages.Reset.parse(call.body)
    return await call.once(request, lambda ledger: amendments.reset(ledger, request))


async def discard(call: Call) -> Reply:
    request = messages.Discard.parse(call.body)
    reply = dict(await call.once(request, lambda ledger: amendments.discard(ledger, request)))
    if reply.pop("newest", False):
        found = await call.look(lambda ledger: (amendments.newest_version(ledger), ledger.buffer.written))
        await call.change(lambda ledger: amendments.lower_newest_version(ledger, *found))
    return reply


async def drop_consumer(call: Call) -> Reply:
    request = messages.DropConsumer.parse(call.body)

    def work(main: Ledger) -> None:
        ledger = main.reader_named(request.reader)
        ledger.refuse_in_experiment("its trainer holds its steps, and goes only when it is deleted")
        consumers.remove(ledger, consumers.known_as(ledger, request.consumer))

    await call.once(request, work)
    await _finish_long_jobs(call, request.reader)
    return {}


async def drop_reader(call: Call) -> Reply:
    request = messages.DropReader.parse(call.body)
    await call.once(request, lambda ledger: readers.drop(ledger.reader_named(request.reader)))
    return {}


VERBS = {
    "describe": describe,
    "declare": declare,
    "list": list_buffers,
    "stats": stats,
    "count": count,
    "query": query,
    "episodes": episodes,
    "entries": entries,
    "consumers": consumer_names,
    "batches": batches,
    "archive": archive,
    "set_aside": set_aside,
    "update": update,
    "delete": delete,
    "end": end,
    "reset": reset,
    "discard": discard,
    "drop_consumer": drop_consumer,
    "drop_reader": drop_reader,
}
