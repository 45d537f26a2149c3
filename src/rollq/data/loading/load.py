"""`rollq.load`."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Unpack, get_args

from rollq.admin.admin import Admin
from rollq.client.session import name_of
from rollq.core.checks import brief, check_id, suggest
from rollq.core.config import BufferConfig
from rollq.core.errors import InvalidInput, RollqError, UnknownBuffer
from rollq.data.common import log, need, option, progress_bar
from rollq.data.loading import items
from rollq.data.loading.loader import Loader
from rollq.data.loading.writes import plan_writes
from rollq.data.sources import opening
from rollq.producers.producer import Producer
from rollq.transport.flow_control import DEFAULT_TIMEOUT
from rollq.transport.settings import ConnectionOptions

LoadKind = Literal["task", "sft", "dpo", "experience"]


@dataclass(frozen=True)
class LoadResult:
    """What became of a source's rows."""

    name: str
    """The name under which the buffer remembers them."""
    stored: int
    already_stored: int
    """Rows that an earlier load of the same source had stored."""


def load(
    buffer: str | BufferConfig,
    source: opening.Source,
    *,
    kind: LoadKind,
    name: str | None = None,
    columns: Mapping[str, str] | None = None,
    priority_column: str | None = None,
    lowest_first: bool = False,
    tokenizer: Any = None,
    chat_template: str | None = None,
    system_prompt: str | None = None,
    split: str | None = None,
    subset: str | None = None,
    format: Literal["json", "csv"] | None = None,  # noqa: A002
    encoding: str | None = None,
    delimiter: str | None = None,
    header_line: int | None = None,
    field: str | None = None,
    progress: bool = True,
    timeout: float | None = DEFAULT_TIMEOUT,
    **connection: Unpack[ConnectionOptions],
) -> LoadResult:
    """Stream a file, a folder, a Hugging Face data set or an iterable of dicts into a buffer.

    A missing buffer is created. Loading the same source again stores only the rows that are not there yet.
    An error's `details` has `stored` and `already_stored`. docs/data.md describes the options.
    """
    if kind not in get_args(LoadKind):
        raise InvalidInput(f"there is no kind {brief(kind)}; {suggest(kind, get_args(LoadKind))}")
    how = opening.Reading(
        format=format,
        encoding=encoding,
        delimiter=delimiter,
        header_line=header_line,
        field=field,
        split=split,
        subset=subset,
    )
    if kind != "task":
        _refuse(kind, priority_column=priority_column)
        need("torch", f"loading {kind} rows", "torch")
    if kind in ("task", "experience"):
        _refuse(kind, tokenizer=tokenizer, chat_template=chat_template, system_prompt=system_prompt)
    if lowest_first and priority_column is None:
        raise InvalidInput(f"{option('lowest_first')} needs {option('priority_column')}")
    with contextlib.ExitStack() as stack:
        rows = stack.enter_context(contextlib.closing(opening.read(source, how)))
        admin = stack.enter_context(Admin(timeout=timeout, **connection))
        config = _config(admin, buffer, kind, prioritised=priority_column is not None)
        convert: items.Convert
        if kind == "task":
            convert = items.to_tasks(config, columns or {}, priority_column, lowest_first=lowest_first)
        elif kind == "experience":
            _refuse(kind, columns=columns or None)
            convert = items.to_experience
        else:
            convert = _tokenising(kind, tokenizer, chat_template, columns or {}, system_prompt)
        # The producer declares the buffer with its first write, so a source that is refused creates none.
        producer = stack.enter_context(Producer(config, timeout=timeout, **connection))
        known_as = opening.default_name(source, how) if name is None else check_id(name, "name")
        loader = Loader(config.name, producer, admin, known_as, vouched=name is not None)
        writes = plan_writes(items.entries(rows, convert, config, grouped=kind == "experience"))
        try:
            loader.run(writes, stack.enter_context(progress_bar("Loading", shown=progress)))
        except RollqError as error:
            raise _with_outcome(error, loader) from error.__cause__
    if not loader.stored + loader.already_stored:
        raise InvalidInput(f"{known_as} has no rows, so nothing was stored", stored=0, already_stored=0)
    return LoadResult(loader.full_name, loader.stored, loader.already_stored)


def _refuse(kind: str, **options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise InvalidInput(f"{option(name)} does not apply to {option('kind', kind)}")


def _tokenising(
    kind: str,
    tokenizer: Any,
    chat_template: str | None,
    columns: Mapping[str, str],
    system_prompt: str | None,
) -> items.Convert:
    if tokenizer is None:
        raise InvalidInput(
            f"{option('kind', kind)} needs {option('tokenizer')}: a tokenizer's name or folder"
        )
    from rollq.data.loading.chat import Chat
    from rollq.data.loading.template import Template

    return items.to_chat(Chat(kind, Template(tokenizer, chat_template), columns, system_prompt).convert)


def _config(admin: Admin, buffer: str | BufferConfig, kind: LoadKind, *, prioritised: bool) -> BufferConfig:
    wanted = "task" if kind == "task" else "experience"
    try:
        config = admin.stats(name_of(buffer)).config
        if isinstance(buffer, BufferConfig):
            config = admin.create_buffer(buffer)
    except UnknownBuffer:
        order = "priority" if prioritised else "fifo"
        config = BufferConfig(name=buffer, kind=wanted, order=order) if isinstance(buffer, str) else buffer
    if config.kind != wanted:
        raise InvalidInput(
            f"buffer {config.name!r} holds {config.kind}s, and {option('kind', kind)} makes {wanted}s"
        )
    if prioritised and config.order != "priority":
        log.warning("buffer %r has order=%r, which takes no notice of priorities", config.name, config.order)
    return config


def _with_outcome(error: RollqError, loader: Loader) -> RollqError:
    done = loader.stored + loader.already_stored
    # The remedy for a write in doubt is to load again, not to repeat that write.
    in_doubt = error.details.pop("write_id", None)
    if done or in_doubt:
        outcome = (
            f"{done:,} {'row' if done == 1 else 'rows'} of the source {'is' if done == 1 else 'are'} known "
            f"to be in {loader.buffer!r}. Loading it again under the same name goes on from there, "
            "and stores none twice"
        )
    else:
        outcome = "Nothing was stored"
    details = error.details | {"stored": loader.stored, "already_stored": loader.already_stored}
    return type(error)(f"{error.message}. {outcome}", **details)
