"""Running store operations from the event loop."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from rollq.worker.store.db.base import Database
from rollq.worker.store.db.statements import Transaction
from rollq.worker.store.model.ledger import Ledger
from rollq.worker.store.writing import readers, writes
from rollq.worker.store.writing.staging import Part

T = TypeVar("T")


def finish(ledger: Ledger) -> None:
    """What every change ends with."""
    readers.follow(ledger)
    ledger.save()


class Store:
    def __init__(
        self, database: Database, on_commit: Callable[[str, Ledger], None] = lambda *_: None
    ) -> None:
        self.database = database
        self._on_commit = on_commit

    async def change(self, buffer: str, operation: Callable[[Ledger], T]) -> T:
        """Run an operation under the buffer's lock, and commit."""

        def work(transaction: Transaction) -> tuple[Ledger, T]:
            ledger = Ledger.open(transaction, buffer)
            return ledger, operation(ledger)

        return await self._commit(buffer, work)

    async def store_parts(self, buffer: str, parts: Sequence[Part]) -> list[writes.Outcome]:
        return await self._commit(buffer, lambda transaction: writes.store_parts(transaction, buffer, parts))

    async def _commit(self, buffer: str, work: Callable[[Transaction], tuple[Ledger, T]]) -> T:
        def work_and_save(transaction: Transaction) -> tuple[Ledger, T]:
            ledger, result = work(transaction)
            if ledger.locked:
                finish(ledger)
            return ledger, result

        ledger, result = await self.database.write(work_and_save)
        self._on_commit(buffer, ledger)
        return result

    async def look(self, buffer: str, operation: Callable[[Ledger], T]) -> T:
        """Run an operation that changes nothing, without the lock."""
        return await self.database.read(
            lambda transaction: operation(Ledger.open(transaction, buffer, lock=False))
        )
