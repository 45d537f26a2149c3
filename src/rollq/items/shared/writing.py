"""Packing the members of a group into one record."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from operator import attrgetter
from typing import Any

from msgspec import Raw, msgpack
from xxhash import xxh3_64_intdigest

from rollq.core.limits import KIB, MAX_WRITE_BYTES, MIB, SHARED_BYTES
from rollq.core.packing import Bytes, pack
from rollq.items.arrays import NARROWED, Array, ArrayWriter, dtype_name
from rollq.items.fields import RUN_FIELDS, TENSOR_FIELDS
from rollq.items.layout import large_values
from rollq.items.records import Draft
from rollq.items.shared.format import (
    MAX_MEMBERS,
    Fill,
    Index,
    TensorColumn,
    ValueColumn,
    narrow,
    pack_head,
)
from rollq.items.shared.prefixes import Block, Prefixes

# Whoever reads one member downloads every member's small values. A numpy scalar must count as one.
_SMALL_BYTES = 64
# For fewer elements, the passes of numpy take longer than the bytes that they save.
_WORTH_NARROWING = 4096
# Below this size, a copy of an array is quicker to make than a view of its bytes.
_WORTH_A_VIEW = 16 * KIB
# A record ends at either of these, unless the next one would have to repeat much of it.
_USUAL_BYTES, _USUAL_MEMBERS = 4 * MIB, 64
# Layouts go into rows, so they must stay far below a message. A record of a few KiB is sent whole.
_MAX_LAYOUT_BYTES, _WORTH_A_LAYOUT = 96 * KIB, 4 * KIB
_MAX_CELLS = 16 * MAX_MEMBERS
# A member that is turned away may have split a block with each of its stretches, within `MAX_BLOCKS`.
_USUAL_BLOCKS, _TENSORS_APART = 4096, 32
# The most that a record of one item spends on itself, a number, and a tensor and each of its dimensions.
_RECORD_BYTES, _NUMBER_BYTES, _TENSOR_BYTES, _DIMENSION_BYTES = 12, 9, 48, 5
_NUMBERS = frozenset({"prompt_length", "reward", "priority"})
# How many bytes msgpack takes to say how long a string, an array or a map is, by the first of them.
_LENGTH_BYTES = {0xC4: 2, 0xC5: 3, 0xC6: 5, 0xD9: 2, 0xDA: 3, 0xDB: 5, 0xDC: 3, 0xDD: 5, 0xDE: 3, 0xDF: 5}

_pack_without_arrays = msgpack.Encoder(enc_hook=lambda _: None).encode
_by_arrival = attrgetter("owner", "start")


class _Column(Prefixes):
    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.cells: dict[int, Block | Fill] = {}
        self.elements = 0


class RecordWriter:
    """Packs one record, a field of many members at a time. Each column has its cells by their arrival."""

    def __init__(self, limit: int = 0) -> None:
        self._limit = limit if 0 < limit < MAX_WRITE_BYTES else MAX_WRITE_BYTES
        self.sizes: list[int] = []
        """For each member, at least what a record of its own would unpack to."""
        self._small: dict[str, dict[int, Any]] = defaultdict(dict)
        self._large: dict[str, dict[int, tuple[bytes, list[Block]]]] = defaultdict(dict)
        self._tensors: dict[tuple[str, str, tuple[int, ...]], _Column] = {}
        self._packed = Prefixes()
        self._stored = self._repeated = 0

    def take(self, drafts: Iterable[Draft]) -> int:
        """Take as many as belong in one record, and say how many. Steps should follow those they continue.

        It stops at one that may be over the limit, which only a record of its own can tell.
        """
        run: list[Draft] = []
        names, room, longest, others = None, _USUAL_BYTES, 0, 0
        for draft in drafts:
            room -= draft.tensor_bytes + others
            own = list(draft.document)
            if own != names or room < 0 or len(run) >= longest:
                if run and not self._add(run):
                    return len(self.sizes)
                # A run is added in one go, so it must be sure to fit. Its members are taken to be alike.
                run, names, others = [], own, len(_pack_without_arrays(draft.document))
                room = _USUAL_BYTES - self._stored - draft.tensor_bytes - others
                longest = min(_USUAL_MEMBERS - len(self.sizes), MAX_MEMBERS // len(draft.row.fields or own))
            if draft.tensor_bytes > self._limit:
                break
            run.append(draft)
        if run:
            self._add(run)
        return len(self.sizes)

    def _add(self, run: list[Draft]) -> bool:
        """Add members that have the same fields. False if the record is complete without some of them."""
        first, before, self._repeated = len(self.sizes), self._stored, 0
        names = list(run[0].document)
        sizes = [[_RECORD_BYTES + len(names) + len("".join(names))] * len(run)]
        for name, cells in zip(names, zip(*[one.document.values() for one in run], strict=True), strict=True):
            add = self._add_tensors if name in TENSOR_FIELDS else self._add_values
            sizes.append(add(name, cells, first))
        self._small["model_version"].update(enumerate([one.row.model_version for one in run], first))
        if self._is_complete(first, before, len(run)):
            return False
        totals = list(map(sum, zip(*sizes, strict=True)))
        self.sizes += takewhile(self._limit.__ge__, totals)
        return len(self.sizes) == first + len(run)

    def _is_complete(self, members: int, stored: int, added: int) -> bool:
        """Whether a record of so many members and bytes should leave those just added to the next."""
        cells = (members + added) * (len(self._tensors) + len(self._large))
        blocks = sum([len(one.blocks) for one in (self._packed, *self._tensors.values())])
        if members + added > MAX_MEMBERS or cells > _MAX_CELLS or blocks > _USUAL_BLOCKS:
            return True
        if stored < _USUAL_BYTES and members < _USUAL_MEMBERS:
            return False
        # The next record has to repeat what this member shares: a thirtieth, or more to keep memory small.
        return stored >= min(32 * self._repeated, 4 * (_USUAL_BYTES + self._repeated))

    def _add_stretches(self, prefixes: Prefixes, raws: Sequence[Bytes], first: int) -> list[Block]:
        before = prefixes.size
        ends = prefixes.add(raws, first)
        self._stored += prefixes.size - before
        self._repeated += sum(map(len, raws)) - (prefixes.size - before)
        return ends

    def _add_tensors(self, name: str, arrays: Sequence[Array], first: int) -> list[int]:
        """Returns the size of each, as `_add_values` does."""
        dtype, shape = arrays[0].dtype, arrays[0].shape
        if len(arrays) > 1 and [
            one for one in arrays if one.dtype is not dtype or one.ndim != 1 or not one.size
        ]:
            return self._one_by_one(name, arrays, first)
        if not shape or 0 in shape:
            return self._add_values(name, arrays, first)
        width, runs = dtype.itemsize, name in RUN_FIELDS
        raws: list[Any] = [
            one.tobytes() if runs or one.nbytes < _WORTH_A_VIEW else one.ravel().view("u1").data
            for one in arrays
        ]
        key = name, dtype_name(arrays[0]), shape[1:]
        if (column := self._tensors.get(key)) is None:
            column = self._tensors[key] = _Column(width)
        cells: Sequence[Block | Fill]
        if runs and all(raw.startswith(raw[width:]) for raw in raws):
            cells = [Fill(raw[:width], len(raw) // width) for raw in raws]
        elif runs and len(arrays) > 1:
            return self._one_by_one(name, arrays, first)
        elif runs and (wire := (writer := ArrayWriter()).write(arrays[0], runs=True)).runs:
            return [self._add_value(name, wire, first, self._small[name], first) + writer.saved]
        else:
            cells = self._add_stretches(column, raws, first)
            column.elements += sum(map(len, raws)) // width
        column.cells.update(enumerate(cells, first))
        return [len(raw) + _TENSOR_BYTES + _DIMENSION_BYTES * len(shape) for raw in raws]

    def _one_by_one(self, name: str, arrays: Sequence[Array], first: int) -> list[int]:
        return [self._add_tensors(name, [one], member)[0] for member, one in enumerate(arrays, first)]

    def _add_values(self, name: str, values: Sequence[Any], first: int) -> list[int]:
        small = self._small[name]
        if name in _NUMBERS:
            small.update(enumerate(values, first))
            return [_NUMBER_BYTES] * len(values)
        try:
            sizes = list(map(len, map(pack, values)))
        except TypeError:
            pass  # There are arrays in them.
        else:
            if name == "eid" or max(sizes) <= _SMALL_BYTES:
                small.update(enumerate(values, first))
                self._stored += sum(sizes)
                return sizes
        if name != "fields":
            return [
                self._add_value(name, one, member, small, member) for member, one in enumerate(values, first)
            ]
        sizes = []
        for member, fields in enumerate(values, first):
            # Block 0 has all their names, in order, with nil for a large value.
            own = small[member] = dict.fromkeys(fields)
            sizes.append(len(pack(own)))
            sizes[-1] += sum(self._add_value(key, one, member, own, key) for key, one in fields.items())
        return sizes

    def _add_value(self, name: str, value: Any, member: int, small: dict[Any, Any], key: int | str) -> int:
        """Put a value in blocks, or else under this key of `small`. Returns its size."""
        arrays = ArrayWriter()
        packed = msgpack.encode(value, enc_hook=arrays.write)
        if len(packed) <= _SMALL_BYTES:
            small[key] = Raw(packed)
            self._stored += len(packed)
        else:
            # Without its length, a longer text or list of messages begins with the bytes of a shorter one.
            start = _LENGTH_BYTES.get(packed[0], 1)
            self._large[name][member] = packed[:start], list(self._add_packed(packed, start, member))
        return len(packed) + arrays.saved

    def _add_packed(self, packed: bytes, start: int, member: int) -> Iterator[Block]:
        """A large tensor inside a value is a stretch by itself, and is shared whatever comes before it."""
        view, prefixes = memoryview(packed), self._packed
        inner = (
            sorted(large_values(view, 0, len(packed)))[:_TENSORS_APART] if len(packed) >= SHARED_BYTES else []
        )
        for low, high in [*(one for one in inner if one[0]), (len(packed), len(packed))]:
            if start < low:
                yield from self._add_stretches(prefixes, [packed[start:low]], member)
            if low < high:
                before = prefixes.size
                yield prefixes.add_whole(view[low:high], member)
                self._stored += prefixes.size - before
                self._repeated += high - low - (prefixes.size - before)
            start = high

    def seal(self, order: Sequence[int]) -> tuple[bytes, bytes | None]:
        """The record and its layout. `order` lists the members by the number of their arrival."""
        count, blocks = len(order), list[Block]()
        for prefixes in (*self._tensors.values(), self._packed):
            prefixes.blocks = [block for block in prefixes.blocks if block.owner < count]
            blocks += prefixes.blocks
        # A member's own blocks lie together, so that a rank needs few ranges.
        blocks.sort(key=_by_arrival)
        small = pack({name: list(map(column.get, order)) for name, column in self._small.items()})
        sizes, parents = [len(small)], [0]
        for number, block in enumerate(blocks, 1):
            block.number = number
            sizes.append(len(block.data))
            parents.append(0 if block.parent is None else block.parent.number)

        tensors = []
        for key, column in self._tensors.items():
            cells: list[Any] = [
                one.number if type(one) is Block else one for one in map(column.cells.get, order)
            ]
            tensors.append(TensorColumn(*key, _narrow(column, key[1]), cells))
        values = [
            ValueColumn(
                name, [cell and (cell[0], [one.number for one in cell[1]]) for cell in map(large.get, order)]
            )
            for name, large in self._large.items()
        ]
        data: list[Bytes] = [small, *[block.data for block in blocks]]
        checksums = list(map(xxh3_64_intdigest, data))
        head = pack_head(Index(count, list(map(len, data)), sizes, parents, checksums, tensors, values))
        record = b"".join([head, *data])
        return record, head if len(head) <= _MAX_LAYOUT_BYTES and len(record) >= _WORTH_A_LAYOUT else None


def _narrow(column: _Column, dtype: str) -> int | None:
    """Pack the blocks of a column of token ids or the like. Returns its `high_bits`."""
    if dtype not in NARROWED or column.elements < _WORTH_NARROWING or not column.blocks:
        return None
    if (packed := narrow([block.data for block in column.blocks], dtype)) is None:
        return None
    for block, narrowed in zip(column.blocks, packed[1], strict=True):
        block.data = narrowed
    return packed[0]
