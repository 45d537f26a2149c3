"""Storing planned writes so that doing it again stores nothing twice.

A write's id is the load's name and the number of rows before it, and never its content: a mended or longer
file cuts its last write differently, and must still meet the id that was used. The receipt of a repeated id
says how many rows that write held. Those are compared with the buffer before they are passed over.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from xxhash import xxh3_128_hexdigest

from rollq.admin.admin import Admin
from rollq.core.errors import InvalidInput
from rollq.core.filters import FilterOptions
from rollq.data.common import log, option
from rollq.data.loading.items import LoadedItem
from rollq.data.loading.sameness import signs
from rollq.producers.producer import Producer


@dataclasses.dataclass
class Loader:
    buffer: str
    producer: Producer
    admin: Admin
    name: str
    vouched: bool
    """The user chose the name, and so said which earlier load this one continues."""
    source: str | None
    """The same rows under two sources are two loads."""
    compare: Callable[[Any, Any], str | None]
    """Says why an item is not the stored one."""
    stored: int = 0
    already_stored: int = 0
    _namesakes: int = 1

    @property
    def full_name(self) -> str:
        return self.name if self._namesakes == 1 else f"{self.name}#{self._namesakes}"

    def run(self, writes: Iterator[list[LoadedItem]], report: Callable[[int, float | None], None]) -> None:
        pending: list[LoadedItem] = []
        while pending or (pending := next(filter(None, writes), [])):
            before = self.stored + self.already_stored
            key = self.full_name if self.source is None else (self.full_name, self.source)
            write_id = f"load:{xxh3_128_hexdigest(ascii(key).encode())}:{before}"
            receipt = self.producer.write([entry.item for entry in pending], write_id=write_id)
            if not receipt.duplicate:
                if not before and self._namesakes > 1:
                    log.warning(
                        "the buffer has other rows from a %r, so these go by %r", self.name, self.full_name
                    )
                self.stored += receipt.count
            else:
                while len(pending) < receipt.count and (more := next(filter(None, writes), [])):
                    pending += more
                if not self._is_stored(pending[: receipt.count], receipt.positions):
                    self._namesakes += 1
                    continue
                self.already_stored += min(receipt.count, len(pending))
            report(self.stored + self.already_stored, pending[-1].progress)
            pending = pending[receipt.count :]

    def _is_stored(self, entries: list[LoadedItem], positions: range) -> bool:
        """True if the entries are what lies at the positions, false if that came from another source."""
        span: FilterOptions = {"position_min": positions.start, "position_max": positions.stop - 1}
        found = self.admin.query(self.buffer, limit=None, **span)
        if len(found) < len(positions):
            if not self.vouched:
                raise InvalidInput(
                    f"{entries[0].place}: rows were loaded under the name {self.full_name!r} before, and "
                    "have been deleted since, so they cannot be compared with these. If this is the same "
                    f"data, say {option('name', self.full_name)}; if not, choose another {option('name')}"
                )
            log.warning("%s: passing over rows that were loaded and have been deleted", entries[0].place)
            return True
        # A curriculum, say, may have changed priorities since. That is no change to the rows.
        listed = self.admin.list_items(self.buffer, limit=None, **span)
        found = [
            dataclasses.replace(item, priority=entry.item.priority) if info.priority_was_updated else item
            for entry, item, info in zip(entries, found, listed, strict=False)
        ] + found[len(entries) :]
        causes = (self.compare(entry.item, item) for entry, item in zip(entries, found, strict=False))
        changed, cause = next((pair for pair in zip(entries, causes, strict=False) if pair[1]), (None, None))
        if changed is None:
            return True
        # Two files may well both be called train.jsonl. Having no row in common tells that from an edit.
        known = {sign for item in found for sign in signs(item)}
        if not (self.vouched or self.already_stored or self.stored) and known.isdisjoint(
            sign for entry in entries for sign in signs(entry.item)
        ):
            return False
        raise InvalidInput(
            f"{changed.place}: this is not what an earlier load of {self.full_name!r} stored for the row: "
            f"{cause}. Undo the change, or load into a new buffer. To add "
            f"every row again as other data, choose another {option('name')}"
        )
