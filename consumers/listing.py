"""From a worker's answer with a batch to that batch's items."""

from collections.abc import Awaitable, Callable
from typing import Any, TypedDict

from rollq.client.decoding import Decoder
from rollq.client.download import download
from rollq.client.session import Description, Session
from rollq.client.store_reads import Directions
from rollq.core.errors import CorruptItem
from rollq.transport import protocol
from rollq.transport.flow_control import Deadline
from rollq.transport.protocol import Entry


class Answer(TypedDict, total=False):
    """The result of a read or a replay. Its status says which other fields it has."""

    status: str
    warning: str
    number: int
    lowest_version: int
    tokens: int
    count: int
    items: list[Entry]
    located: Directions | None
    records: list[memoryview]
    since: int
    available: int
    progress_ago: float | None
    current: bool
    owed: list[int]


unpack_answer = protocol.reply_unpacker(Answer)


async def ask_for_all(ask: Callable[[dict[str, Any]], Awaitable[Answer]]) -> Answer:
    """Ask for a batch, and again for the rest of its list of items if one message cannot hold that."""
    answer = await ask({"skip": 0})
    while answer["status"] == "batch" and len(answer["items"]) < answer["count"]:
        more = await ask({"skip": len(answer["items"]), "number": answer["number"]})
        if more["status"] == "batch" and more["count"] == answer["count"]:
            answer["items"] += more["items"]
        else:
            # It has been voided, or has lost items, in between.
            answer = await ask({"skip": 0})
    return answer


async def fetch_items(
    session: Session, buffer: Description, decoder: Decoder, answer: Answer, deadline: Deadline
) -> list[Any]:
    deadline.restart()
    entries, located = answer["items"], answer.pop("located", None)
    items = await download(
        session, buffer, entries, decoder, deadline, in_hand=answer.pop("records"), located=located
    )
    for position in (entry.position for entry in entries):
        if position not in items:
            raise CorruptItem(
                f"the item at position {position} of {buffer.config.name!r} is not stored any more",
                position=position,
            )
    return [items[entry.position] for entry in entries]
