"""The texts of an item, and the filter `contains`. It runs here, since workers open no record."""

import asyncio
import contextlib
import json
import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollq.admin.opening import Opener, open_items, pages
from rollq.admin.reports import ItemInfo
from rollq.core.errors import InvalidInput
from rollq.core.filters import ClientFilters, FilterOptions
from rollq.items.arrays import Array
from rollq.items.records import Document

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_TEXTS = ("response_text", "prompt_text", "task")
_CHATS = ("messages", "chosen_messages", "rejected_messages")
_TOKENS = ("tokens", "chosen", "rejected")
# These give a chat its form, and nobody said them.
_FORM = frozenset({"role", "type", "id", "tool_call_id", "tool_use_id", "image_url"})


def load_tokenizer(source: object) -> "Tokenizer":
    """From a tokenizer.json, its folder, a name on Hugging Face, or a tokenizer that is loaded already."""
    try:
        from tokenizers import Tokenizer
    except ModuleNotFoundError:
        raise InvalidInput("a tokenizer needs the library `tokenizers`: pip install tokenizers") from None
    if isinstance(loaded := getattr(source, "backend_tokenizer", source), Tokenizer):
        return loaded
    if not isinstance(source, str | os.PathLike):
        raise InvalidInput(
            f"tokenizer must be a path, a name or a fast tokenizer, not {type(source).__name__}"
        )
    name = os.fspath(source)
    path = Path(name).expanduser()
    try:
        if path.is_dir():
            return Tokenizer.from_file(str(path / "tokenizer.json"))
        if path.exists() or path.is_absolute() or path.suffix == ".json" or name.startswith("."):
            return Tokenizer.from_file(str(path))
        return Tokenizer.from_pretrained(name)
    except Exception as error:  # The library raises no narrower class.
        hint = "If there is only a SentencePiece model, transformers' save_pretrained writes one"
        raise InvalidInput(f"cannot load a tokenizer.json from {name!r}: {error}. {hint}") from None


def decode(tokenizer: "Tokenizer", ids: Array) -> str:
    """Ids that the tokenizer does not know, such as -100, are left out."""
    possible = [token for token in ids.ravel().tolist() if type(token) is int and 0 <= token < 2**32]
    return str(tokenizer.decode(possible, skip_special_tokens=False))


def _strings(value: Any, unsaid: frozenset[str] = frozenset()) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for element in value:
            yield from _strings(element, unsaid)
    elif isinstance(value, dict):
        for key, element in value.items():
            if key in ("arguments", "input"):
                yield from _arguments(element)
            elif key not in unsaid:
                yield from _strings(element, unsaid)


def _arguments(arguments: Any) -> Iterator[str]:
    """A tool call's may be JSON in a string, where quotes, line ends and accents are escaped."""
    yield from _strings(arguments)
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        yield from _strings(json.loads(arguments))


def fold(text: str) -> str:
    """The same for texts that differ only in case, or in how their accents are encoded."""
    return unicodedata.normalize("NFC", text.casefold())


@dataclass(frozen=True)
class Needle:
    """What `contains` looks for."""

    text: str
    tokenizer: "Tokenizer | None" = None

    def _texts(self, document: Document) -> Iterator[str]:
        yield from _strings([document.get(name) for name in _TEXTS])
        yield from _strings([document.get(name) for name in _CHATS], _FORM)
        if self.tokenizer is not None:
            yield from (decode(self.tokenizer, document[name]) for name in _TOKENS if name in document)

    def find(self, document: Document | str) -> str | None:
        """The first of an item's texts that has it. An item that did not open has none."""
        wanted, texts = fold(self.text), () if isinstance(document, str) else self._texts(document)
        return next((text for text in texts if wanted in fold(text)), None)

    async def sift(self, admin: Opener, name: str, items: Sequence[ItemInfo]) -> list[ItemInfo]:
        """The items that have it."""

        def matching(page: list[ItemInfo], documents: dict[int, Document | str]) -> list[ItemInfo]:
            return [item for item in page if self.find(documents[item.position])]

        found = []
        for page in pages(items):
            found += await asyncio.to_thread(matching, page, await open_items(admin, name, page))
        return found


async def split(filters: FilterOptions) -> tuple[dict[str, Any], Needle | None]:
    """Check the filters, and part those for the workers from the one that is applied here."""
    given = ClientFilters(**filters)
    others = given.model_dump(exclude_none=True, exclude={"contains", "tokenizer"})
    if given.contains is None:
        return others, None
    # Loading takes seconds, which must not stall lease renewals.
    tokenizer = None if given.tokenizer is None else await asyncio.to_thread(load_tokenizer, given.tokenizer)
    return others, Needle(given.contains, tokenizer)
