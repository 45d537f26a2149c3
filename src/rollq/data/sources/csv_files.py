"""Rows from CSV. Every cell stays text. The layout is worked out from the first lines, or refused."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput
from rollq.core.limits import MIB
from rollq.data.common import SourceRow, log, option
from rollq.data.sources.text import Text

_SAMPLE_LINES = 200
# Numbers, dates and sentences are data or titles, not the names of columns. Nor is a pointer of Git LFS.
_NOT_A_NAME = re.compile(
    r"^[\W\d]*\d[\W\d]*$|\s.*[?!.]$|\d{4}-\d\d-\d\d|.{65}|^#\s+\w+\s|^```|^version https://git-lfs", re.DOTALL
)
_NUMBER = re.compile(r"[\W\d]*\d[\W\d]*")
_USUAL_NAME = re.compile(
    r"(\w+[ _])?(prompt|question|answer|response|instruction|input|output|problem|query|text|id)s?",
    re.IGNORECASE,
)
_TOTAL = re.compile(r"(grand |sub)?totals?:?", re.IGNORECASE)


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header_line: int
    names: list[str]
    fit: float
    """The share of the sampled rows that are as wide as the header."""
    padded: bool
    """Whether the spaces behind a delimiter are no part of the cell."""
    numbers: bool
    """Whether some column holds only numbers, which sets the header apart from the rows."""


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _looks_like_names(cells: list[str]) -> bool:
    return not any(_NOT_A_NAME.search(cell.strip()) for cell in cells)


def _is_padded(header: list[str], rows: list[str], delimiter: str) -> bool:
    """A space that the header has too is layout. One that only the rows have belongs to their values."""

    def spaces(lines: list[str]) -> list[bool]:
        # A cell that is empty, or quoted right after the delimiter, tells nothing either way.
        starts = re.findall(f"{re.escape(delimiter)}(?=(.))", re.sub(r'"[^"]*"', '"', "".join(lines)))
        return [start == " " for start in starts if start not in ('"', delimiter)]

    above, below = spaces(header), spaces(rows)
    if above:
        return any(above) and 2 * sum(below) >= len(below)
    return bool(below) and all(below)


def _try_layout(sample: list[str], skipped: int, delimiter: str, *, titles: bool) -> _Layout | None:
    """How the sample reads with a delimiter. With `titles`, rows of one cell may stand above the header."""
    reader = csv.reader(sample, delimiter=delimiter)
    line = skipped + 1
    for cells in reader:
        is_title = titles and _filled(cells) == 1 and (cells[0].strip() or len(cells) > 2)
        if _filled(cells) and not is_title:
            below = sample[reader.line_num :]
            padded = _is_padded(sample[line - skipped - 1 : reader.line_num], below, delimiter)
            rows = list(filter(_filled, csv.reader(below, delimiter=delimiter, skipinitialspace=padded)))
            fit = sum(len(row) == len(cells) for row in rows) / max(len(rows), 1)
            numbers = any(all(map(_NUMBER.fullmatch, column)) for column in zip(*rows, strict=False))
            return _Layout(delimiter, line, cells, fit, padded, numbers)
        line = skipped + reader.line_num + 1
    return None


def _may_be_one_column(title: list[str], table: _Layout) -> bool:
    """Sentences with a comma each, below the name of their column, also read as a table below a title."""
    if len(title) > 1 or not _looks_like_names(title):
        return False
    if _USUAL_NAME.fullmatch(title[0].strip()):
        return True
    if any(_USUAL_NAME.fullmatch(name.strip()) for name in table.names):
        return False
    return table.names[1].startswith(" ") or (len(title[0].split()) < 3 and not table.numbers)


def _find_layout(
    text: Text, sample: list[str], skipped: int, delimiters: str, *, told: bool
) -> _Layout | None:
    plain = [_try_layout(sample, skipped, delimiter, titles=False) for delimiter in delimiters]
    if plain[0] is None:
        return None
    tried = plain if told else [_try_layout(sample, skipped, one, titles=True) for one in delimiters]
    tables = [one for one in tried if one and len(one.names) > 1]
    # What reads as a title above rows with commas may be the header of a single column.
    top = plain[0].header_line
    tables = [one for one in tables if one.header_line == top or (one.fit and _looks_like_names(one.names))]
    tables.sort(key=lambda one: (-one.fit, one.header_line))
    best, *others = tables or [plain[0]]
    place = text.place(best.header_line)
    if others and (others[0].fit, others[0].header_line) == (best.fit, best.header_line):
        raise InvalidInput(
            f"{place}: both {best.delimiter!r} and {others[0].delimiter!r} could separate the columns; "
            f"say which with {option('delimiter')}"
        )
    if not told and not _looks_like_names(best.names):
        raise InvalidInput(
            f"{place}: {brief(best.delimiter.join(best.names))} does not look like a header. "
            f"Add a line of column names, or say which line has them with {option('header_line')}"
        )
    if not told and len(best.names) == 1 and not _USUAL_NAME.fullmatch(best.names[0].strip()):
        for line, below in enumerate(sample[top - skipped : top - skipped + 3], top + 1):
            if _USUAL_NAME.fullmatch(below.strip(' "\n')):
                raise InvalidInput(
                    f"{place}: {brief(best.names[0])} may be the header, or a title above the header on "
                    f"line {line}. Say which line has the header with {option('header_line')}"
                )
    if not told and best.header_line > top:
        if _may_be_one_column(plain[0].names, best):
            raise InvalidInput(
                f"{place}: this may be a header below a title, or a row of the single column "
                f"{brief(plain[0].names[0])} with an unquoted {best.delimiter!r}. If it is the header, say "
                f"{option('header_line', best.header_line)}; if it is a row, put the rows in quotes"
            )
        log.warning("%s is taken as the header, and what is above it as a title", place)
    return best


def read_csv(text: Text, delimiter: str | None, header_line: int | None) -> Iterator[SourceRow]:
    # The limit belongs to the process, and its default is less than a long prompt.
    csv.field_size_limit(max(csv.field_size_limit(), 256 * MIB))
    lines = (line.lstrip("\ufeff") for line in iter(text.readline, ""))
    skipped = sum(1 for _ in islice(lines, (header_line or 1) - 1))
    sample = list(islice(lines, _SAMPLE_LINES))
    if sample and (hint := re.fullmatch(r'"?sep=(.)"?\W*', sample[0])):
        delimiter, sample, skipped = delimiter or hint[1], sample[1:], skipped + 1
    usual = "\t,;|" if ".tsv" in text.path.name.lower() else ",;\t|"
    layout = _find_layout(text, sample, skipped, delimiter or usual, told=header_line is not None)
    if layout is not None:
        yield from _rows(text, chain(sample[layout.header_line - skipped - 1 :], lines), layout)


def _records(text: Text, lines: Iterable[str], layout: _Layout) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=layout.padded, strict=True)
    line = layout.header_line
    try:
        for cells in reader:
            if _filled(cells) and cells != ["\x1a"]:
                yield text.place(line), cells
            line = layout.header_line + reader.line_num
    except csv.Error as error:
        raise InvalidInput(
            f"{text.place(line)}: a quote is not closed, or not doubled inside a quoted cell ({error})"
        ) from None


def _rows(text: Text, lines: Iterable[str], layout: _Layout) -> Iterator[SourceRow]:
    records = _records(text, lines, layout)
    place, header = next(records)
    names = [name.strip() for name in header]
    while not names[-1]:
        names.pop()
    for name in names:
        if name and names.count(name) > 1:
            raise InvalidInput(f"{place}: two columns are named {brief(name)}")
    for place, cells in records:
        if cells == ["```"] and layout.header_line > 1:
            raise InvalidInput(
                f"{place}: ``` ends a block of Markdown; remove it, and the line that opens it"
            )
        if cells == header and len(names) > 1:
            log.warning("%s repeats the header, and is passed over", place)
            continue
        if len(cells) < len(names) or _filled(cells[len(names) :]):
            raise InvalidInput(
                f"{place}: the header on line {layout.header_line} has {len(names)} cells, and this row has "
                f"{len(cells)}. A cell that holds {layout.delimiter!r} or a line break needs quotes; "
                f"another header or separator needs {option('header_line')} or {option('delimiter')}"
            )
        if _TOTAL.fullmatch(cells[0].strip()):
            log.warning("%s looks like a row of totals, and is loaded like any other", place)
        # pandas and R save their row numbers in a first column without a name.
        for index, (name, cell) in enumerate(zip(names, cells, strict=False)):
            if not name and cell.strip() and (index or not cell.isdigit()):
                raise InvalidInput(
                    f"{place}: column {index + 1} holds {brief(cell)}, but has no name. "
                    f"Name it, or say where the names are with {option('header_line')}"
                )
        yield SourceRow(
            place, {name: cell for name, cell in zip(names, cells, strict=False) if name}, text.progress
        )
