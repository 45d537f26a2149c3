"""Storing the parts of writes. Whatever arrives during one commit goes together into the next."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from rollq.core.cancellation import stop
from rollq.core.errors import RollqError
from rollq.core.limits import MIB
from rollq.worker.store.facade import Store
from rollq.worker.store.writing.staging import Part
from rollq.worker.store.writing.writes import Outcome

# A bound on one transaction, so that a read never waits long behind it.
_COMMIT_ROWS = 20_000
# Fewer bytes than this take less time to store than a transaction takes to begin and end.
_WORTH_A_COMMIT = MIB // 4
_OVERTAKE_AFTER = 2.0


_Waiting = tuple[Sequence[Part], asyncio.Future[list[Outcome]]]


@dataclass
class _Line:
    """What waits to be stored in one buffer, and the commits that it waits for."""

    waiting: deque[_Waiting] = field(default_factory=deque)
    size: int = 0
    commits: set[asyncio.Task[None]] = field(default_factory=set)

    def take(self, room: int) -> list[_Waiting]:
        group: list[_Waiting] = []
        size = rows = 0
        while self.waiting and size < room and rows < _COMMIT_ROWS:
            group.append(self.waiting.popleft())
            size += sum(part.size for part in group[-1][0])
            rows += sum(len(part.rows) for part in group[-1][0])
        self.size -= size
        return group


class Intake:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lines: dict[str, _Line] = {}
        self._committers: set[asyncio.Task[None]] = set()

    async def submit(self, buffer: str, parts: Sequence[Part]) -> list[Outcome]:
        """Store parts, in their order, and return once that is on disk."""
        future: asyncio.Future[list[Outcome]] = asyncio.get_running_loop().create_future()
        line = self._lines.setdefault(buffer, _Line())
        line.waiting.append((parts, future))
        line.size += sum(part.size for part in parts)
        self._advance(buffer, line)
        return await future

    def _advance(self, buffer: str, line: _Line) -> None:
        # Small writes gain most from sharing a commit, and large ones from not waiting for it.
        while line.waiting and len(line.commits) < (
            self._store.database.writers if line.size >= _WORTH_A_COMMIT else 1
        ):
            self._start(buffer, line)
        if not line.commits:
            del self._lines[buffer]

    def _start(self, buffer: str, line: _Line) -> None:
        task = asyncio.create_task(self._commit(buffer, line.take(self._store.database.commit_bytes)))
        line.commits.add(task)
        self._committers.add(task)

        def make_way(_: object = None) -> None:
            timer.cancel()
            if task in line.commits:
                line.commits.remove(task)
                self._advance(buffer, line)

        # A commit that hangs on a dead connection must not hold up the writes behind it.
        timer = asyncio.get_running_loop().call_later(_OVERTAKE_AFTER, make_way)
        task.add_done_callback(make_way)
        task.add_done_callback(self._committers.discard)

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
        for line in self._lines.values():
            line.waiting.clear()
        await stop(*self._committers)
