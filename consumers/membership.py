"""A consumer's standing with the workers: its lease, and what it owes them about past batches."""

import asyncio
import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from rollq.client.session import Description, Parse, Session
from rollq.consumers.options import ConsumerOptions
from rollq.core.errors import Fenced, LeaseLost, RollqError, UnknownBuffer
from rollq.transport.flow_control import Deadline
from rollq.transport.protocol import unpack_reply

log = logging.getLogger(__name__)

_LONGEST_RENEWAL_INTERVAL = 15.0
_LEAVE_TIMEOUT = 30.0


class Membership:
    def __init__(
        self, session: Session, buffer: Description, consumer: str, epoch: int, options: ConsumerOptions
    ) -> None:
        self.id = consumer
        self.speaker = {"consumer": consumer, "epoch": epoch, **self.identity(options)}
        """What tells a worker whose request this is."""
        self.scope = f"{buffer.id}/{options.reader_name or ''}"
        self.keeps_its_batches = options.name is not None and not options.void_unfit
        """Whether a batch that comes again has the same number and the same items."""
        self.ranks = options.dp_size
        self.returned: set[int] = set()
        """Batches that the caller has had, and has neither acknowledged nor given back."""
        self.given_back = 0
        # Verdicts ride on each request until one is answered, so none is lost to a timeout.
        self.verdicts: dict[str, set[int]] = {"ack": set(), "nack": set(), "void": set()}
        self._unconfirmed: set[int] = set()
        """Acknowledgements that a worker has yet to record. They ride along with later requests."""
        self.reads = 0
        """How many of its requests for a batch are under way."""
        self.abandoned = 0
        """The last batch that it has stopped waiting for. A worker may still record it."""
        self._session = session
        self._buffer = buffer.config.name
        self._options = options
        self._renewal = asyncio.create_task(self._renew())

    @staticmethod
    def identity(options: ConsumerOptions) -> dict[str, Any]:
        ranks = {"dp_rank": options.dp_rank, "dp_size": options.dp_size}
        return {"reader": options.reader_name, "launch": options.launch, **ranks}

    @contextlib.contextmanager
    def hearing_refusals(self) -> Iterator[None]:
        """Once the caller has been told that a void is refused, it need not ride on further requests."""
        try:
            yield
        except Fenced:
            self.verdicts["nack"].clear()
            self.verdicts["void"].clear()
            raise

    def decide(self, verdict: str, number: int) -> None:
        self.returned.discard(number)
        self.verdicts[verdict].add(number)
        self.given_back += verdict == "nack"

    def decide_all(self, verdict: str) -> None:
        self.verdicts[verdict] |= self.returned
        self.returned.clear()

    async def call(
        self, verb: str, body: dict[str, Any], deadline: Deadline, parse: Parse = unpack_reply
    ) -> Any:
        """Make a request in this consumer's name, with the verdicts that are owed and that `body` lacks."""
        owed = {name: sorted(owed) for name, owed in self.verdicts.items() if owed and name not in body}
        if self._unconfirmed and "ack" not in body and "idle" not in body:
            owed["ack"] = sorted(self._unconfirmed.union(owed.get("ack", ())))
        self.reads += verb == "read"
        try:
            reply = await self._session.call(self._buffer, verb, self.speaker | owed | body, deadline, parse)
        except BaseException:
            self.abandoned = max(self.abandoned, body["number"] if verb == "read" else 0)
            raise
        finally:
            self.reads -= verb == "read"
        for verdict, numbers in owed.items():
            self.verdicts[verdict].difference_update(numbers)
        self._unconfirmed = self._unconfirmed.difference(owed.get("ack", ())).union(reply.get("owed", ()))
        return reply

    def begin_epoch(self, epoch: int) -> None:
        """After a restore, nothing is owed for the batches that were read before it."""
        self.speaker["epoch"], self.given_back = epoch, 0
        for numbers in (self.returned, self._unconfirmed, *self.verdicts.values()):
            numbers.clear()

    async def settle(self, deadline: Deadline) -> None:
        if any(self.verdicts.values()):
            await self.call("settle", {}, deadline)

    async def _renew(self) -> None:
        interval = min(self._options.lease / 4, _LONGEST_RENEWAL_INTERVAL)
        while True:
            await asyncio.sleep(interval)
            try:
                # A renewal that went to a dead worker must not hold up the next one.
                async with asyncio.timeout(interval):
                    await self.call("settle", {"idle": not self.reads}, Deadline(interval))
            except (LeaseLost, UnknownBuffer):
                return
            except (RollqError, TimeoutError) as error:
                if isinstance(error, Fenced) and not (self.verdicts["nack"] or self.verdicts["void"]):
                    return
                log.debug("cannot renew the lease on %r: %r", self._buffer, error)

    def abandon(self) -> None:
        self._renewal.cancel()

    async def leave(self) -> None:
        self.abandon()
        owed = sorted(self.verdicts["ack"] | self._unconfirmed)
        timeout = min(self._session.deadline().remaining, _LEAVE_TIMEOUT) if owed else 0
        try:
            with contextlib.suppress(LeaseLost, UnknownBuffer):
                await self.call("leave", {}, Deadline(timeout))
        except Fenced as error:
            log.warning("closing changed nothing: %s", error)
        except RollqError as error:
            if owed:
                log.warning("batches %s of %r may come again: %s", owed, self._buffer, error)
