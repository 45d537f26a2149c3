"""What `rollq status` prints, once or again and again."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.styled import Styled
from rich.table import Table

from rollq.admin.admin import AsyncAdmin
from rollq.admin.reports import SetAside
from rollq.cli.status_details import details
from rollq.cli.tables import ago, compact, console, print_json, table, text
from rollq.core.errors import InvalidInput, NotAuthorized, RollqError
from rollq.ui.activity import RATE_WINDOW, Activity, Observer

_STATES = ("ready", "in_flight", "held", "stale", "consumed", "dropped")
_STYLES = {"waiting": "yellow", "full": "yellow", "retention": "yellow", "set_aside": "red"}
# The overview shows the latest few reasons of each buffer, so that it stays an overview.
_BRIEF_REASONS = 3


@dataclass(frozen=True)
class _Look:
    buffers: list[Activity] = field(default_factory=list)
    set_aside: dict[str, list[SetAside]] = field(default_factory=dict)
    at: float | None = None
    error: RollqError | None = None
    """Why this look failed. The other fields are then those of the last one that did not."""


def show_status(
    admin: AsyncAdmin, name: str | None, reader: str | None, as_json: bool, interval: float | None
) -> None:
    if reader is not None and name is None:
        raise InvalidInput("a reader belongs to one buffer: say `rollq status BUFFER --reader NAME`")
    observer = Observer(admin, max(RATE_WINDOW, 2 * (interval or 0)), reader=reader)

    async def run() -> None:
        async with admin:
            if interval is not None:
                await _watch(_looks(admin, observer, name, interval), name, as_json)
                return
            look = await _look(admin, observer, name)
        if as_json:
            buffers = [_for_scripts(look, one) for one in look.buffers]
            print_json(buffers if name is None else buffers[0])
        else:
            console().print(Group(*_render(look, name, live=False)))

    # Ctrl-C is how a watch is meant to end.
    with contextlib.suppress(*([] if interval is None else [KeyboardInterrupt])):
        asyncio.run(run())


async def _look(admin: AsyncAdmin, observer: Observer, name: str | None) -> _Look:
    buffers = await observer.every() if name is None else [await observer.one(name)]
    troubled = [one.stats.name for one in buffers if one.stats.set_aside]
    return _Look(buffers, {buffer: await admin.list_set_aside(buffer) for buffer in troubled}, time.time())


async def _looks(
    admin: AsyncAdmin, observer: Observer, name: str | None, interval: float
) -> AsyncIterator[_Look]:
    look = _Look()
    while True:
        try:
            look = await _look(admin, observer, name)
        except (InvalidInput, NotAuthorized):
            raise
        except RollqError as error:
            look = replace(look, error=error)
        yield look
        await asyncio.sleep(interval)


async def _watch(looks: AsyncIterator[_Look], name: str | None, as_json: bool) -> None:
    terminal = console()
    if as_json:
        async for look in looks:
            buffers = [_for_scripts(look, one) | {"rates": one.rates} for one in look.buffers]
            error = look.error and {"code": look.error.code, "message": look.error.message}
            print_json(
                {"time": time.time(), "error": error, "buffers": [] if error else buffers}, indent=None
            )
    elif terminal.is_interactive:
        with Live(text("Connecting...", "dim"), console=terminal, auto_refresh=False) as live:
            async for look in looks:
                live.update(_frame(look, name), refresh=True)
    else:
        async for look in looks:
            terminal.print(_frame(look, name), "")


def _for_scripts(look: _Look, activity: Activity) -> dict[str, Any]:
    stats = activity.stats
    return vars(stats) | {
        "wasted_share": stats.wasted_share,
        "set_aside_messages": look.set_aside.get(stats.name, []),
    }


def _frame(look: _Look, name: str | None) -> RenderableType:
    now = time.strftime("%H:%M:%S")
    body = Group(*_render(look, name, live=True))
    if look.error is None:
        return Group(text(f"{now}  Ctrl-C to stop", "dim"), body)
    trouble = text(f"{now}  Still trying: {look.error}", "bold red")
    if look.at is None:
        return trouble
    return Group(trouble, text(f"Last seen {ago(time.time() - look.at)}:", "dim"), Styled(body, "dim"))


def _render(look: _Look, name: str | None, *, live: bool) -> Iterator[RenderableType]:
    if not look.buffers:
        yield text("No buffers yet. A producer declares one, and so does `rollq buffers create`.")
        return
    yield _counts(look.buffers, live)
    yield ""
    # What waits comes before the details, since a short terminal cuts a live view off at the bottom.
    notes = [(one.stats.name, note) for one in look.buffers for note in one.notes]
    if notes:
        lines = Table.grid(padding=(0, 2))
        lines.add_column(style="bold", overflow="fold")
        lines.add_column(overflow="fold")
        for buffer, note in sorted(notes, key=lambda pair: pair[1].topic != "waiting"):
            lines.add_row(text(buffer), text(note.text, _STYLES.get(note.topic, "")))
        yield lines
    if not any(note.topic == "waiting" for _, note in notes):
        yield text("No read is waiting.", "green")
    if (stats := look.buffers[0].stats).uncollected_objects:
        stay = f"{stats.uncollected_objects:,} of its objects ({stats.uncollected_reason})"
        yield text(f"The payload store will not delete {stay}.", "red")
    if name is not None:
        yield from details(look.buffers[0].stats)
    rows = [
        (buffer, ago(time.time() - one.at), one.write_id, decimal(one.size), one.reason)
        for buffer, messages in look.set_aside.items()
        for one in sorted(messages, key=lambda one: -one.id)[: None if name else _BRIEF_REASONS]
    ]
    if rows:
        yield ""
        headers = ("buffer", "set aside", "write id", "size", "reason")
        yield table(headers, rows, words=("buffer", "write id", "reason"))


def _counts(buffers: list[Activity], live: bool) -> Table:
    def row(one: Activity) -> list[object]:
        stats, rates = one.stats, one.rates
        flow = [rates and rates.written, rates and rates.served] if live else [stats.written]
        figures = [*flow, *(getattr(stats, state) for state in _STATES), stats.publish_backlog]
        return [stats.name, *map(compact, figures)]

    headers = ["buffer", *(("in/s", "out/s") if live else ("written",)), *_STATES, "backlog"]
    return table(headers, map(row, buffers), words=("buffer",))
