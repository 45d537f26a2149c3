"""Experiences to records and back."""

from typing import Any

from rollq.core.arrays import CARRIED, Array, ArrayWriter
from rollq.core.checks import check_int, check_number
from rollq.core.eid import EID
from rollq.core.errors import InvalidInput
from rollq.core.experience import CustomField, Experience, as_tensor
from rollq.core.records import (
    RUN_FIELDS,
    TENSOR_FIELDS,
    VALUE_FIELDS,
    Document,
    Encoded,
    check_field,
    open_record,
    seal_experience,
)
from rollq.core.values import Misfit, flatten, write_tensor

# isort: split
import torch  # after rollq.core.experience, which says what to install if torch is missing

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
            value = as_tensor(value, TENSOR_FIELDS[name], name)
        elif name in ("reward", "priority"):
            value = check_number(value, name)
        elif name == "prompt_length":
            value = check_int(value, name, low=0)
        elif name not in VALUE_FIELDS or (name in _EMPTY_BY_DEFAULT and not value):
            continue
        try:
            document[name] = _encode_field(name, value, arrays)
        except InvalidInput as error:
            raise Misfit.within(name, error) from None
    if "eid" not in document:
        raise InvalidInput("eid is missing")
    return seal_experience(document, arrays, (experience.info or {}).get("model_version"))


def _encode_field(name: str, value: Any, arrays: ArrayWriter) -> Any:
    if name in TENSOR_FIELDS:
        return write_tensor(value, arrays, runs=name in RUN_FIELDS)
    if name == "eid":
        if not isinstance(value, EID):
            raise InvalidInput(f"must be an EID, not {type(value).__name__}")
        value = {key: flatten(part, None) for key, part in vars(value).items()}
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


def _as_torch(array: Array, dtype: str) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(getattr(torch, dtype)) if dtype in CARRIED else tensor


def _dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise InvalidInput(f"custom_fields names the unknown dtype {name[:80]!r}")
    return dtype


def decode(record: bytes, size: int) -> Experience:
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
