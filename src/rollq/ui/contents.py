"""Opening items for display. Their free-form fields may hold anything, and some do not decode at all."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollq.admin.admin import AsyncAdmin
from rollq.admin.reports import ItemInfo
from rollq.core.errors import CorruptItem
from rollq.core.limits import MIB
from rollq.items.records import Document
from rollq.ui.plain import to_json

_PREVIEW_CHARACTERS = 240
# A line of preview is not worth downloading images or expert routes for.
_PREVIEW_BYTES = 2 * MIB
_SMALL_ARRAY = 16


async def open_items(admin: AsyncAdmin, name: str, items: Sequence[ItemInfo]) -> dict[int, Document | str]:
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


def as_text(value: Any, *, indent: int | None = 2) -> str:
    """Text as it is, and anything else as JSON with large arrays reduced to their shape."""
    outline = _outline(value)
    return outline if isinstance(outline, str) else to_json(outline, indent=indent, ascii_only=False)


def shape_of(array: Any) -> str:
    return f"{array.dtype}{list(array.shape)}"


def _outline(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _outline(element) for key, element in value.items()}
    if isinstance(value, list | tuple):
        return [_outline(element) for element in value]
    if isinstance(value, np.ndarray) and not 0 < value.size <= _SMALL_ARRAY:
        return f"<{shape_of(value)}>"
    if isinstance(value, bytes):
        return f"<{len(value):,} bytes>"
    return value


def message_text(message: Any) -> str:
    """A chat message's content, or if it has none, whatever else it has."""
    if not isinstance(message, dict):
        return as_text(message, indent=None)
    rest = {key: value for key, value in message.items() if key != "role" and value is not None}
    return as_text(rest.pop("content", ""), indent=None) or as_text(rest or "", indent=None)


def _preview(document: Document | str) -> str:
    if isinstance(document, str):
        return f"({document})"
    if "task" in document:
        return as_text(document["task"], indent=None)
    if messages := document.get("messages") or document.get("chosen_messages"):
        return document.get("response_text") or message_text(messages[-1])
    return document.get("response_text") or document.get("prompt_text") or ""


async def previews(admin: AsyncAdmin, name: str, items: Sequence[ItemInfo]) -> dict[int, str]:
    """One line of each item's text, by position."""
    documents = await open_items(admin, name, [item for item in items if item.size <= _PREVIEW_BYTES])
    lines = {item.position: "(too large to preview)" for item in items}
    for position, document in documents.items():
        lines[position] = " ".join(_preview(document)[:_PREVIEW_CHARACTERS].split())
    return lines
