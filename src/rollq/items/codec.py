"""Experiences to records and back. torch is imported only to decode into tensors."""

import functools
import logging
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from rollq.core.checks import brief, check_field_name, check_int, check_number
from rollq.core.errors import InvalidInput
from rollq.core.limits import MAX_INT, MIN_INT
from rollq.core.packing import Bytes
from rollq.items.arrays import CARRIED, DTYPE_NAMES, Tally, as_numpy, mark, was_tensor
from rollq.items.eid import EID
from rollq.items.experience import CONTAINERS, CustomField, Experience, assemble, convert_inputs
from rollq.items.fields import (
    BUILT_IN,
    EID_TYPES,
    PER_TOKEN,
    TENSOR_FIELDS,
    VALUE_FIELDS,
    Document,
    check_field,
    flaw_in,
    map_inputs,
    to_array,
)
from rollq.items.records import (
    NEVER_LATE,
    Draft,
    Encoded,
    draft_experience,
    draft_late,
    merge_late,
    open_late,
    open_record,
    seal,
)
from rollq.items.shared.reading import Parts, SharedRecord
from rollq.items.tensors import Tensors, all_as_torch, as_torch, choose, find_torch, torch_dtype
from rollq.items.values import Misfit, flatten, flatten_map, is_tensor, take_tensor, tensor_type

log = logging.getLogger(__name__)

_MAPS = frozenset(name for name, types in VALUE_FIELDS.items() if dict in types) - {"eid"}


def draft(experience: object) -> Draft:
    """Check an experience, and take what is stored of it. Call this on the thread that made its tensors."""
    if not isinstance(experience, Experience):
        raise InvalidInput(f"an experience buffer takes Experience objects, not {type(experience).__name__}")
    if experience._partial:
        raise InvalidInput(
            "it was read with fields=[...], so writing it again would lose its other fields. "
            "Read it without `fields`, or add to the stored item with batch.set"
        )
    arrays = Tally()
    document = _to_document(vars(experience), arrays)
    if "eid" not in document:
        raise InvalidInput("eid is missing")
    version = experience.info.get("model_version") if "info" in document else None
    return draft_experience(document, arrays.size, version, experience.source)


def encode(experience: object, limit: int = 0) -> Encoded:
    """An experience in a record of its own."""
    return seal(draft(experience), limit)


def encode_late(name: str, value: Any, limit: int = 0, *, of: Experience | None = None) -> Encoded:
    """One field for a stored experience. Given that experience, the row says whether the field fits it."""
    if check_field_name(name) in NEVER_LATE:
        raise InvalidInput(f"{name} is written with an experience, and cannot be set later")
    if value is None:
        raise InvalidInput(f"{name} cannot be set to None")
    arrays = Tally()
    if name in CONTAINERS:
        document = {name: _encode_value(name, value, arrays)}
    else:
        document = _to_document({name: value} if name in BUILT_IN else {"fields": {name: value}}, arrays)
    encoded = seal(draft_late(document, arrays.size), limit)
    if name in PER_TOKEN and of is not None and hasattr(of.tokens, "shape"):
        encoded.row.flaw = flaw_in(document | {"tokens": of.tokens, "prompt_length": of.prompt_length})
    return encoded


def _to_document(values: Mapping[str, Any], arrays: Tally) -> Document:
    document: Document = {}
    tensor = tensor_type()
    for name, value in values.items():
        if value is None:
            continue
        if name in TENSOR_FIELDS:
            try:
                if isinstance(value, tensor):
                    document[name] = take_tensor(value, arrays)
                else:
                    document[name] = arrays.take(to_array(value, name))
            except InvalidInput as error:
                raise Misfit.within(name, error) from None
        elif name in CONTAINERS:
            # These are never None, so leaving out an empty one loses nothing.
            if value:
                document[name] = _encode_value(name, value, arrays)
        elif name == "reward" or name == "priority":
            document[name] = value if type(value) is float else check_number(value, name)
        elif name == "prompt_length":
            document[name] = (
                value if type(value) is int and 0 <= value <= MAX_INT else check_int(value, name, 0)
            )
        elif name == "eid" and type(value) is EID and _is_plain(parts := vars(value).copy()):
            document[name] = parts
        elif name in VALUE_FIELDS:
            document[name] = _encode_value(name, value, arrays)
        elif name[0] != "_" and name != "source":
            _warn_not_stored(name)
    return document


def _is_plain(eid: dict[str, Any]) -> bool:
    if len(eid) != len(EID_TYPES):
        return False
    batch, task, run, step, suffix = eid.values()
    return (
        (type(batch) is str or (type(batch) is int and MIN_INT <= batch <= MAX_INT))
        and (type(task) is str or (type(task) is int and MIN_INT <= task <= MAX_INT))
        and type(run) is type(step) is int
        and type(suffix) is str
    )


@functools.lru_cache(maxsize=1024)
def _warn_not_stored(name: str) -> None:
    log.warning(
        "the attribute %s of an experience is not stored; put it in experience.fields[%s] to keep it",
        *[brief(name)] * 2,
    )


def _encode_value(name: str, value: Any, arrays: Tally) -> Any:
    if name == "multi_modal_inputs":
        value = map_inputs(convert_inputs(value, None), _as_if_tensor)
    try:
        if type(value) is dict and name in _MAPS:
            return flatten_map(value, arrays, 1)
        if name == "eid":
            if not isinstance(value, EID):
                raise InvalidInput(f"must be an EID, not {type(value).__name__}")
            value = {key: flatten(part, None) for key, part in vars(value).items()}
        elif name == "custom_fields":
            if not isinstance(value, Collection):
                raise InvalidInput("must list CustomField objects")
            value = flatten([_encode_custom_field(field) for field in value], None)
        else:
            value = flatten(value, arrays)
        check_field(name, value)
    except InvalidInput as error:
        raise Misfit.within(name, error) from None
    return value


def _as_if_tensor(value: Any) -> Any:
    """So that a writer without torch stores what one with torch does."""
    if is_tensor(value) or was_tensor(value) or not value.dtype.isnative:
        return value
    return mark(value, value.dtype.name) if value.dtype.name in DTYPE_NAMES - CARRIED.keys() else value


def _encode_custom_field(field: object) -> list[str]:
    if not isinstance(field, CustomField):
        raise InvalidInput("must list CustomField objects")
    dtype = field.dtype_name
    if dtype not in DTYPE_NAMES:
        if find_torch() is None:
            raise InvalidInput(f"names the unknown dtype {brief(dtype)}")
        torch_dtype(dtype)
    return [field.source_field, field.destination_field, dtype]


def decode(
    record: Bytes,
    size: int,
    *,
    tensors: Tensors | None = None,
    fields: Collection[str] | None = None,
    layout: bytes | None = None,
) -> Experience:
    """With `fields` and a `layout`, `record` is the `layout.ranges` for those fields, joined."""
    torch = _torch_for(tensors)
    document = open_record(record, size, as_torch if torch else as_numpy, fields=fields, layout=layout)
    if "task" in document:
        raise InvalidInput("the record holds a task, not an experience")
    return from_document(document, torch, fields)


def decode_members(
    record: SharedRecord, parts: Parts, size: int, *, tensors: Tensors | None = None
) -> list[Experience]:
    """The chosen members of a shared record, whose sizes add up to `size`."""
    torch = _torch_for(tensors)
    documents = record.open(parts, size, as_torch, all_as_torch) if torch else record.open(parts, size)
    return [from_document(document, torch, record.fields) for document in documents]


def from_document(document: Document, torch: Any = None, fields: Collection[str] | None = None) -> Experience:
    """Takes over an opened record. Its tensors are those of the module `torch`, or else numpy arrays."""
    document["eid"] = EID(**document.get("eid", {}))
    if "custom_fields" in document:
        document["custom_fields"] = decode_custom_fields(document["custom_fields"], torch)
    return assemble(document, torch, fields)


def apply_late(
    experience: Experience,
    record: Bytes,
    size: int,
    *,
    tensors: Tensors | None = None,
    fields: Collection[str] | None = None,
) -> None:
    """Set the field that a late record holds, unless `decode` would leave it out for these `fields`."""
    torch = _torch_for(tensors)
    late = open_late(record, size, as_torch if torch else as_numpy, fields=fields)
    if "custom_fields" in late:
        late["custom_fields"] = decode_custom_fields(late["custom_fields"], torch)
    if "multi_modal_inputs" in late:
        late["multi_modal_inputs"] = convert_inputs(late["multi_modal_inputs"], torch)
    merge_late(vars(experience), late)


@functools.cache
def _torch_for(tensors: Tensors | None) -> Any:
    return find_torch() if tensors is None or choose(tensors) == "torch" else None


def decode_custom_fields(listed: list[list[str]], torch: Any) -> list[CustomField]:
    def dtype(name: str) -> Any:
        if torch:
            return torch_dtype(name)
        return np.dtype(name) if name in DTYPE_NAMES and name not in CARRIED else name

    try:
        return [CustomField(source, destination, dtype(name)) for source, destination, name in listed]
    except InvalidInput as error:
        raise Misfit.within("custom_fields", error) from None
