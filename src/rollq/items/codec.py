"""Experiences to records and back."""

import functools
from typing import Any

from rollq.core.checks import check_int, check_number
from rollq.core.errors import InvalidInput
from rollq.core.packing import Bytes
from rollq.items.arrays import ArrayWriter, Elements, Wire, as_array
from rollq.items.eid import EID
from rollq.items.experience import CustomField, Experience, as_tensor
from rollq.items.records import (
    PLAIN_EIDS,
    RUN_FIELDS,
    TENSOR_FIELDS,
    VALUE_FIELDS,
    Document,
    Encoded,
    check_field,
    open_record,
    seal_experience,
)
from rollq.items.values import Misfit, flatten, write_tensor

# isort: split
import torch  # after rollq.items.experience, which says what to install if torch is missing
from torch import Tensor

_NUMBERS = frozenset({"reward", "priority"})
# These are never None, so leaving out an empty one loses nothing.
_EMPTY_BY_DEFAULT = frozenset({"info", "metrics", "custom_fields"})


def encode(experience: object) -> Encoded:
    if not isinstance(experience, Experience):
        raise InvalidInput(f"an experience buffer takes Experience objects, not {type(experience).__name__}")
    arrays = ArrayWriter()
    document: Document = {}
    for name, value in vars(experience).items():
        if value is None:
            continue
        if name in TENSOR_FIELDS:
            if type(value) is not Tensor:
                value = as_tensor(value, TENSOR_FIELDS[name], name)
            try:
                document[name] = write_tensor(value, arrays, name in RUN_FIELDS)
            except InvalidInput as error:
                raise Misfit.within(name, error) from None
        elif name in _NUMBERS:
            document[name] = value if type(value) is float else check_number(value, name)
        elif name == "prompt_length":
            document[name] = check_int(value, name, 0)
        elif name in VALUE_FIELDS and (name not in _EMPTY_BY_DEFAULT or value):
            try:
                document[name] = _encode_value(name, value, arrays)
            except InvalidInput as error:
                raise Misfit.within(name, error) from None
    if "eid" not in document:
        raise InvalidInput("eid is missing")
    return seal_experience(document, arrays, (experience.info or {}).get("model_version"))


def _encode_value(name: str, value: Any, arrays: ArrayWriter) -> Any:
    if name == "eid":
        if not isinstance(value, EID):
            raise InvalidInput(f"must be an EID, not {type(value).__name__}")
        parts = vars(value)
        if tuple(map(type, parts.values())) in PLAIN_EIDS:
            return parts
        value = {key: flatten(part, None) for key, part in parts.items()}
    elif name == "custom_fields":
        value = flatten([_encode_custom_field(field) for field in value], None)
    else:
        value = flatten(value, arrays)
    check_field(name, value)
    return value


def _encode_custom_field(field: object) -> list[str]:
    if not isinstance(field, CustomField) or not isinstance(field.data_type, torch.dtype):
        raise InvalidInput("must list CustomField objects with torch dtypes")
    return [field.source_field, field.destination_field, str(field.data_type).removeprefix("torch.")]


def _as_torch(elements: Elements, wire: Wire) -> torch.Tensor:
    dtype = _dtype(wire.dtype)
    if not len(elements):
        # torch takes no empty buffer, and numpy refuses an impossible shape more politely.
        return torch.empty(as_array(elements, wire).shape, dtype=dtype, device="cpu")
    tensor = torch.frombuffer(elements, dtype=dtype)
    return tensor if len(wire.shape) == 1 else tensor.view(wire.shape)


@functools.cache
def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise InvalidInput(f"custom_fields names the unknown dtype {name[:80]!r}")
    return dtype


def decode(record: Bytes, size: int) -> Experience:
    fields = open_record(record, size, _as_torch)
    if "task" in fields:
        raise InvalidInput("the record holds a task, not an experience")
    fields["eid"] = EID(**fields.get("eid", {}))
    if "custom_fields" in fields:
        fields["custom_fields"] = [
            CustomField(source, destination, _dtype(dtype))
            for source, destination, dtype in fields["custom_fields"]
        ]
    return Experience(**fields)
