"""The stored form of an item, version 1. Needs no torch.

A *document* is an item as a msgpack map. A *record* is a packed document behind a version and a
checksum. A *row* is what a worker must know of an item, so that it never opens a record.
"""

import functools
import itertools
import math
import operator
import secrets
import struct
import sys
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple, TypedDict

from msgspec import Meta, Struct, ValidationError, convert
from xxhash import xxh3_64_intdigest

from rollq.core.checks import brief, check_int, check_number, check_text, suggest
from rollq.core.config import Kind
from rollq.core.errors import InvalidInput
from rollq.core.limits import MAX_FIELDS, MAX_ID_BYTES, MAX_INT, MAX_WRITE_BYTES, MIN_INT, PIECE_BYTES
from rollq.core.packing import Bytes, pack, pack_into, unpacker
from rollq.items.arrays import ArrayReader, ArrayWriter, Wire, Wrap, as_numpy, as_wire, from_list
from rollq.items.values import Misfit, flatten, restore

Document = dict[str, Any]

VERSION = 1
_HEADER = struct.Struct("<BQ")
_USUAL_FIELD_BYTES = 512

# Each tensor field, and the dtype that a list given for it becomes.
TENSOR_FIELDS = {
    "tokens": "int32",
    "logprobs": "float32",
    "action_mask": "bool",
    "token_level_reward": "float32",
    "advantages": "float32",
    "returns": "float32",
    "teacher_logprobs": "float32",
    "chosen": "int32",
    "rejected": "int32",
    "routed_experts": "float32",
}
RUN_FIELDS = frozenset({"action_mask", "token_level_reward", "advantages", "returns"})
# Every other field, and the types it may have in a document.
VALUE_FIELDS: dict[str, tuple[type, ...]] = {
    "eid": (dict,),
    "prompt_length": (int,),
    "reward": (float, int),
    "priority": (float, int),
    "truncate_status": (str,),
    "prompt_text": (str,),
    "response_text": (str,),
    "info": (dict,),
    "metrics": (dict,),
    "multi_modal_inputs": (dict,),
    "messages": (list,),
    "tools": (list, dict, str),
    "chosen_messages": (list,),
    "rejected_messages": (list,),
    "custom_fields": (list,),
}
_EID_TYPES = {"batch": (int, str), "task": (int, str), "run": (int,), "step": (int,), "suffix": (str,)}
# The types that a whole eid may have, in the order of its parts.
PLAIN_EIDS = frozenset(itertools.product(*_EID_TYPES.values()))


def _schema(name: str, fields: Mapping[str, Any]) -> Any:
    return TypedDict(name, fields, total=False)  # type: ignore[operator]


def _unions(fields: Mapping[str, tuple[type, ...]]) -> dict[str, Any]:
    return {name: functools.reduce(operator.or_, types) for name, types in fields.items()}


_Three = Annotated[list[str], Meta(min_length=3, max_length=3)]
_STRUCTURED = {"eid": _schema("EID", _unions(_EID_TYPES)), "custom_fields": list[_Three]}
_VALUES = VALUE_FIELDS | {"task": (dict,)}
# What writers check field by field, readers check while they unpack. So what is written can be read.
_unpack_document = unpacker(
    _schema("Document", _unions(_VALUES) | dict.fromkeys(TENSOR_FIELDS, Wire) | _STRUCTURED), "record"
)
_FREE_FORM = {name for name, types in _VALUES.items() if dict in types or list in types} - _STRUCTURED.keys()

_Size = Annotated[int, Meta(ge=1, le=MAX_WRITE_BYTES)]
_Int = Annotated[int, Meta(ge=MIN_INT, le=MAX_INT)]
_IdPart = Annotated[str, Meta(max_length=MAX_ID_BYTES)]


class Row(Struct, array_like=True, gc=False):
    stored: _Size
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

    @property
    def uid(self) -> str:
        return f"{self.batch}/{self.task}/{self.run}/{self.step}/{self.suffix}"


class Encoded(NamedTuple):
    row: Row
    record: Bytes


def piece_count(stored: int) -> int:
    return -(-stored // PIECE_BYTES)


def cut(record: Bytes) -> list[Bytes]:
    if len(record) <= PIECE_BYTES:
        return [record]
    view = memoryview(record)
    return [view[start : start + PIECE_BYTES] for start in range(0, len(record), PIECE_BYTES)]


def new_suffix() -> str:
    return secrets.token_hex(6)


def check_field(name: Any, value: Any) -> None:
    """Check a field other than a tensor."""
    types = VALUE_FIELDS.get(name)
    if types is None:
        raise InvalidInput(f"is not a field; {suggest(name, [*TENSOR_FIELDS, *VALUE_FIELDS])}")
    if type(value) not in types:
        raise InvalidInput(f"must be a {types[0].__name__}, not {type(value).__name__}")
    if name == "eid":
        for key, part in value.items():
            if type(part) not in _EID_TYPES.get(key, ()):
                raise InvalidInput(f"cannot have {brief(key)} = {brief(part)}")
    elif name == "custom_fields":
        for field in value:
            if type(field) is not list or [type(part) for part in field] != [str] * 3:
                raise InvalidInput("must list [source key, destination name, dtype]")


def check_priority(priority: Any) -> float:
    score = check_number(priority, "priority")
    if not math.isfinite(score):
        raise InvalidInput(f"priority must be finite, not {score}")
    return score


def _seal(document: Document, tensor_bytes: int = 0) -> bytearray:
    # Left to grow, it would end up to half as large again as it needs to be.
    record = bytearray(tensor_bytes + _USUAL_FIELD_BYTES)
    pack_into(document, record, _HEADER.size)
    _HEADER.pack_into(record, 0, VERSION, xxh3_64_intdigest(memoryview(record)[_HEADER.size :]))
    return record


def seal_experience(document: Document, arrays: ArrayWriter, model_version: Any) -> Encoded:
    """Finish a document whose fields have been checked and whose arrays `arrays` wrote."""
    if "tokens" not in document:
        raise InvalidInput("tokens is missing")
    row = _describe(document, model_version)
    try:
        record = _seal(document, arrays.size - arrays.saved)
    except OverflowError:
        raise InvalidInput("eid has an integer that needs more than 64 bits") from None
    row.stored = len(record)
    row.size = row.stored + arrays.saved
    return Encoded(row, record)


def _describe(document: Document, version: Any) -> Row:
    """An experience's row, but for its sizes."""
    tokens = 0
    for name in ("tokens", "chosen", "rejected"):
        if name in document:
            tokens += math.prod(document[name].shape)
    eid, reward, priority = document["eid"], document.get("reward"), document.get("priority")
    batch, task, suffix = str(eid.get("batch", "")), str(eid.get("task", "")), eid["suffix"]
    run, step = eid.get("run", 0), eid.get("step", 0)
    ids = batch + task + suffix
    # Nearly every row passes at one go. The checks below take the rest, and name what is wrong.
    if ids.isascii() and "\0" not in ids and (version is None or type(version) is int):
        try:
            return convert((1, 1, tokens, version, reward, priority, batch, task, run, step, suffix), Row)
        except ValidationError:
            pass
    return Row(
        *(1, 1, tokens),
        None if version is None else check_int(version, "info['model_version']"),
        None if reward is None else float(reward),
        None if priority is None else check_priority(priority),
        check_text(batch, "eid.batch"),
        check_text(task, "eid.task"),
        check_int(run, "eid.run"),
        check_int(step, "eid.step"),
        check_text(suffix, "eid.suffix"),
    )


def seal_task(task: Any, priority: Any = None) -> Encoded:
    if not isinstance(task, Mapping):
        raise InvalidInput(f"a task buffer takes dicts, not {type(task).__name__}")
    try:
        document = {"task": flatten(task, None)}
    except InvalidInput as error:
        raise Misfit.within("task", error) from None
    if priority is not None:
        document["priority"] = check_priority(priority)
    record = _seal(document)
    return Encoded(Row(len(record), len(record), priority=document.get("priority")), record)


def seal_plain(document: Any) -> tuple[Kind, Encoded]:
    """Check and seal a document from a client that has only msgpack. Its tensors may be lists."""
    if type(document) is not dict:
        raise InvalidInput(f"an item must be a map, not {type(document).__name__}")
    if "task" in document:
        return "task", seal_task(document["task"], document.get("priority"))
    document = {name: value for name, value in document.items() if value is not None}
    arrays = ArrayWriter()
    for name, value in document.items():
        try:
            if name not in TENSOR_FIELDS:
                check_field(name, value)
            elif type(value) is list:
                document[name] = arrays.write(from_list(value, TENSOR_FIELDS[name]))
            else:
                document[name] = as_wire(value)
        except InvalidInput as error:
            raise Misfit.within(name if type(name) is str else brief(name), error) from None
    body = pack(document)
    fields = _expand(body, ArrayReader(as_numpy, len(body) + arrays.saved))
    document["eid"] = {"suffix": new_suffix(), **fields.get("eid", {})}
    return "experience", seal_experience(document, arrays, fields.get("info", {}).get("model_version"))


def open_record(record: Bytes, size: int, wrap: Wrap = as_numpy) -> Document:
    """Verify a record and return its fields. `size`, from the item's row, bounds what it unpacks to."""
    if len(record) < _HEADER.size:
        raise InvalidInput("the record is cut short")
    version, checksum = _HEADER.unpack_from(record)
    if version != VERSION:
        raise InvalidInput(f"the record has format version {version}, and this rollq reads {VERSION}")
    body = memoryview(record)[_HEADER.size :]
    if xxh3_64_intdigest(body) != checksum:
        raise InvalidInput("the record's checksum does not match")
    return _expand(body, ArrayReader(wrap, size))


def _expand(body: Bytes, arrays: ArrayReader) -> Document:
    fields: Document = _unpack_document(body)
    if "tokens" not in fields and "task" not in fields:
        raise InvalidInput("tokens is missing")
    for name, value in fields.items():
        try:
            if type(value) is Wire:
                fields[name] = arrays.read(value)
            elif name in _FREE_FORM:
                fields[name] = restore(value, arrays)
        except InvalidInput as error:
            raise Misfit.within(name, error) from None
    return {"task": fields["task"], "priority": fields.get("priority")} if "task" in fields else fields
