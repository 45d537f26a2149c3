"""Tensors as plain maps, with two lossless packings that suit rollouts. Needs numpy, not torch.

A general compressor spends most of its time on log-probabilities, which do not compress. What does is
known in advance: masks and advantages are long runs, and token ids need about 18 bits.
"""

import math
from collections.abc import Callable
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput
from rollq.core.limits import MAX_DIMENSIONS, MAX_WRITE_BYTES

Array = NDArray[Any]
_Length = Annotated[int, msgspec.Meta(ge=0, le=MAX_WRITE_BYTES)]


class Wire(msgspec.Struct, omit_defaults=True, gc=False):
    """A tensor as it is stored. docs/protocol.md explains the fields."""

    dtype: str
    shape: Annotated[tuple[_Length, ...], msgspec.Meta(max_length=MAX_DIMENSIONS)]
    data: memoryview
    runs: memoryview | None = None
    high: memoryview | None = None


# The unpacked elements of a tensor, in writable memory of their own.
Elements = bytearray | Array
# Turns them into what the caller wants, such as a torch tensor.
Wrap = Callable[[Elements, Wire], Any]

_NATIVE = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
# numpy lacks these types, so their bits travel in integers of the same width.
CARRIED = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}
_DTYPES = {name: np.dtype(CARRIED.get(name, name)).newbyteorder("<") for name in (*_NATIVE, *CARRIED)}
_NAMES = {_DTYPES[name]: name for name in _NATIVE}
_UNSIGNED = {size: np.dtype(f"<u{size}") for size in (1, 2, 4, 8)}
# Below these numbers of elements, packing costs more time than the bytes do: with numpy, and without.
_WORTH_PACKING = 1024
_WORTH_ONE_RUN = 64


class ArrayWriter:
    """Encodes the arrays of one record, and counts their bytes and those that packing saved."""

    def __init__(self) -> None:
        self.size = 0
        self.saved = 0

    def write(self, array: Array, dtype: str | None = None, runs: bool = False) -> Wire:
        name = dtype or _NAMES.get(array.dtype)
        if name is None:
            if array.dtype.name not in _NATIVE:
                raise InvalidInput(f"has the unsupported dtype {array.dtype}")
            name = array.dtype.name
            array = array.astype(_DTYPES[name])
        if array.ndim > MAX_DIMENSIONS:
            raise InvalidInput(f"has {array.ndim} dimensions; the limit is {MAX_DIMENSIONS}")
        flat = array.ravel()
        wire = Wire(name, array.shape, flat.data)
        self.size += flat.nbytes
        if runs:
            self.saved += _pack_runs(flat, wire)
        elif flat.size >= _WORTH_PACKING and name in ("int32", "int64"):
            self.saved += _pack_narrow(flat, wire)
        return wire


def _pack_runs(flat: Array, wire: Wire) -> int:
    """Put the runs in `wire`, unless they are too many. Returns the bytes saved, as `_pack_narrow` does."""
    size, width = flat.size, flat.itemsize
    if size < _WORTH_ONE_RUN or width > 8:
        return 0
    raw = flat.tobytes()
    if raw == raw[:width] * size:
        wire.data, wire.runs = memoryview(raw[:width]), memoryview(size.to_bytes(4, "little"))
        return len(raw) - width - 4
    if size < _WORTH_PACKING:
        return 0
    bits = flat.view(_UNSIGNED[width])
    changes = bits[1:] != bits[:-1]
    if np.count_nonzero(changes) > size // 16:
        return 0
    edges = np.concatenate(((0,), changes.nonzero()[0] + 1, (size,)))
    wire.data, wire.runs = bits[edges[:-1]].data, (edges[1:] - edges[:-1]).astype("<u4").data
    return len(raw) - wire.data.nbytes - wire.runs.nbytes


def _pack_narrow(flat: Array, wire: Wire) -> int:
    bits = flat.view(_UNSIGNED[flat.itemsize])
    top = int(bits[bits.argmax()])
    if top >= 1 << 24:
        return 0
    planes = []
    if top >> 16:
        high = (bits >> 16).astype("u1")
        planes = [np.packbits(high & (1 << bit)).data for bit in range(top.bit_length() - 16)]
    wire.data, wire.high = bits.astype("<u2").data, memoryview(b"".join(planes))
    return flat.nbytes - wire.data.nbytes - wire.high.nbytes


def as_wire(value: Any) -> Wire:
    """Check a tensor that was unpacked as a plain map."""
    try:
        return msgspec.convert(value, Wire, builtin_types=(bytes, memoryview))
    except msgspec.ValidationError as error:
        raise InvalidInput(f"is not a tensor: {error}") from None


class ArrayReader:
    """Decodes the arrays of one record. Together they may not unpack to more than `budget` bytes."""

    def __init__(self, wrap: Wrap, budget: int) -> None:
        self._wrap = wrap
        self._budget = budget

    def read(self, wire: Wire, wrap: Wrap | None = None) -> Any:
        dtype = _DTYPES.get(wire.dtype)
        if dtype is None:
            raise InvalidInput(f"has the unknown dtype {brief(wire.dtype)}")
        count = math.prod(wire.shape)
        size = count * dtype.itemsize
        self._budget -= size
        try:
            if wire.runs is None and wire.high is None:
                if len(wire.data) != size:
                    raise ValueError
                elements: Elements = bytearray(wire.data)
            elif self._budget < 0:
                raise InvalidInput("unpacks to more than the size that its item declares")
            elif wire.runs is not None:
                elements = _from_runs(wire.data, wire.runs, dtype, count)
            else:
                elements = _from_narrow(wire.data, wire.high, dtype, count)
            return (wrap or self._wrap)(elements, wire)
        except InvalidInput:
            raise
        except ValueError:
            raise InvalidInput(
                f"has the shape {list(wire.shape)} of {wire.dtype}, which disagrees with its bytes"
            ) from None


def _from_runs(data: memoryview, runs: memoryview, dtype: np.dtype[Any], count: int) -> Elements:
    if len(data) == dtype.itemsize and len(runs) == 4 and int.from_bytes(runs, "little") == count:
        return bytearray(data) * count
    values, lengths = np.frombuffer(data, dtype), np.frombuffer(runs, "<u4")
    if values.size != lengths.size or int(lengths.sum(dtype="u8")) != count:
        raise ValueError
    return values.repeat(lengths)


def _from_narrow(data: memoryview, high: memoryview | None, dtype: np.dtype[Any], count: int) -> Array:
    low, width = np.frombuffer(data, "<u2"), -(-count // 8)
    if low.size != count or dtype.kind != "i" or dtype.itemsize < 4 or len(high or b"") > 8 * width:
        raise ValueError
    if not high:
        return low.astype(dtype)
    planes = np.unpackbits(np.frombuffer(high, "u1").reshape(-1, width), axis=1)
    top = planes[-1]
    for bit in range(len(planes) - 2, -1, -1):
        top += top
        top += planes[bit]
    flat: Array = top[:count].astype(dtype)
    flat <<= 16
    flat |= low
    return flat


def as_array(elements: Elements, wire: Wire) -> Array:
    """A `Wrap` that leaves the types that numpy lacks in the integers that carry them."""
    return np.frombuffer(elements, _DTYPES[wire.dtype]).reshape(wire.shape)


def as_numpy(elements: Elements, wire: Wire) -> Array:
    """A `Wrap` for callers without torch."""
    return widen(as_array(elements, wire), wire.dtype)


def widen(array: Array, dtype: str) -> Array:
    """Give bfloat16 a type that numpy has, exactly. 8-bit floats stay raw bytes."""
    if dtype == "bfloat16":
        widened: Array = np.asarray(array.view("<u2").astype("<u4") << 16)
        return widened.view("<f4")
    return array


def from_list(values: Any, dtype: str) -> Array:
    """Convert a list to a field's usual dtype, unless that would change token ids."""
    try:
        array = np.asarray(values)
    except ValueError:
        raise InvalidInput("is a ragged list") from None
    if array.dtype.kind not in "biuf":
        raise InvalidInput("must hold numbers only")
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if dtype == "int32" and not np.array_equal(converted, array):
            return array.astype("float32") if array.dtype.kind == "f" else array
    return converted
