"""Tensors as plain maps, with two lossless packings that suit rollouts. Needs numpy, not torch.

A general compressor spends most of its time on log-probabilities, which do not compress. What does is
known in advance: masks and advantages are long runs, and token ids need about 18 bits.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput
from rollq.core.limits import MAX_DIMENSIONS, MAX_WRITE_BYTES

Array = NDArray[Any]
Wire = dict[str, Any]
# Turns a decoded array and its dtype's name into what the caller wants, such as a torch tensor.
Wrap = Callable[[Array, str], Any]

_NATIVE = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
# numpy lacks these types, so their bits travel in integers of the same width.
CARRIED = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}
_DTYPES = {name: np.dtype(CARRIED.get(name, name)).newbyteorder("<") for name in (*_NATIVE, *CARRIED)}
_NAMES = {_DTYPES[name]: name for name in _NATIVE}
_UNSIGNED = {size: np.dtype(f"<u{size}") for size in (1, 2, 4, 8)}
# Below this many elements, packing costs more time than its bytes do.
_WORTH_PACKING = 1024


class ArrayWriter:
    """Encodes the arrays of one record, and counts the bytes that packing saved."""

    def __init__(self) -> None:
        self.stored = 0
        self.saved = 0

    def write(self, array: Array, dtype: str | None = None, *, runs: bool = False) -> Wire:
        name = dtype or _NAMES.get(array.dtype)
        if name is None:
            if array.dtype.name not in _NATIVE:
                raise InvalidInput(f"has the unsupported dtype {array.dtype}")
            name = array.dtype.name
            array = array.astype(_DTYPES[name])
        if array.ndim > MAX_DIMENSIONS:
            raise InvalidInput(f"has {array.ndim} dimensions; the limit is {MAX_DIMENSIONS}")
        flat = array.ravel()
        wire = {"dtype": name, "shape": array.shape, "data": flat.data}
        stored = flat.nbytes
        if flat.size >= _WORTH_PACKING and flat.itemsize <= 8:
            bits = flat.view(_UNSIGNED[flat.itemsize])
            packed = _as_runs(bits) if runs else _as_narrow(bits) if name in ("int32", "int64") else None
            if packed:
                wire.update(packed)
                stored = sum(view.nbytes for view in packed.values())
        self.stored += stored
        self.saved += flat.nbytes - stored
        return wire


def _as_runs(bits: Array) -> dict[str, memoryview] | None:
    changes = bits[1:] != bits[:-1]
    count = np.count_nonzero(changes)
    if count == 0:
        return {"data": bits[:1].data, "runs": memoryview(bits.size.to_bytes(4, "little"))}
    if count > bits.size // 16:
        return None
    edges = np.concatenate(((0,), changes.nonzero()[0] + 1, (bits.size,)))
    return {"data": bits[edges[:-1]].data, "runs": (edges[1:] - edges[:-1]).astype("<u4").data}


def _as_narrow(bits: Array) -> dict[str, memoryview] | None:
    top = int(bits[bits.argmax()])
    if top >= 1 << 24:
        return None
    planes = []
    if top >> 16:
        high = (bits >> 16).astype("u1")
        planes = [np.packbits(high & (1 << bit)).data for bit in range(top.bit_length() - 16)]
    return {"data": bits.astype("<u2").data, "high": memoryview(b"".join(planes))}


class ArrayReader:
    """Decodes the arrays of one record. Together they may not unpack to more than `budget` bytes."""

    def __init__(self, wrap: Wrap, budget: int) -> None:
        self.wrap = wrap
        self._budget = budget

    def read(self, wire: Any) -> tuple[Array, str]:
        """Return a writable array and the name of its dtype."""
        try:
            name, shape, data = wire["dtype"], wire["shape"], wire["data"]
            dtype = _DTYPES[name]
        except (KeyError, TypeError, IndexError):
            raise InvalidInput("is not a tensor: it needs a known 'dtype', a 'shape' and 'data'") from None
        count = _element_count(shape)
        self._budget -= count * dtype.itemsize
        try:
            if len(wire) == 3:
                flat = np.frombuffer(bytearray(memoryview(data)), dtype)
            elif self._budget < 0:
                raise InvalidInput("unpacks to more than the size that its item declares")
            elif "runs" in wire:
                flat = _from_runs(data, wire["runs"], dtype, count)
            else:
                flat = _from_narrow(data, wire["high"], dtype)
            if flat.size == count:
                return flat if len(shape) == 1 else flat.reshape(shape), name
        except InvalidInput:
            raise
        except (KeyError, TypeError, ValueError):
            pass
        raise InvalidInput(f"has the shape {shape} of {name}, which disagrees with its bytes")


def _element_count(shape: Any) -> int:
    if type(shape) is list and len(shape) <= MAX_DIMENSIONS:
        for length in shape:
            if type(length) is not int or not 0 <= length <= MAX_WRITE_BYTES:
                break
        else:
            return math.prod(shape)
    raise InvalidInput(f"has the impossible shape {brief(shape)}")


def _from_runs(data: bytes, runs: bytes, dtype: np.dtype[Any], count: int) -> Array:
    values, lengths = np.frombuffer(data, dtype), np.frombuffer(runs, "<u4")
    if values.size == lengths.size == 1 and lengths[0] == count:
        return np.frombuffer(bytearray(data) * count, dtype)
    if values.size != lengths.size or int(lengths.sum(dtype="u8")) != count:
        raise ValueError
    return values.repeat(lengths)


def _from_narrow(data: bytes, high: bytes, dtype: np.dtype[Any]) -> Array:
    low = np.frombuffer(data, "<u2")
    width = -(-low.size // 8)
    if dtype.kind != "i" or dtype.itemsize < 4 or len(high) > 8 * width:
        raise ValueError
    if not high:
        return low.astype(dtype)
    planes = np.unpackbits(np.frombuffer(high, "u1").reshape(-1, width), axis=1)
    top = planes[-1]
    for bit in range(len(planes) - 2, -1, -1):
        top += top
        top += planes[bit]
    flat: Array = top[: low.size].astype(dtype)
    flat <<= 16
    flat |= low
    return flat


def as_numpy(array: Array, dtype: str) -> Array:
    """A `Wrap` for callers without torch. bfloat16 is widened exactly; 8-bit floats stay raw bytes."""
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
