"""Free-form values as strict JSON, without loss. What JSON lacks becomes an object with one `$` key."""

import base64
import json
import math
import re
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput
from rollq.items.arrays import CARRIED, Array, ArrayReader, Elements, Wire, as_array, as_wire, mark, widen
from rollq.items.tensors import find_torch, torch_dtype

_DOUBLE = struct.Struct(">d")


@dataclass(frozen=True)
class Bits:
    """A tensor without torch. For a dtype that numpy lacks, the array holds integers of the same width."""

    array: Array
    dtype: str

    @classmethod
    def wrap(cls, elements: Elements, wire: Wire) -> "Bits":
        return cls(as_array(elements, wire), wire.dtype)

    def to_tensor(self) -> Any:
        """Without torch, an array that will be stored as this tensor."""
        if torch := find_torch():
            return torch.from_numpy(self.array).view(torch_dtype(self.dtype))
        return mark(widen(self.array, self.dtype), self.dtype)

    def numbers(self, wide: str) -> Array | None:
        """The elements as a flat array of the dtype `wide`, or None if they have no such reading."""
        if self.dtype.startswith(("float8", "complex")):
            return None
        with np.errstate(all="ignore"):
            return widen(self.array.ravel(), self.dtype).astype(wide)

    @classmethod
    def from_numbers(cls, numbers: Any, dtype: str, shape: Any) -> "Bits":
        if not re.fullmatch(r"bool|(u?int|b?float)\d+", dtype):
            raise ValueError(f"{brief(dtype)} is not a dtype of plain numbers")
        with np.errstate(all="ignore"):
            if dtype == "bfloat16":
                array = (np.asarray(numbers, "float32").view("int32") >> 16).astype(CARRIED[dtype])
            else:
                array = np.asarray(numbers).astype(dtype)
        return cls(array.reshape(shape), dtype)

    def equals_numbers(self, numbers: Array | None) -> bool:
        """Whether JSON can hold the numbers, and they give back every bit."""
        if numbers is None or not np.isfinite(numbers).all():
            return False
        return self.from_numbers(numbers, self.dtype, -1).array.tobytes() == self.array.tobytes()

    def to_json(self) -> dict[str, Any]:
        described = {"dtype": self.dtype, "shape": list(self.array.shape)}
        numbers = self.numbers("float64" if "float" in self.dtype else "int64")
        if numbers is not None and self.equals_numbers(numbers) and self.dtype != "uint64":
            return described | {"values": numbers.tolist()}
        return described | {"bytes": base64.b64encode(self.array.tobytes()).decode()}

    @classmethod
    def from_json(cls, described: dict[str, Any]) -> "Bits":
        dtype, shape = described["dtype"], described["shape"]
        if "bytes" not in described:
            return cls.from_numbers(described["values"], dtype, shape)
        wire = {"dtype": dtype, "shape": shape, "data": base64.b64decode(described["bytes"], validate=True)}
        return cls(ArrayReader(as_array, 0).read(as_wire(wire)), dtype)


def tag(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        if all(type(key) is str for key in value) and not _is_tag(value):
            return {key: tag(element) for key, element in value.items()}
        return {"$map": [[tag(key), tag(element)] for key, element in value.items()]}
    if kind is list:
        return [tag(element) for element in value]
    if kind is tuple:
        return {"$tuple": [tag(element) for element in value]}
    if kind is bytes:
        return {"$bytes": base64.b64encode(value).decode()}
    if kind is float and not math.isfinite(value):
        usual = _DOUBLE.pack(value) == _DOUBLE.pack(float(str(value)))
        return {"$float": str(value)} if usual else {"$nan": _DOUBLE.pack(value).hex()}
    if kind is Bits:
        return {"$tensor": value.to_json()}
    if isinstance(value, np.ndarray | np.generic):
        name = "$array" if kind is np.ndarray else "$scalar"
        return {name: Bits(np.asarray(value), value.dtype.name).to_json()}
    return value


_READERS: dict[str, Any] = {
    "$map": lambda pairs: {untag(key): untag(element) for key, element in pairs},
    "$tuple": lambda elements: tuple(map(untag, elements)),
    "$bytes": lambda text: base64.b64decode(text, validate=True),
    "$float": float,
    "$nan": lambda text: _DOUBLE.unpack(bytes.fromhex(text))[0],
    "$tensor": lambda described: Bits.from_json(described).to_tensor(),
    "$array": lambda described: Bits.from_json(described).array,
    "$scalar": lambda described: Bits.from_json(described).array[()],
}
# What the readers, numpy and torch raise at a value of the wrong shape.
MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError, struct.error)


def _is_tag(value: dict[Any, Any]) -> bool:
    return len(value) == 1 and next(iter(value)) in _READERS


def untag(value: Any) -> Any:
    if type(value) is list:
        return [untag(element) for element in value]
    if type(value) is not dict:
        return value
    if not _is_tag(value):
        return {key: untag(element) for key, element in value.items()}
    [(name, content)] = value.items()
    return _READERS[name](content)


def dumps(plain: Any) -> str:
    text = json.dumps(plain, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    # Python's splitlines, and tools built on it, would end a line at these.
    for separator in "\x85\u2028\u2029":
        text = text.replace(separator, f"\\u{ord(separator):04x}")
    return text


def from_column(value: Any, column: str) -> Any:
    """Read a column of tagged JSON, which a file written by hand may hold as it is and not as text."""
    try:
        return untag(json.loads(value) if isinstance(value, str) else value)
    except MALFORMED as error:
        raise InvalidInput(f"the column {column!r} holds {brief(value)}, which is broken: {error}") from None
