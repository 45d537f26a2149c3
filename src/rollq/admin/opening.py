"""Opening listed items, of which some may be huge and some may not decode at all."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from rollq.admin.reports import ItemInfo
from rollq.core.errors import CorruptItem
from rollq.core.limits import MIB
from rollq.items.records import Document

_PAGE_BYTES = 32 * MIB


class Opener(Protocol):
    async def documents(self, name: str, items: Sequence[ItemInfo]) -> dict[int, Document]: ...


def pages(items: Sequence[ItemInfo]) -> Iterator[list[ItemInfo]]:
    """Split a listing so that no more than a page's bytes are open at once."""
    page: list[ItemInfo] = []
    size = 0
    for item in items:
        page.append(item)
        if (size := size + item.size) >= _PAGE_BYTES or item is items[-1]:
            yield page
            page, size = [], 0


async def open_items(admin: Opener, name: str, items: Sequence[ItemInfo]) -> dict[int, Document | str]:
    """Each item's fields, or the reason why it has none, by position."""
    found: dict[int, Document | str] = {item.position: "the item has been deleted" for item in items}
    try:
        found.update(await admin.documents(name, items) if items else {})
    except CorruptItem as error:
        if len(items) == 1:
            return {error.position: error.message}
        for half in items[: len(items) // 2], items[len(items) // 2 :]:
            found.update(await open_items(admin, name, half))
    return found
