"""Some or all members of a shared record, from only the blocks that they need."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any

from xxhash import xxh3_64_intdigest

from rollq.core.errors import InvalidInput
from rollq.core.packing import Bytes, pack, unpack, unpacker
from rollq.items.arrays import (
    DTYPES,
    ArrayReader,
    Elements,
    Spare,
    Wire,
    Wrap,
    WrapAll,
    as_array,
    as_numpy,
    carry,
    wrap_each,
)
from rollq.items.fields import TENSOR_FIELDS, Document, always_sent
from rollq.items.layout import Range
from rollq.items.records import (
    FIELD_TYPES,
    Draft,
    Encoded,
    Row,
    expand_column,
    schema,
    seal,
    select_custom,
    unpack_document,
)
from rollq.items.shared.format import TensorColumn, ValueColumn, parse_head, widen

# The stretches of a record that are at hand, each under its offset.
Parts = dict[int, Bytes]
_Columns = dict[str, list[Any]]
_Blocks = dict[int, memoryview]

_COLUMNS = {name: list[kind | None] for name, kind in (FIELD_TYPES | {"model_version": int}).items()}  # type: ignore[valid-type]
_unpack_small = unpacker(schema("Small", _COLUMNS), "record")
_NO_DATA = memoryview(b"")
# What disagreeing parts of a head run into. The last is torch's word for a shape that does not fit.
_MALFORMED = (IndexError, KeyError, TypeError, ValueError, RuntimeError)
# Passing over fewer bytes than this costs more, as another range, than taking them along.
_WORTH_A_GAP = 256


class SharedRecord:
    """These `members` of a record of `stored` bytes, or only these `fields` of them."""

    def __init__(
        self, head: Bytes, stored: int, members: Sequence[int], fields: Collection[str] | None = None
    ) -> None:
        """`head` is the record's layout, or the record itself."""
        self._index, self._offsets = parse_head(head, stored)
        if max(members) >= self._index.members:
            raise InvalidInput(f"the record has only {self._index.members} members")
        self._members, self.fields = members, fields
        self._all = list(members) == list(range(self._index.members))
        self._tensors, self._values = self._index.tensors, self._index.values
        if fields is not None:
            self._tensors = [one for one in self._tensors if one.name in fields]
            self._values = [one for one in self._values if one.name in fields or always_sent(one.name)]

    def ranges(self) -> list[Range]:
        """The stretches of the record that `open` needs, in ascending order."""
        ranges: list[Range] = []
        try:
            for number in self._needed():
                start, stop = self._offsets[number], self._offsets[number + 1]
                if ranges and start - ranges[-1][1] < _WORTH_A_GAP:
                    start = ranges.pop()[0]
                ranges.append((start, stop))
        except _MALFORMED:
            raise InvalidInput("invalid layout: its parts disagree") from None
        return ranges

    def open(
        self, parts: Parts, size: int, wrap: Wrap = as_numpy, wrap_all: WrapAll | None = None
    ) -> list[Document]:
        """Verify and unpack the members, whose sizes add up to `size`. No two of them share any memory."""
        versions, values, tensors = self._unpack(parts, size, wrap_all or partial(wrap_each, wrap))
        arrays, fields = ArrayReader(wrap, size), self.fields
        if fields is not None:
            values = _select(values, versions, fields)
        for name, cells in values.items():
            values[name] = expand_column(name, cells, arrays)
        return self._documents([*values.items(), *tensors])

    def singles(self, parts: Parts, size: int) -> list[Encoded]:
        """The members in records of their own, which are the same bytes every time."""
        versions, values, tensors = self._unpack(parts, size, partial(wrap_each, _as_taken))
        encoded = []
        for document, version in zip(self._documents([*tensors, *values.items()]), versions, strict=True):
            tensor_bytes = sum(getattr(value, "nbytes", 0) for value in document.values())
            encoded.append(seal(Draft(Row(1, 1, model_version=version), document, tensor_bytes)))
        return encoded

    def _documents(self, columns: list[tuple[str, list[Any]]]) -> list[Document]:
        documents: list[Document] = [{} for _ in self._members]
        for name, cells in columns:
            for document, cell in zip(documents, cells, strict=True):
                if cell is not None:
                    document[name] = cell
        if self.fields is None and not all("tokens" in document for document in documents):
            raise InvalidInput("tokens is missing")
        return documents

    def _unpack(
        self, parts: Parts, size: int, wrap: WrapAll
    ) -> tuple[list[Any], _Columns, list[tuple[str, Any]]]:
        """Columns of model versions, of values as a single record has them, and of tensors."""
        try:
            blocks = self._verified(parts)
            values = {name: self._mine(cells) for name, cells in _unpack_small(blocks.pop(0)).items()}
            for column in self._tensors:
                if column.high_bits is not None:
                    self._widen(column, blocks)
            self._check_size(blocks, size)
            for large in self._values:
                self._read_values(large, blocks, values)
            tensors = [(one.name, self._read_tensors(one, blocks, parts, wrap)) for one in self._tensors]
            return values.pop("model_version"), values, tensors
        except InvalidInput:
            raise
        except _MALFORMED:
            raise InvalidInput("invalid record: its parts disagree") from None

    def _mine(self, cells: list[Any]) -> list[Any]:
        if len(cells) != self._index.members:
            raise IndexError
        return cells if self._all else [cells[one] for one in self._members]

    def _ends(self, tensors: Iterable[TensorColumn], values: Iterable[ValueColumn] = ()) -> list[int]:
        """The last block of each stretch that the members have in these columns."""
        ends = [cell for column in tensors for cell in self._mine(column.cells) if type(cell) is int]
        for column in values:
            ends += [last for cell in self._mine(column.cells) if cell for last in cell[1]]
        return ends

    def _with_ancestors(self, numbers: Iterable[int]) -> list[int]:
        found, parents = {0}, self._index.parents
        for number in numbers:
            while number not in found:
                found.add(number)
                number = parents[number]
        return sorted(found)

    def _needed(self) -> Sequence[int]:
        if self._all and self.fields is None:
            return range(len(self._index.stored))
        return self._with_ancestors(self._ends(self._tensors, self._values))

    def _verified(self, parts: Parts) -> _Blocks:
        offsets, checksums, blocks = self._offsets, self._index.checksums, {}
        ahead = sorted(parts, reverse=True)
        start, part = 0, _NO_DATA
        for number in self._needed():
            while ahead and ahead[-1] <= offsets[number]:
                part = memoryview(parts[start := ahead.pop()])
            block = blocks[number] = part[offsets[number] - start : offsets[number + 1] - start]
            if xxh3_64_intdigest(block) != checksums[number]:
                raise InvalidInput("the record's checksum does not match")
        return blocks

    def _widen(self, column: TensorColumn, blocks: _Blocks) -> None:
        if numbers := self._with_ancestors(self._ends([column]))[1:]:
            packed, sizes = [blocks[one] for one in numbers], [self._index.sizes[one] for one in numbers]
            blocks.update(
                zip(numbers, widen(packed, sizes, column.dtype, column.high_bits or 0), strict=True)
            )

    def _check_size(self, blocks: _Blocks, size: int) -> None:
        lengths, parents = {0: 0}, self._index.parents
        for number, block in blocks.items():
            lengths[number] = lengths[parents[number]] + len(block)
        size -= sum(map(lengths.__getitem__, self._ends((), self._values)))
        for column in self._tensors:
            for cell in self._mine(column.cells):
                if cell is not None:
                    size -= lengths[cell] if type(cell) is int else len(cell.element) * cell.count
        if size < 0:
            raise InvalidInput("the record unpacks to more than the size that its items declare")

    def _chain(self, last: int, blocks: _Blocks) -> list[memoryview]:
        """A block after its ancestors."""
        chain, parents = [blocks[last]], self._index.parents
        while last := parents[last]:
            chain.append(blocks[last])
        return chain[::-1]

    def _read_values(self, column: ValueColumn, blocks: _Blocks, values: _Columns) -> None:
        name = column.name
        for member, cell in enumerate(self._mine(column.cells)):
            if cell is None:
                continue
            packed = [cell[0], *[block for last in cell[1] for block in self._chain(last, blocks)]]
            if name in FIELD_TYPES:
                # As a map of one field, it is checked like any document.
                values[name][member] = unpack_document(b"".join([b"\x81", pack(name), *packed]))[name]
            else:
                values["fields"][member][name] = unpack(b"".join(packed))

    def _read_tensors(self, column: TensorColumn, blocks: _Blocks, parts: Parts, wrap: WrapAll) -> list[Any]:
        if column.name not in TENSOR_FIELDS:
            raise KeyError
        cells, join = self._mine(column.cells), bytearray().join
        staying = self._staying(column, blocks, parts) if DTYPES[column.dtype].itemsize == 1 else ()
        elements = [
            (blocks[cell] if cell in staying else join(self._chain(cell, blocks)))
            if type(cell) is int
            else cell and bytearray(cell.element) * cell.count
            for cell in cells
        ]
        wire = Wire(column.dtype, (-1, *column.row), _NO_DATA)
        return wrap(elements, wire)

    def _staying(self, column: TensorColumn, blocks: _Blocks, parts: Parts) -> Collection[int]:
        """Tensors stay in spare memory if they share none of it, and fill most of it."""
        if not all(isinstance(getattr(part, "obj", None), Spare) for part in parts.values()):
            return ()
        parents = self._index.parents
        used = Counter(self._ends(self._tensors) + parents)
        alone = {one for one in self._ends([column]) if used[one] == 1 and not parents[one]}
        return alone if sum(len(blocks[one]) for one in alone) >= 0.8 * sum(map(len, parts.values())) else ()


def _select(values: _Columns, versions: list[int | None], fields: Collection[str]) -> _Columns:
    selected = {name: cells for name, cells in values.items() if name in fields or always_sent(name)}
    if "fields" in values:
        selected["fields"] = [custom and select_custom(custom, fields) for custom in values["fields"]]
    if "info" not in fields:
        selected["info"] = [None if one is None else {"model_version": one} for one in versions]
    return selected


def _as_taken(elements: Elements, wire: Wire) -> Any:
    return carry(as_array(elements, wire), wire.dtype)
