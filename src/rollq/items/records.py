"""The record of one item, which is version 1 of the stored form. Needs no torch.

A *document* is an item as a msgpack map. A *record* is a packed document behind a version and a
checksum. A *row* is what a worker must know of an item, so that it never opens a record.
"""

import functools
import math
import operator
import secrets
import struct
import sys
from collections.abc import Collection, Mapping
from typing import Annotated, Any, NamedTuple, TypedDict

import numpy as np
from msgspec import Meta, Struct, msgpack
from xxhash import xxh3_64_intdigest

from rollq.core.checks import brief, check_int, check_number, check_text
from rollq.core.config import Kind
from rollq.core.errors import InvalidInput, TooLarge
from rollq.core.limits import (
    MAX_FIELDS,
    MAX_ID_BYTES,
    MAX_INT,
    MAX_WRITE_BYTES,
    MAX_WRITE_ITEMS,
    MIN_INT,
    PIECE_BYTES,
)
from rollq.core.packing import Bytes, unpacker
from rollq.items import layout as layouts
from rollq.items.arrays import DTYPE_NAMES, ArrayReader, ArrayWriter, Tally, Wire, Wrap, as_numpy, as_wire
from rollq.items.fields import (
    EID_TYPES,
    RUN_FIELDS,
    VALUE_FIELDS,
    check_field,
    flaw_in,
    map_inputs,
    names_in,
    newest_version,
    to_array,
)
from rollq.items.fields import TENSOR_FIELDS as TENSOR_FIELDS
from rollq.items.fields import Document as Document
from rollq.items.fields import always_sent as always_sent
from rollq.items.values import Misfit, all_plain_maps, flatten_map, is_number, restore

VERSION = 1
_HEADER = struct.Struct("<BQ")
_USUAL_FIELD_BYTES = 512
# For documents whose arrays, if they have any, are empty.
_pack_into = msgpack.Encoder(enc_hook=ArrayWriter().write).encode_into
_TORCH_ALIASES = frozenset({"half", "float", "double", "short", "int", "long", "cfloat", "cdouble"})
# The row is worked out from these, or they are not one value.
NEVER_LATE = frozenset({"eid", "tokens", "prompt_length", "info", "source", "fields"})


def schema(name: str, fields: Mapping[str, Any]) -> Any:
    return TypedDict(name, fields, total=False)  # type: ignore[operator]


def _unions(fields: Mapping[str, tuple[type, ...]]) -> dict[str, Any]:
    return {name: functools.reduce(operator.or_, types) for name, types in fields.items()}


_Three = Annotated[list[str], Meta(min_length=3, max_length=3)]
_STRUCTURED = {"eid": schema("EID", _unions(EID_TYPES)), "custom_fields": list[_Three]}
_VALUES = VALUE_FIELDS | {"task": (dict,)}
FIELD_TYPES = _unions(VALUE_FIELDS) | dict.fromkeys(TENSOR_FIELDS, Wire) | _STRUCTURED
_TYPES = FIELD_TYPES | {"task": dict}
# What writers check field by field, readers check while they unpack. So what is written can be read.
unpack_document = unpacker(schema("Document", _TYPES), "record")
_unpack_mended = unpacker(schema("Mended", {name: kind | None for name, kind in _TYPES.items()}), "record")
_FREE_FORM = {name for name, types in _VALUES.items() if dict in types or list in types} - _STRUCTURED.keys()

_Size = Annotated[int, Meta(ge=1, le=MAX_WRITE_BYTES)]
_Int = Annotated[int, Meta(ge=MIN_INT, le=MAX_INT)]
_IdPart = Annotated[str, Meta(max_length=MAX_ID_BYTES)]


class Row(Struct, array_like=True, gc=False):
    stored: Annotated[int, Meta(ge=0, le=MAX_WRITE_BYTES)]
    size: _Size
    tokens: Annotated[int, Meta(ge=0, le=MAX_WRITE_BYTES)] = 0
    model_version: _Int | None = None
    reward: float | None = None
    priority: Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)] | None = None
    batch: _IdPart = ""
    task: _IdPart = ""
    run: _Int = 0
    step: _Int = 0
    suffix: _IdPart = ""
    source: _IdPart = ""
    fields: Annotated[list[str], Meta(max_length=MAX_FIELDS)] | None = None
    """The names of the fields that it was written with. None if its writer does not say."""
    layout: bytes | None = None
    """Where its large fields lie in the record, so that a consumer can leave them out."""
    flaw: _IdPart | None = None
    """Which per-token field does not have the length of the response, if any."""
    newest_version: _Int | None = None
    """That of its newest token, if it is not `model_version`."""
    opener: Annotated[int, Meta(ge=0, lt=MAX_WRITE_ITEMS)] | None = None
    """The index in its write of the earlier row whose record it shares."""

    @property
    def uid(self) -> str:
        return f"{self.batch}/{self.task}/{self.run}/{self.step}/{self.suffix}"


class Draft(Struct, gc=False):
    """An item that has been checked, and holds none of its writer's objects. Its tensors are still arrays."""

    row: Row
    """Without its sizes."""
    document: Document
    tensor_bytes: int = 0


class Encoded(NamedTuple):
    row: Row
    record: Bytes
    """Empty if the row has an `opener`."""


def piece_count(stored: int) -> int:
    return -(-stored // PIECE_BYTES)


def cut(record: Bytes) -> list[Bytes]:
    if len(record) <= PIECE_BYTES:
        return [record]
    view = memoryview(record)
    return [view[start : start + PIECE_BYTES] for start in range(0, len(record), PIECE_BYTES)]


def new_suffix() -> str:
    return secrets.token_hex(6)


def check_priority(priority: Any) -> float:
    score = check_number(priority, "priority")
    if not math.isfinite(score):
        raise InvalidInput(f"priority must be finite, not {score}")
    return score


def _check_source(source: Any) -> str:
    return str.__str__(check_text(source, "source"))


def draft_experience(document: Document, tensor_bytes: int, version: Any, source: Any = None) -> Draft:
    """Describe a document whose fields have been checked."""
    if "tokens" not in document:
        raise InvalidInput("tokens is missing")
    tokens = math.prod(document["tokens"].shape)
    if "chosen" in document or "rejected" in document:
        tokens += sum(math.prod(document[name].shape) for name in ("chosen", "rejected") if name in document)
    eid, reward, priority = document["eid"], document.get("reward"), document.get("priority")
    batch, task, suffix = str(eid.get("batch", "")), str(eid.get("task", "")), eid["suffix"]
    run, step = eid.get("run", 0), eid.get("step", 0)
    ids = batch + task + suffix
    # Nearly every eid passes at one go. The checks take the rest, and name what is wrong.
    if not (ids.isascii() and "\0" not in ids and len(ids) <= MAX_ID_BYTES and 0 <= run | step <= MAX_INT):
        for name, text in {"batch": batch, "task": task, "suffix": suffix}.items():
            check_text(text, f"eid.{name}")
        check_int(run, "eid.run")
        check_int(step, "eid.step")
    if version is not None and not (type(version) is int and 0 <= version <= MAX_INT):
        version = check_int(version, "info['model_version']")
    reward = None if reward is None else float(reward)
    priority = None if priority is None else check_priority(priority)
    row = Row(1, 1, tokens, version, reward, priority, batch, task, run, step, suffix)
    row.fields, row.flaw = names_in(document), flaw_in(document)
    if source is not None:
        row.source = _check_source(source)
    if "fields" in document:
        row.newest_version = newest_version(document["fields"])
    return Draft(row, document, tensor_bytes)


def draft_late(document: Document, tensor_bytes: int) -> Draft:
    """Describe a document that holds one field, for an experience that is already stored."""
    row = Row(1, 1, reward=document.get("reward"), fields=names_in(document))
    if "priority" in document:
        row.priority = check_priority(document["priority"])
    return Draft(row, document, tensor_bytes)


def draft_task(task: Any, priority: Any = None, source: Any = None) -> Draft:
    if type(task) is not dict and not isinstance(task, Mapping):
        raise InvalidInput(f"a task buffer takes dicts, not {type(task).__name__}")
    try:
        document: Document = {"task": flatten_map(task, None, 1)}
    except InvalidInput as error:
        raise Misfit.within("task", error) from None
    row = Row(1, 1)
    if priority is not None:
        row.priority = document["priority"] = check_priority(priority)
    if source is not None:
        row.source = _check_source(source)
    return Draft(row, document)


def _check_size(size: int, limit: int) -> None:
    if size > (limit := limit if 0 < limit < MAX_WRITE_BYTES else MAX_WRITE_BYTES):
        raise TooLarge(f"it has at least {size} bytes; the limit is {limit}", size=size, limit=limit)


def seal(draft: Draft, limit: int = 0) -> Encoded:
    """Raises `TooLarge` over `limit` bytes, or over what any write holds, before it copies a large tensor."""
    row, document, saved = draft.row, draft.document, 0
    if draft.tensor_bytes:
        _check_size(draft.tensor_bytes, limit)
        document, arrays = document.copy(), ArrayWriter()
        for name, value in document.items():
            if type(value) is np.ndarray:
                document[name] = arrays.write(value, name in RUN_FIELDS)
        # Left to grow, it would end up to half as large again as it needs to be.
        record = bytearray(draft.tensor_bytes - arrays.saved + _USUAL_FIELD_BYTES)
        msgpack.Encoder(enc_hook=arrays.write).encode_into(document, record, _HEADER.size)
        saved = arrays.saved
    else:
        _pack_into(document, record := bytearray(_USUAL_FIELD_BYTES), _HEADER.size)
    _HEADER.pack_into(record, 0, VERSION, xxh3_64_intdigest(memoryview(record)[_HEADER.size :]))
    stored = row.stored = len(record)
    size = row.size = stored + saved
    if size > (limit or MAX_WRITE_BYTES) or size > MAX_WRITE_BYTES:
        _check_size(size, limit)
    if stored >= layouts.MIN_RECORD_BYTES and "tokens" in document:
        row.layout = layouts.describe(record, _HEADER.size, row.model_version)
    return Encoded(row, record)


def seal_task(task: Any, priority: Any = None, source: Any = None) -> Encoded:
    return seal(draft_task(task, priority, source))


def seal_plain(document: Any) -> tuple[Kind, Encoded]:
    """Check and seal a document from a client that has only msgpack. Its tensors may be lists."""
    if type(document) is not dict:
        raise InvalidInput(f"an item must be a map, not {type(document).__name__}")
    source = document.get("source")
    if "task" in document:
        return "task", seal_task(document["task"], document.get("priority"), source)
    document = {name: value for name, value in document.items() if value is not None and name != "source"}
    tally = Tally()
    for name, value in document.items():
        try:
            if name not in TENSOR_FIELDS:
                check_field(name, value)
            else:
                document[name] = tally.take(to_array(value, name)) if type(value) is list else as_wire(value)
        except InvalidInput as error:
            raise Misfit.within(name if type(name) is str else brief(name), error) from None
    arrays = ArrayWriter()
    body = msgpack.encode(document, enc_hook=arrays.write)
    fields = _expand(_whole(unpack_document(body)), ArrayReader(as_numpy, len(body) + arrays.saved))
    _check_readable(fields)
    document["eid"] = {"suffix": new_suffix(), **fields.get("eid", {})}
    draft = draft_experience(document, tally.size, fields.get("info", {}).get("model_version"), source)
    draft.row.newest_version = newest_version(fields.get("fields", {}))
    return "experience", seal(draft)


def _check_readable(fields: Document) -> None:
    """Refuse a plain document that unpacks, but of which a consumer could not make an `Experience`."""
    check_int(fields.get("prompt_length", 1), "prompt_length", 0)
    for _, _, dtype in fields.get("custom_fields", ()):
        if dtype not in DTYPE_NAMES and dtype not in _TORCH_ALIASES:
            raise InvalidInput(f"custom_fields names the unknown dtype {brief(dtype)}")
    map_inputs(fields.get("multi_modal_inputs", {}), lambda value: to_array(value, "multi_modal_inputs"))


def _body(record: Bytes, *, verified: bool = False) -> memoryview:
    if len(record) < _HEADER.size:
        raise InvalidInput("the record is cut short")
    version, checksum = _HEADER.unpack_from(record)
    if version != VERSION:
        raise InvalidInput(f"the record has format version {version}, and this rollq reads {VERSION}")
    body = memoryview(record)[_HEADER.size :]
    if not verified and xxh3_64_intdigest(body) != checksum:
        raise InvalidInput("the record's checksum does not match")
    return body


def _whole(document: Document) -> Document:
    if "task" in document:
        return {"task": document["task"], "priority": document.get("priority")}
    if "tokens" not in document:
        raise InvalidInput("tokens is missing")
    return document


def open_record(
    record: Bytes,
    size: int,
    wrap: Wrap = as_numpy,
    *,
    fields: Collection[str] | None = None,
    layout: bytes | None = None,
) -> Document:
    """Verify a record and return its fields. `size`, from the item's row, bounds what it unpacks to.

    With `fields`, other tensors and structures are left out. With a `layout` too, `record` is only the
    `layout.ranges` for those fields, joined.
    """
    arrays = ArrayReader(wrap, size)
    if fields is None:
        return _expand(_whole(unpack_document(_body(record))), arrays)
    if layout is None:
        document, version = _whole(unpack_document(_body(record))), None
    else:
        parsed = layouts.parse(layout)
        body = _body(layouts.mend(record, parsed, fields), verified=True)
        document, version = _whole(_unpack_mended(body)), parsed.model_version
    if "task" in document:
        return _expand(document, arrays)
    selected = _expand(_select(document, fields), arrays)
    if "info" not in fields:
        if version is None:
            version = _model_version(document.get("info") or {}, size)
        if version is not None:
            selected["info"] = {"model_version": version}
    return selected


def _select(document: Document, fields: Collection[str]) -> Document:
    selected = {
        name: value
        for name, value in document.items()
        if value is not None and (name in fields or always_sent(name))
    }
    if custom := document.get("fields"):
        selected["fields"] = select_custom(custom, fields)
    return selected


def select_custom(custom: Document, fields: Collection[str]) -> Document:
    """The custom fields that a reader of these `fields` gets."""
    return {name: one for name, one in custom.items() if name in fields or is_number(one)}


def _model_version(info: dict[Any, Any], size: int) -> int | None:
    """As the row has it: a plain integer, even if it was written as numpy's or as a tensor."""
    version = restore(info.get("model_version"), ArrayReader(as_numpy, size))
    if getattr(version, "size", None) == 1:
        version = version.item()
    return None if version is None else check_int(version, "info['model_version']")


def _expand(fields: Document, arrays: ArrayReader) -> Document:
    for name, value in fields.items():
        try:
            if type(value) is Wire:
                fields[name] = arrays.read(value)
            elif name in _FREE_FORM:
                fields[name] = restore(value, arrays)
        except InvalidInput as error:
            raise Misfit.within(name, error) from None
    return fields


def expand_column(name: str, cells: list[Any], arrays: ArrayReader) -> list[Any]:
    """One field of many unpacked documents, as it was written. None stays None."""
    if name not in _FREE_FORM and name not in TENSOR_FIELDS:
        return cells
    if all_plain_maps(cells):
        return cells
    return [_expand({name: cell}, arrays)[name] for cell in cells]


def inspect(record: Bytes, size: int) -> tuple[list[str], str | None]:
    """The `fields` and the `flaw` of a row whose writer did not say. No tensor is unpacked."""
    document = _whole(unpack_document(_body(record)))
    return ([], None) if "task" in document else (names_in(document), flaw_in(document))


def open_late(
    record: Bytes, size: int, wrap: Wrap = as_numpy, *, fields: Collection[str] | None = None
) -> Document:
    """Verify a late field's record, and return a document with that field, unless `fields` leaves it out."""
    document: Document = unpack_document(_body(record))
    names = names_in(document)
    if len(names) != 1 or names[0] in NEVER_LATE or "task" in document:
        raise InvalidInput("the record does not hold one late field")
    return _expand(document if fields is None else _select(document, fields), ArrayReader(wrap, size))


def merge_late(document: Document, late: Document) -> None:
    if "fields" in late:
        late = late | {"fields": {**(document.get("fields") or {}), **late["fields"]}}
    document.update(late)


def apply_late(document: Document, record: Bytes, size: int) -> None:
    """Add a late field to a document that `open_record` returned."""
    merge_late(document, open_late(record, size))
