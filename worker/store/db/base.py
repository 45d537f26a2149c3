"""Running transactions, with retries for what may pass."""

import abc
import asyncio
import logging
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, TypeVar

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

from rollq.core.errors import RollqError, Unavailable
from rollq.transport.flow_control import backoff
from rollq.transport.protocol import Transient
from rollq.worker.clock import Clock
from rollq.worker.store.db.statements import Conflict, Transaction

log = logging.getLogger(__name__)

T = TypeVar("T")
Work = Callable[[Transaction], T]

VERSION_TABLE = "rollq_version"
_MIGRATIONS = Path(__file__).parents[1] / "model" / "migrations"


class Database(abc.ABC):
    writers: ClassVar[int]
    """How many large writes are worth storing at once."""
    commit_bytes: ClassVar[int]
    """How much may share a commit. More would keep reads waiting, or the other writers idle."""

    def __init__(self, label: str, retries: int, retry_interval: float) -> None:
        self.label = label
        """Names the database in logs and errors, without a password."""
        self.clock = Clock()
        self.failed_at = 0.0
        """When, on the monotonic clock, the database last failed to serve."""
        self._retries = retries
        self._retry_interval = retry_interval

    async def open(self) -> None:
        """Connect, and bring the schema up to date."""
        await self.write(self._migrate)

    async def write(self, work: Work[T]) -> T:
        """Run `work` in a transaction that is synced to disk when this returns. It may run more than once."""
        return await self._retrying(work, writing=True)

    async def read(self, work: Work[T]) -> T:
        return await self._retrying(work, writing=False)

    async def _retrying(self, work: Work[T], *, writing: bool) -> T:
        def on_time(transaction: Transaction) -> T:
            transaction.skew = self.clock.skew
            return work(transaction)

        pauses = backoff(self._retry_interval / 4, self._retry_interval)
        failures = 0
        while True:
            try:
                return await self._transact(on_time, writing=writing)
            except Conflict:
                continue
            except RollqError:
                raise
            except Exception as error:
                failure = self._diagnose(error)
                if failure is None:
                    raise
            self.failed_at = self.clock.monotonic()
            failures += 1
            if not isinstance(failure, Transient) or failures > self._retries:
                raise failure
            log.debug("retrying: %s", failure)
            await asyncio.sleep(next(pauses))

    def _migrate(self, transaction: Transaction) -> None:
        connection = transaction.connection
        self._lock_schema(connection)
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
        known = {script.revision for script in ScriptDirectory.from_config(config).walk_revisions()}
        found = MigrationContext.configure(
            connection, opts={"version_table": VERSION_TABLE}
        ).get_current_revision()
        if found is not None and found not in known:
            raise Unavailable(
                f"{self.label} has schema version {found}, which is newer than this rollq "
                f"(it knows up to {max(known)}). Nothing was changed; upgrade rollq"
            )
        command.upgrade(config, "head")

    @abc.abstractmethod
    async def _transact(self, work: Work[T], *, writing: bool) -> T: ...

    @abc.abstractmethod
    def _diagnose(self, error: Exception) -> Unavailable | None:
        """Say what a driver's error means: `Transient` if trying again may help, None if it is a bug."""

    @abc.abstractmethod
    def _lock_schema(self, connection: Connection) -> None: ...

    @abc.abstractmethod
    async def close(self) -> None: ...
