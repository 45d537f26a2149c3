"""`rollq load` and `rollq export`."""

import io
import json
import logging
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rollq.cli.filters import filter_flags
from rollq.cli.options import client_command
from rollq.cli.output import printable
from rollq.core.checks import brief
from rollq.core.errors import InvalidInput
from rollq.core.filters import FilterOptions
from rollq.transport.settings import ConnectionOptions

_Kind = StrEnum("_Kind", ["task", "sft", "dpo", "experience"])
_Turns = StrEnum("_Turns", ["all", "last"])
_Answers = StrEnum("_Answers", ["text", "messages"])
_Format = StrEnum("_Format", ["sft"])
_Progress = Annotated[bool, Option(help="Draw a progress bar, on a terminal.")]


def _tasks(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Tasks")


def _chat(text: str, metavar: str | None = None) -> Any:
    return Option(help=text, metavar=metavar, rich_help_panel="SFT and DPO")


def _source(text: str) -> Any:
    return Option(help=text, rich_help_panel="Source")


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"rollq: {printable(record.getMessage())}", file=sys.stderr)


def _speak_as_a_command() -> None:
    from rollq.data.common import on_command_line

    on_command_line.set(True)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(
            errors="backslashreplace"
        )  # A row may have what the terminal's encoding lacks.
    logging.getLogger("rollq.data").handlers = [_Notes()]


def _rows(count: int) -> str:
    return f"{count:,} {'row' if count == 1 else 'rows'}"


def _columns(given: list[str]) -> dict[str, str]:
    parts = (one.partition("=") for one in given)
    return {field: column if equals else field for field, equals, column in parts}


def _variables(given: list[str]) -> dict[str, Any]:
    """A value is JSON, or else text. To a template, the text "False" would be true."""
    variables = {}
    for one in given:
        name, equals, value = one.partition("=")
        if not equals:
            raise InvalidInput(f"--template-var takes NAME=VALUE, not {brief(one)}")
        try:
            variables[name] = json.loads(value.lower() if value.lower() in ("true", "false") else value)
        except ValueError:
            variables[name] = value
    return variables


def _read_template(path: Path | None) -> str | None:
    try:
        return None if path is None else path.read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InvalidInput(f"cannot read the chat template {path}: {error}") from None


@client_command
def load(
    buffer: Annotated[str, Argument(help="Created if it is missing.")],
    source: Annotated[
        str, Argument(help="A JSON Lines, JSON, CSV or Parquet file, a folder, or a Hugging Face data set.")
    ],
    kind: Annotated[_Kind, Option(help="What the rows are. An exported experience is 'experience'.")],
    name: Annotated[
        str | None, Option(help="What the buffer remembers the source by. Default: the file's name")
    ] = None,
    as_source: Annotated[
        str | None, Option(metavar="NAME", help="The source that the items get, for a buffer with a mix.")
    ] = None,
    preview: Annotated[
        int | None, Option(metavar="N", min=1, help="Show N rows as they would be trained. Stores nothing.")
    ] = None,
    column: Annotated[
        list[str] | None, Option(metavar="FIELD=COLUMN", help="Where a field is, as in prompt=question.")
    ] = None,
    priority_column: Annotated[str | None, _tasks("Serve the highest value of this column first.")] = None,
    lowest_first: Annotated[bool, _tasks("Serve the lowest first instead.", "--lowest-first")] = False,
    tokenizer: Annotated[
        str | None, _chat("A model's name or folder, for its tokenizer or processor.")
    ] = None,
    chat_template: Annotated[Path | None, _chat("A Jinja file to use instead of its template.")] = None,
    system_prompt: Annotated[str | None, _chat("For rows that have none.")] = None,
    template_var: Annotated[
        list[str] | None, _chat("A template variable, as in enable_thinking=false.", metavar="NAME=VALUE")
    ] = None,
    train_on: Annotated[_Turns | None, _chat("Which of the assistant's turns to learn. Default: all")] = None,
    answers: Annotated[_Answers | None, _chat("What an answer is that spells a chat in JSON.")] = None,
    split: Annotated[str | None, _source("A data set's split. Default: its only one, or train")] = None,
    subset: Annotated[str | None, _source("A data set's subset.")] = None,
    format: Annotated[str | None, _source("json or csv, if the file's name does not say.")] = None,  # noqa: A002
    encoding: Annotated[str | None, _source("For text that is not Unicode, such as cp1252.")] = None,
    delimiter: Annotated[str | None, _source("What separates CSV cells: a character, or 'tab'.")] = None,
    header_line: Annotated[int | None, _source("The line with the names of the CSV columns.")] = None,
    field: Annotated[str | None, _source("The key under which a JSON object has the rows.")] = None,
    progress: _Progress = True,
    *,
    connection: ConnectionOptions,
) -> None:
    """Load tasks, SFT or DPO data, or an export. Run again, it stores only what is missing."""
    options: dict[str, Any] = locals() | {"kind": kind.value, "chat_template": _read_template(chat_template)}
    del options["column"], options["template_var"], options["connection"]
    from rollq.data.loading import load as loading

    _speak_as_a_command()
    options |= {"columns": _columns(column or []), "template_variables": _variables(template_var or [])}
    result = loading.load(**options, **connection)
    if preview is not None:
        print(*(printable(shown, keep_newlines=True) for shown in result.previews), sep="\n\n")
        marks = "What stands between ⟦ and ⟧ would be trained on. " if kind.value in ("sft", "dpo") else ""
        print(f"\n{marks}Nothing was stored.")
        return
    earlier = f"; {_rows(result.already_stored)} had been loaded before" if result.already_stored else ""
    print(printable(f"Stored {_rows(result.stored)} of {result.name} in {buffer}{earlier}."))


@client_command
@filter_flags
def export(
    buffer: str,
    file: Annotated[Path, Argument(help="Its name ends in .jsonl, .jsonl.gz or .parquet.")],
    format: Annotated[_Format | None, Option(help="sft: one conversation for each episode.")] = None,  # noqa: A002
    progress: _Progress = True,
    *,
    filters: FilterOptions,
    connection: ConnectionOptions,
) -> None:
    """Write experiences or tasks to a file that pandas, datasets and `rollq load` read.

    Discarded and rejected items are left out, unless you say --state dropped.
    """
    from rollq.data.exporting import export as exporting

    _speak_as_a_command()
    count = exporting.export(
        buffer, file, format="sft" if format else None, progress=progress, **filters, **connection
    )
    print(printable(f"Wrote {_rows(count)} to {file}."))
