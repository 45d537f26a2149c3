"""`rollq.load`."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, Unpack, get_args

from rollq.admin.admin import Admin
from rollq.client.session import name_of
from rollq.core.checks import brief, check_id, check_int, suggest
from rollq.core.config import BufferConfig
from rollq.core.errors import InvalidInput, RollqError, UnknownBuffer
from rollq.core.limits import GIB
from rollq.data.common import log, option, progress_bar
from rollq.data.loading import items, sameness
from rollq.data.loading.loader import Loader
from rollq.data.loading.writes import plan_writes
from rollq.data.sources import opening
from rollq.producers.producer import Producer
from rollq.transport.flow_control import DEFAULT_TIMEOUT
from rollq.transport.settings import ConnectionOptions

LoadKind = Literal["task", "sft", "dpo", "experience"]

# The tensors of one image can be over a buffer's usual limit: SmolVLM's take up to 85 MiB.
_IMAGE_ROW_BYTES = GIB


@dataclass(frozen=True)
class LoadResult:
    """What became of a source's rows."""

    name: str
    """The name under which the buffer remembers them."""
    stored: int
    already_stored: int
    """Rows that an earlier load of the same source had stored."""
    previews: tuple[str, ...] = ()
    """With `preview`, each row as it would be stored. What would be trained on stands between ⟦ and ⟧."""


def load(
    buffer: str | BufferConfig,
    source: opening.Source,
    *,
    kind: LoadKind,
    name: str | None = None,
    as_source: str | None = None,
    columns: Mapping[str, str] | None = None,
    priority_column: str | None = None,
    lowest_first: bool = False,
    tokenizer: Any = None,
    chat_template: str | None = None,
    system_prompt: str | None = None,
    template_variables: Mapping[str, Any] | None = None,
    train_on: Literal["all", "last"] | None = None,
    answers: Literal["text", "messages"] | None = None,
    split: str | None = None,
    subset: str | None = None,
    format: Literal["json", "csv"] | None = None,  # noqa: A002
    encoding: str | None = None,
    delimiter: str | None = None,
    header_line: int | None = None,
    field: str | None = None,
    preview: int | None = None,
    progress: bool = True,
    timeout: float | None = DEFAULT_TIMEOUT,
    **connection: Unpack[ConnectionOptions],
) -> LoadResult:
    """Stream a file, a folder, a Hugging Face data set or an iterable of dicts into a buffer.

    A missing buffer is created. Loading the same source again stores only the rows that are not there yet.
    An error's `details` has `stored` and `already_stored`. With `preview`, that many rows are only shown, and
    no server is needed. docs/data.md and docs/chat-data.md describe the options.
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
    if lowest_first and priority_column is None:
        raise InvalidInput(f"{option('lowest_first')} needs {option('priority_column')}")
    if as_source is not None:
        check_id(as_source, "the source")
    chat: dict[str, Any] = {
        "tokenizer": tokenizer,
        "chat_template": chat_template,
        "system_prompt": system_prompt,
        "template_variables": template_variables or None,
        "train_on": train_on,
        "answers": answers,
    }
    if kind in ("task", "experience"):
        _refuse(kind, **chat)
    known_as = opening.default_name(source, how) if name is None else check_id(name, "name")
    prioritised = priority_column is not None

    def converter_for(config: BufferConfig) -> items.Converter:
        if kind == "task":
            return items.to_tasks(config, columns or {}, priority_column, lowest_first=lowest_first)
        if kind == "experience":
            _refuse(kind, columns=None if not columns or columns == {"state": ""} else columns)
            return items.to_experiences()
        return _tokenising(kind, columns or {}, **chat)

    with contextlib.ExitStack() as stack:
        rows = stack.enter_context(contextlib.closing(opening.read(source, how)))
        existing = None
        if preview is None:
            admin = stack.enter_context(Admin(timeout=timeout, **connection))
            existing = _existing_config(admin, buffer)
        config = existing or _new_config(buffer, kind, prioritised=prioritised)
        _check_config(config, kind, prioritised=prioritised)
        converter = converter_for(config)
        if converter.has_images and not existing and isinstance(buffer, str):
            config = config.model_copy(update={"max_experience_bytes": _IMAGE_ROW_BYTES})
        every_row = kind in ("sft", "dpo") or (columns or {}).get("state") == ""
        entries = items.entries(
            rows if every_row else items.without_dropped(rows),
            converter,
            config,
            as_source,
            grouped=kind == "experience",
        )
        if preview is not None:
            first = islice(entries, check_int(preview, "preview", low=1))
            if not (shown := tuple(f"{one.place}\n{converter.show(one.item)}" for one in first)):
                raise InvalidInput(f"{known_as} has no rows")
            return LoadResult(known_as, 0, 0, shown)
        # The producer declares the buffer with its first write, so a source that is refused creates none.
        producer = stack.enter_context(Producer(config, timeout=timeout, **connection))
        compare = sameness.training_difference if kind in ("sft", "dpo") else sameness.difference
        loader = Loader(config.name, producer, admin, known_as, name is not None, as_source, compare)
        writes = plan_writes(entries)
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
    columns: Mapping[str, str],
    *,
    tokenizer: Any,
    chat_template: str | None,
    system_prompt: str | None,
    template_variables: Mapping[str, Any] | None,
    train_on: str | None,
    answers: str | None,
) -> items.Converter:
    if train_on not in (None, "all", "last"):
        raise InvalidInput(f"{option('train_on')} takes 'all' or 'last', not {brief(train_on)}")
    if answers not in (None, "text", "messages"):
        raise InvalidInput(f"{option('answers')} takes 'text' or 'messages', not {brief(answers)}")
    if tokenizer is None:
        raise InvalidInput(
            f"{option('kind', kind)} needs {option('tokenizer')}: a tokenizer's name or folder"
        )
    from rollq.data.loading.chat.experiences import Chat
    from rollq.data.loading.chat.layouts import Layout

    layout, variables = Layout(kind, columns, system_prompt, answers), template_variables or {}
    return items.to_chat(Chat(layout, tokenizer, chat_template, variables, last_turn_only=train_on == "last"))


def _new_config(buffer: str | BufferConfig, kind: LoadKind, *, prioritised: bool) -> BufferConfig:
    if isinstance(buffer, BufferConfig):
        return buffer
    holds = "task" if kind == "task" else "experience"
    return BufferConfig(name=buffer, kind=holds, order="priority" if prioritised else "fifo")


def _existing_config(admin: Admin, buffer: str | BufferConfig) -> BufferConfig | None:
    try:
        config = admin.stats(name_of(buffer)).config
    except UnknownBuffer:
        return None
    return admin.create_buffer(buffer) if isinstance(buffer, BufferConfig) else config


def _check_config(config: BufferConfig, kind: LoadKind, *, prioritised: bool) -> None:
    wanted = "task" if kind == "task" else "experience"
    if config.kind != wanted:
        raise InvalidInput(
            f"buffer {config.name!r} holds {config.kind}s, and {option('kind', kind)} makes {wanted}s"
        )
    if prioritised and config.order != "priority":
        log.warning("buffer %r has order=%r, which takes no notice of priorities", config.name, config.order)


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
