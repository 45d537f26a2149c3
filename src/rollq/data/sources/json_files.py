"""Rows from JSON Lines, from a JSON array, or from objects that simply follow each other.

The standard decoder runs over a sliding window. The streaming parsers on offer report no line numbers,
refuse the NaN that Python writes, or replace characters without saying so.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput
from rollq.core.limits import KIB
from rollq.data.common import SourceRow, option
from rollq.data.sources.text import Text

# Files that were joined have byte-order marks in the middle. A comma too many or too few hides no row.
_BETWEEN = re.compile(r"[\s,\ufeff\x1a\x1e]*")
# The longest token that a cut can make look like a mistake is an escaped surrogate pair.
_LONGEST_TOKEN = 12
_CHAT_COLUMNS = {"messages", "conversations", "chosen"}
_CHAT_KEYS = {"role", "from", "function", "parameters"}


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    built = dict(pairs)
    if len(built) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {brief(key)} appears twice in one object")
    return built


def _float(text: str) -> float:
    if math.isinf(number := float(text)):
        raise ValueError(f"the number {brief(text)} is too large for a float; put it in quotes")
    return number


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_float)


class _Scanner:
    def __init__(self, text: Text) -> None:
        self._text = text
        self._window = ""
        self._index = 0
        self._line = 1

    @property
    def place(self) -> str:
        return self._text.place(self._line)

    def _advance(self, index: int) -> None:
        self._line += self._window.count("\n", self._index, index)
        self._index = index

    def _extend(self) -> bool:
        """Read on. Doubling keeps the repeated decoding of a long row linear."""
        parts = [self._window[self._index :]]
        wanted = len(parts[0])
        while wanted >= 0 and (line := self._text.readline(64 * KIB)):
            parts.append(line)
            wanted -= len(line)
        self._window, self._index = "".join(parts), 0
        return len(parts) > 1

    def peek(self) -> str:
        """The first character of what comes next, or nothing at the end."""
        while True:
            gap = _BETWEEN.match(self._window, self._index)
            assert gap
            self._advance(gap.end())
            if self._index < len(self._window) or not self._extend():
                return self._window[self._index : self._index + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._index += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._window, self._index)
            except json.JSONDecodeError as error:
                near_end = error.pos >= len(self._window) - _LONGEST_TOKEN
                line = self._line + self._window.count("\n", self._index, error.pos)
                seen = self._window[error.pos : error.pos + 20].partition("\n")[0]
                if (near_end or error.msg.startswith("Unterminated")) and self._extend():
                    continue
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                where = f"at {brief(seen)}" if seen else "at the end"
                if line != self._line:
                    where += f" on line {line}" if seen else " of the file"
                raise InvalidInput(f"{self.place}: this is not valid JSON: {cause} {where}") from None
            except RecursionError:
                raise InvalidInput(f"{self.place}: the row nests too deeply") from None
            except ValueError as error:
                raise InvalidInput(f"{self.place}: {error}") from None
            length = end - self._index
            # A number at the edge of the window may go on.
            if type(value) in (int, float) and end > len(self._window) - _LONGEST_TOKEN and self._extend():
                continue
            self._advance(self._index + length)
            return value

    def row(self) -> SourceRow:
        self.peek()
        place, value = self.place, self.value()
        if type(value) is not dict:
            raise InvalidInput(f"{place}: a row must be a JSON object, not {brief(value)}")
        return SourceRow(place, value, self._text.progress)

    def array(self) -> Iterator[SourceRow]:
        while not self.take("]"):
            if not self.peek():
                raise InvalidInput(f"{self.place}: the file ends before the array does, so it is cut short")
            yield self.row()

    def array_under(self, field: str) -> Iterator[SourceRow]:
        found = False
        if self.take("{"):
            while not self.take("}"):
                key = self.value()
                if not self.take(":"):
                    raise InvalidInput(f"{self.place}: this is not valid JSON: Expecting ':' delimiter")
                if key == field and self.take("["):
                    found = True
                    yield from self.array()
                else:
                    self.value()
        if not found:
            raise InvalidInput(f"{self._text.path} is not an object with an array under {brief(field)}")


def read_json(text: Text, field: str | None) -> Iterator[SourceRow]:
    scanner = _Scanner(text)
    if field is not None:
        yield from scanner.array_under(field)
    elif scanner.take("["):
        yield from scanner.array()
    elif scanner.peek():
        first = scanner.row()
        if ".json" in (suffix.lower() for suffix in text.path.suffixes) and not scanner.peek():
            _refuse_table(first)
        yield first
        while scanner.peek():
            yield scanner.row()
    if scanner.peek():
        raise InvalidInput(f"{scanner.place}: more follows the array of rows; a file can hold only one")


def _refuse_table(only: SourceRow) -> None:
    """A file's only object may be one row, or the whole data set in a wrapper."""
    advice = "If the object is one row, put [ ] round it"
    for key, value in only.values.items():
        if type(value) is list and value and type(value[0]) is dict and not value[0].keys() & _CHAT_KEYS:
            raise InvalidInput(
                f"{only.place}: the file holds one object. "
                f"If the rows are under {brief(key)}, say {option('field', key)}. {advice}"
            )
    kinds = {type(value) for value in only.values.values()}
    if kinds == {dict} or (kinds == {list} and only.values.keys().isdisjoint(_CHAT_COLUMNS)):
        raise InvalidInput(
            f"{only.place}: the file holds one object, which looks like a whole table. "
            f"Save it as a list of rows (in pandas, orient='records'). {advice}"
        )
