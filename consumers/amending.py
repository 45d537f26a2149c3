"""What a consumer may change of the items that it has read."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

from rollq.client.session import Description, Session, new_id
from rollq.client.upload import split, upload
from rollq.core.errors import InvalidInput, TooLarge
from rollq.core.limits import MAX_PAGE_ITEMS, MAX_WRITE_ITEMS
from rollq.items import codec
from rollq.items.records import Encoded
from rollq.transport.flow_control import Deadline

log = logging.getLogger(__name__)


class Amender:
    def __init__(self, session: Session, buffer: Description, speaker: dict[str, Any]) -> None:
        """`speaker` says which consumer this is, so that a fenced one changes nothing."""
        self._session = session
        self._buffer = buffer
        self._speaker = speaker
        self._warned = False

    @property
    def _setter(self) -> dict[str, Any]:
        return self._speaker | {"buffer_id": self._buffer.id}

    def encode(self, items: Sequence[Any], fields: Mapping[str, Sequence[Any]]) -> list[tuple[int, Encoded]]:
        """The records for the values that are not None, each with its item's index."""
        if self._buffer.config.kind == "task":
            raise InvalidInput("fields are set on experiences, and this batch holds tasks")
        records = []
        for index, item in enumerate(items):
            for name, values in fields.items():
                if values[index] is not None:
                    records.append((index, self._encode(name, values[index], item, index)))
        return records

    def _encode(self, name: str, value: Any, item: Any, index: int) -> Encoded:
        try:
            encoded = codec.encode_late(name, value, of=item)
        except (InvalidInput, TooLarge) as error:
            kind = TooLarge if isinstance(error, TooLarge) else InvalidInput
            raise kind(f"{name} of item {index}: {error}", **error.details | {"index": index}) from None
        if encoded.row.flaw and not (self._warned or self._buffer.config.check_lengths):
            self._warned = True
            log.warning("item %d: %s, which collate will refuse", index, encoded.row.flaw)
        return encoded

    async def set(self, records: Iterable[tuple[int, Encoded]], deadline: Deadline) -> None:
        """Store records, each given with its item's position."""
        rest = iter(records)
        while some := list(islice(rest, MAX_WRITE_ITEMS)):
            await self._store([one for _, one in some], [position for position, _ in some], deadline)

    async def _store(self, records: list[Encoded], positions: list[int], deadline: Deadline) -> None:
        header, session = {"write_id": new_id(), "setter": self._setter}, self._session
        await upload(
            session,
            self._buffer.config.name,
            "set",
            lambda: split(header, records, session.connection.message_bytes, positions),
            deadline,
        )

    async def drop(self, positions: Iterable[int], deadline: Deadline) -> None:
        rest = iter(positions)
        while some := list(islice(rest, MAX_PAGE_ITEMS)):
            await self._session.change(
                self._buffer.config.name, "drop", self._setter | {"positions": some}, deadline
            )
