"""From messages to stored writes. Whatever arrives during one commit goes together into the next."""

import asyncio
from collections import deque
from collections.abc import Coroutine, Sequence
from typing import Any, cast

from xxhash import xxh3_128_hexdigest

from rollq.core.checks import check_text
from rollq.core.errors import InvalidInput, RollqError
from rollq.core.limits import MAX_ID_BYTES, MIB
from rollq.core.protocol import new_upload_id
from rollq.core.records import Row, cut, seal_plain
from rollq.core.tasks import stop
from rollq.worker import messages
from rollq.worker.store.facade import Store
from rollq.worker.store.writes import Outcome, Part, check_layout

# Bounds on one transaction, so that a read never waits long behind it.
_COMMIT_BYTES = 16 * MIB
_COMMIT_ROWS = 20_000
_OVERTAKE_AFTER = 2.0


def parse_part(body: Any) -> Part:
    """Check a write's message, in either of its two forms."""
    if isinstance(body, dict) and "items" in body:
        return _from_plain(messages.PlainWrite.parse(body))
    message = messages.WritePart.parse(body)
    rows = cast(list[Row], message.rows)
    if (message.part == 0) != (message.first_piece == 0):
        raise InvalidInput("the part's number disagrees with first_piece")
    for text in {text for row in rows for text in (row[6], row[7], row[10])}:
        if not text.isascii() or "\0" in text or len(text) > MAX_ID_BYTES:
            check_text(text, "a part of an eid")
    size = sum(map(len, message.pieces))
    if message.last and message.part == 0:
        check_layout(rows, len(message.pieces), size)
    # Tied to the write, so that reusing an upload's id cannot touch another write's bytes.
    tie = xxh3_128_hexdigest(f"{message.upload}:{message.write_id}".encode())
    upload = message.upload[:12] + tie[:16]
    return Part(
        message.write_id,
        upload,
        message.kind,
        message.part,
        message.last,
        message.first_piece,
        rows,
        message.pieces,
        size,
    )


def _from_plain(message: messages.PlainWrite) -> Part:
    kinds, rows, pieces = set(), [], []
    for index, document in enumerate(message.items):
        try:
            kind, (row, record) = seal_plain(document)
        except InvalidInput as error:
            raise InvalidInput(f"item {index}: {error}", index=index) from None
        kinds.add(kind)
        rows.append(row)
        pieces += [bytes(piece) for piece in cut(record)]
    if len(kinds) > 1:
        raise InvalidInput("a write holds experiences or tasks, not both")
    upload = new_upload_id()
    return Part(message.write_id, upload, kinds.pop(), 0, True, 0, rows, pieces, sum(map(len, pieces)))


_Waiting = tuple[Sequence[Part], asyncio.Future[list[Outcome]]]


class Intake:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._queues: dict[str, deque[_Waiting]] = {}
        self._committers: set[asyncio.Task[None]] = set()

    async def submit(self, buffer: str, parts: Sequence[Part]) -> list[Outcome]:
        """Store parts, in their order, and return once that is on disk."""
        future: asyncio.Future[list[Outcome]] = asyncio.get_running_loop().create_future()
        if buffer not in self._queues:
            self._queues[buffer] = deque()
            self._start(self._drain(buffer))
        self._queues[buffer].append((parts, future))
        return await future

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._committers.add(task)
        task.add_done_callback(self._committers.discard)
        return task

    async def _drain(self, buffer: str) -> None:
        queue = self._queues[buffer]
        while queue:
            group: list[_Waiting] = []
            size = rows = 0
            while queue and size < _COMMIT_BYTES and rows < _COMMIT_ROWS:
                group.append(queue.popleft())
                size += sum(part.size for part in group[-1][0])
                rows += sum(len(part.rows) for part in group[-1][0])
            # A commit that hangs on a dead connection must not hold up the writes behind it.
            await asyncio.wait([self._start(self._commit(buffer, group))], timeout=_OVERTAKE_AFTER)
        del self._queues[buffer]

    async def _commit(self, buffer: str, group: Sequence[_Waiting]) -> None:
        try:
            outcomes = iter(
                await self._store.store_parts(buffer, [part for parts, _ in group for part in parts])
            )
        except Exception as error:
            if len(group) > 1 and not isinstance(error, RollqError):
                # Whatever it was that the checks missed, it must fail only the write that it is in.
                for waiting in group:
                    await self._commit(buffer, [waiting])
                return
            for _, future in group:
                if not future.done():
                    future.set_exception(error)
            return
        for parts, future in group:
            own = [next(outcomes) for _ in parts]
            if not future.done():
                future.set_result(own)

    async def close(self) -> None:
        await stop(*self._committers)
