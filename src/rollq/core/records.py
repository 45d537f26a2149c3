"""The stored form of an item, version 1. Needs no torch.

A *document* is an item as a msgpack map. A *record* is a packed document behind a version and a
checksum. A *row* is what a worker must know of an item, so that it never opens a record.
"""

import math
import secrets
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from rollq.core.arrays import ArrayReader, ArrayWriter, Wrap, as_numpy, from_list
from rollq.core.checks import brief, check_int, check_number, check_text, suggest
from rollq.core.config import Kind
from rollq.core.errors import InvalidInput
from rollq.core.limits import PIECE_BYTES
from rollq.core.packing import pack, unpack
from rollq.core.values import Misfit, flatten, restore

Document = dict[str, Any]

VERSION = 1
_HEADER = struct.Struct("<BQ")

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


class Row(NamedTuple):
    stored: int
    size: int
    tokens: int = 0
    model_version: int | None = None
    reward: float | None = None
    priority: float | None = None
    batch: str = ""
    task: str = ""
    run: int = 0
    step: int = 0
    suffix: str = ""


class Encoded(NamedTuple):
    row: Row
    record: bytes


def piece_count(stored: int) -> int:
    return -(-stored // PIECE_BYTES)


def cut(record: bytes) -> list[bytes | memoryview]:
    if len(record) <= PIECE_BYTES:
        return [record]
    view = memoryview(record)
    return [view[start : start + PIECE_BYTES] for start in range(0, len(record), PIECE_BYTES)]


def new_suffix() -> str:
    return secrets.token_hex(6)


def check_field(name: Any, value: Any) -> None:
    """Check a field other than a tensor. Writers and readers both do, so what is written can be read."""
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


def _seal(document: Document, size_hint: int = 0) -> bytes:
    body = pack(document, size_hint)
    return _HEADER.pack(VERSION, xxh3_64_intdigest(body)) + body


def seal_experience(document: Document, arrays: ArrayWriter, model_version: Any) -> Encoded:
    """Finish a document whose fields have been checked and whose arrays `arrays` wrote."""
    if "tokens" not in document:
        raise InvalidInput("tokens is missing")
    tokens = sum(math.prod(document[f]["shape"]) for f in ("tokens", "chosen", "rejected") if f in document)
    eid, reward, priority = document["eid"], document.get("reward"), document.get("priority")
    record = _seal(document, arrays.stored)
    row = Row(
        len(record),
        len(record) + arrays.saved,
        tokens,
        None if model_version is None else check_int(model_version, "info['model_version']"),
        None if reward is None else float(reward),
        None if priority is None else check_priority(priority),
        check_text(str(eid.get("batch", "")), "eid.batch"),
        check_text(str(eid.get("task", "")), "eid.task"),
        check_int(eid.get("run", 0), "eid.run"),
        check_int(eid.get("step", 0), "eid.step"),
        check_text(eid["suffix"], "eid.suffix"),
    )
    return Encoded(row, record)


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
    for name in TENSOR_FIELDS.keys() & document.keys():
        if type(document[name]) is list:
            try:
                document[name] = arrays.write(from_list(document[name], TENSOR_FIELDS[name]))
            except InvalidInput as error:
                raise Misfit.within(name, error) from None
    body = pack(document)
    fields = _expand(unpack(body), ArrayReader(as_numpy, len(body) + arrays.saved))
    document["eid"] = {"suffix": new_suffix(), **fields.get("eid", {})}
    return "experience", seal_experience(document, arrays, fields.get("info", {}).get("model_version"))


def open_record(record: bytes, size: int, wrap: Wrap = as_numpy) -> Document:
    """Verify a record and return its fields. `size`, from the item's row, bounds what it unpacks to."""
    if len(record) < _HEADER.size:
        raise InvalidInput("the record is cut short")
    version, checksum = _HEADER.unpack_from(record)
    if version != VERSION:
        raise InvalidInput(f"the record has format version {version}, and this rollq reads {VERSION}")
    body = memoryview(record)[_HEADER.size :]
    if xxh3_64_intdigest(body) != checksum:
        raise InvalidInput("the record's checksum does not match")
    document = unpack(body)
    if type(document) is not dict:
        raise InvalidInput("the record does not hold a map")
    arrays = ArrayReader(wrap, size)
    if type(document.get("task")) is dict:
        return {"task": restore(document["task"], arrays), "priority": document.get("priority")}
    return _expand(document, arrays)


def _expand(document: Document, arrays: ArrayReader) -> Document:
    if "tokens" not in document:
        raise InvalidInput("tokens is missing")
    fields = {}
    for name, value in document.items():
        try:
            if name in TENSOR_FIELDS:
                fields[name] = arrays.wrap(*arrays.read(value))
            else:
                check_field(name, value)
                fields[name] = value if name == "eid" else restore(value, arrays)
        except InvalidInput as error:
            raise Misfit.within(name if type(name) is str else brief(name), error) from None
    return fields
