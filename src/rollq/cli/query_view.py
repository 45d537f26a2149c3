"""What `rollq query` prints."""

from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING

from rich.text import Text

from rollq.admin.admin import AsyncAdmin
from rollq.admin.opening import open_items, pages
from rollq.admin.reports import ItemInfo
from rollq.cli.output import printable
from rollq.cli.tables import console, facts, natural_width, print_json, table, text
from rollq.items.records import Document
from rollq.ui.contents import as_text, previews
from rollq.ui.plain import to_json

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_NAME_WIDTH = 14
_LIST_WIDTH = 22


async def _opened(
    admin: AsyncAdmin, name: str, items: Sequence[ItemInfo]
) -> AsyncIterator[tuple[ItemInfo, Document | str]]:
    for page in pages(items):
        documents = await open_items(admin, name, page)
        for item in page:
            yield item, documents[item.position]


async def show_json(admin: AsyncAdmin, name: str, items: Sequence[ItemInfo], full: bool) -> None:
    if not full or not items:
        print_json(items)
        return
    separator = "["
    async for item, document in _opened(admin, name, items):
        print(separator)
        print(to_json(vars(item) | {"error" if isinstance(document, str) else "fields": document}), end="")
        separator = ","
    print("\n]")


async def show_fields(admin: AsyncAdmin, name: str, items: Sequence[ItemInfo]) -> None:
    terminal = console()
    async for item, document in _opened(admin, name, items):
        fields: Document = {"error": document} if isinstance(document, str) else dict(document)
        # With a prefix, since a custom field may well be called "state".
        fields |= {f"fields.{key}": value for key, value in (fields.pop("fields", None) or {}).items()}
        fields["set late"] = _set_late(item)
        values = {
            key: Text(printable(as_text(value, indent=None), keep_newlines=True))
            for key, value in fields.items()
            if value is not None
        }
        terminal.print(facts({"position": item.position, "state": _state(item), **values}), "")


def _state(item: ItemInfo) -> str:
    return f"{item.state} ({item.drop_reason})" if item.drop_reason else item.state


def _set_late(item: ItemInfo) -> str | None:
    return ", ".join(["reward"] * item.reward_was_late + [name for name, *_ in item.late_fields]) or None


def _cut(value: str, width: int) -> Text:
    line = text(value)
    line.truncate(width, overflow="ellipsis")
    return line


async def show_table(
    admin: AsyncAdmin,
    name: str,
    items: Sequence[ItemInfo],
    tokenizer: "Tokenizer | None",
    contains: str | None,
) -> None:
    if not items:
        return
    lines: dict[int, str] = {}
    for page in pages(items):
        lines |= await previews(admin, name, page, tokenizer, contains)
    columns: dict[str, list[object]] = {
        "position": [item.position for item in items],
        "state": [_state(item) for item in items],
        "uses": [item.uses for item in items],
    }
    if (await admin.stats(name)).config.kind == "experience":
        columns |= {
            "version": [item.model_version for item in items],
            "reward": [None if item.reward is None else f"{item.reward:.4g}" for item in items],
            "tokens": [item.tokens for item in items],
            "task": [_cut(item.task_id, _NAME_WIDTH) for item in items],
        }
    if any(item.source for item in items):
        columns["source"] = [item.source and _cut(item.source, _NAME_WIDTH) for item in items]
    if any(item.late_fields for item in items):
        columns["set late"] = [(late := _set_late(item)) and _cut(late, _LIST_WIDTH) for item in items]
    terminal = console()
    # The text takes the room that the other columns leave, so that each item stays on one line.
    room = terminal.width - natural_width(table(list(columns), zip(*columns.values(), strict=True))) - 2
    columns["text"] = [_cut(lines[item.position], max(room, 4)) for item in items]
    words = "state", "task", "source", "set late", "text"
    terminal.print(table(list(columns), zip(*columns.values(), strict=True), words=words))


def show_footer(found: int, offset: int, limit: int) -> None:
    if not found:
        console().print(f"No item matches after the first {offset:,}." if offset else "No item matches.")
    elif found > limit:
        console().print(f"More match: go on with --offset {offset + limit}, or see --count.", style="dim")
