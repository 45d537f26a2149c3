"""Where the large fields of a record lie, so that a consumer can download only those that it wants.

The layout is kept beside the record, which stays plain msgpack. A *span* is the packed value of
one large field. All other bytes, from the header to the small fields, are the *rest*, which is always sent.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Annotated, Any

from msgspec import Meta, Raw, Struct, msgpack
from xxhash import xxh3_64_intdigest

from rollq.core.errors import InvalidInput
from rollq.core.limits import KIB, MAX_FIELDS, MAX_WRITE_BYTES, SHARED_BYTES
from rollq.core.packing import Bytes, pack, unpacker
from rollq.items.fields import always_sent

# Smaller records cost less to send whole than to describe at every write, and so do smaller fields.
MIN_RECORD_BYTES = 64 * KIB
_MIN_SPAN_BYTES = KIB
_NIL = pack(None)

_Offset = Annotated[int, Meta(ge=1, le=MAX_WRITE_BYTES)]
Range = tuple[int, int]


class Span(Struct, array_like=True, frozen=True, gc=False):
    name: str
    offset: _Offset
    length: _Offset
    checksum: int


class Layout(Struct, array_like=True, frozen=True):
    spans: Annotated[list[Span], Meta(max_length=MAX_FIELDS)]
    """In the order of their offsets."""
    checksum: int
    """Of the rest, joined."""
    model_version: int | None = None
    """It always comes, even when `info` is a span that is left out."""


_unpack_layout = unpacker(Layout, "layout")
_unpack_map, _unpack_array = msgpack.Decoder(dict[Any, Raw]).decode, msgpack.Decoder(list[Raw]).decode
# The first bytes of msgpack's maps and arrays.
_MAPS, _ARRAYS = {*range(0x80, 0x90), 0xDE, 0xDF}, {*range(0x90, 0xA0), 0xDC, 0xDD}


def describe(record: Bytes, start: int, model_version: int | None) -> bytes | None:
    """The layout of a record that this process packed, and whose document begins at `start`."""
    view = memoryview(record)
    spans: list[Span] = []
    _find_spans(view, start, len(view), spans)
    if not spans:
        return None
    rest = b"".join([view[low:high] for low, high in _around(spans, len(view))])
    return pack(Layout(spans, xxh3_64_intdigest(rest), model_version))


def _find_spans(view: memoryview, start: int, stop: int, spans: list[Span]) -> None:
    values = _unpack_map(view[start:stop])
    end = start + (1 if len(values) < 16 else 3)  # the header of a msgpack map
    for name, value in values.items():
        offset = end + len(pack(name))
        end = offset + len(value)
        if end - offset < _MIN_SPAN_BYTES or always_sent(name):
            continue
        if name == "fields":
            _find_spans(view, offset, end, spans)
        else:
            spans.append(Span(name, offset, end - offset, xxh3_64_intdigest(view[offset:end])))


def large_values(record: memoryview, start: int, stop: int) -> Iterator[Range]:
    """Where the packed value between `start` and `stop` has long runs of bytes, last first."""
    if stop - start < SHARED_BYTES:
        return
    if record[start] in _MAPS:
        sizes = [(len(pack(key)), len(value)) for key, value in _unpack_map(record[start:stop]).items()]
    elif record[start] in _ARRAYS:
        sizes = [(0, len(value)) for value in _unpack_array(record[start:stop])]
    else:
        yield start, stop
        return
    for key, value in reversed(sizes):
        if value >= SHARED_BYTES:
            yield from large_values(record, stop - value, stop)
        stop -= key + value


def parse(layout: bytes, stored: int = MAX_WRITE_BYTES) -> Layout:
    """Decode a layout from anywhere, and check that it fits a record of `stored` bytes."""
    parsed: Layout = _unpack_layout(layout)
    end = 0
    for span in parsed.spans:
        if span.offset <= end or span.offset + span.length > stored:
            raise InvalidInput("invalid layout: its fields overlap, or lie outside the record")
        end = span.offset + span.length
    return parsed


def _around(spans: Iterable[Span], stored: int) -> list[Range]:
    """What remains of a record without these spans. A key precedes each, so no two ranges touch."""
    kept, start = [], 0
    for span in spans:
        kept.append((start, span.offset))
        start = span.offset + span.length
    return [*kept, (start, stored)] if start < stored else kept


def ranges(layout: bytes | None, stored: int, fields: Collection[str] | None) -> list[Range]:
    """The (start, stop) of each stretch of a record that is needed for `fields`, in ascending order."""
    if layout is None or fields is None:
        return [(0, stored)]
    return _around((span for span in parse(layout, stored).spans if span.name not in fields), stored)


def mend(joined: Bytes, layout: Layout, fields: Collection[str]) -> bytes:
    """Verify the joined `ranges` of a record, and make a record of them with nil for what was left out."""
    view = memoryview(joined)
    rest, pieces = [], []
    at = skipped = 0
    for span in layout.spans:
        start = span.offset - skipped
        rest.append(view[at:start])
        if span.name in fields:
            at = start + span.length
            if xxh3_64_intdigest(view[start:at]) != span.checksum:
                raise InvalidInput(f"the checksum of the field {span.name[:80]!r} does not match")
            pieces += [rest[-1], view[start:at]]
        else:
            at, skipped = start, skipped + span.length
            pieces += [rest[-1], memoryview(_NIL)]
    if xxh3_64_intdigest(b"".join([*rest, view[at:]])) != layout.checksum:
        raise InvalidInput("the record's checksum does not match")
    return b"".join([*pieces, view[at:]])
