"""Items as text. Their free-form fields may hold anything."""

import asyncio
import bisect
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rollq.admin.opening import Opener, open_items
from rollq.admin.reports import ItemInfo
from rollq.admin.texts import Needle, decode, fold
from rollq.core.limits import MIB
from rollq.items.records import Document
from rollq.ui.plain import to_json
from rollq.ui.tokens import sequences

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_PREVIEW_CHARACTERS = 240
_BEFORE_MATCH = 30
# A line of preview is not worth downloading images or expert routes for.
_PREVIEW_BYTES = 2 * MIB
_SMALL_ARRAY = 16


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


def is_answered(document: Document) -> bool:
    """Whether an experience has its response as text. Its messages may be only the history."""
    last = (document.get("messages") or [None])[-1]
    return bool(document.get("response_text")) or (isinstance(last, dict) and last.get("role") == "assistant")


def _preview(document: Document, tokenizer: "Tokenizer | None") -> str:
    if "task" in document:
        return as_text(document["task"], indent=None)
    messages = document.get("messages") or document.get("chosen_messages")
    text = document.get("response_text") or (messages and message_text(messages[-1]))
    if text and (is_answered(document) or document.get("chosen_messages")):
        return str(text)
    parts = sequences(document)
    ids = parts.get("response", parts.get("chosen", np.zeros(0)))
    ids = (ids if ids.size else parts["prompt"])[:_PREVIEW_CHARACTERS]
    spelled = tokenizer and decode(tokenizer, ids)
    return str(spelled or text or document.get("prompt_text") or f"ids {' '.join(map(str, ids.tolist()))}")


def _from_match(text: str, wanted: str) -> str:
    """The text from a little before the match."""
    # Folding may change a text's length, so the place is found by halving.
    start = bisect.bisect(range(len(text)), False, key=lambda at: fold(wanted) not in fold(text[at:])) - 1
    return text if start <= _BEFORE_MATCH else f"…{text[start - _BEFORE_MATCH :]}"


async def previews(
    admin: Opener, name: str, items: Sequence[ItemInfo], tokenizer: "Tokenizer | None", contains: str | None
) -> dict[int, str]:
    """One line of each item's text, by position. In a search, that is the line with the match."""

    def line(document: Document | str) -> str:
        if isinstance(document, str):
            text = f"({document})"
        elif contains and (found := Needle(contains, tokenizer).find(document)):
            text = _from_match(found, contains)
        else:
            text = _preview(document, tokenizer)
        return " ".join(text[:_PREVIEW_CHARACTERS].split())

    documents = await open_items(admin, name, [item for item in items if item.size <= _PREVIEW_BYTES])
    lines = await asyncio.to_thread(lambda: {position: line(one) for position, one in documents.items()})
    return {item.position: "(too large to preview)" for item in items} | lines
