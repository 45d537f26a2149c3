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
from rollq.core.errors import InvalidInput, TooLarge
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
Elements = bytearray | memoryview | Array
# Turns them into what the caller wants, such as a torch tensor.
Wrap = Callable[[Elements, Wire], Any]
# The same for many tensors that differ only in length, and none of which is empty. None stays None.
WrapAll = Callable[[list[Any], Wire], list[Any]]

_NATIVE = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
# numpy lacks these types, so their bits travel in integers of the same width.
CARRIED = {"bfloat16": "int16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}
DTYPES = {name: np.dtype("<" + np.dtype(CARRIED.get(name, name)).str[1:]) for name in (*_NATIVE, *CARRIED)}
_NAMES = {DTYPES[name]: name for name in _NATIVE}
# An array that was stored as a tensor has that tensor's dtype in the metadata of its own, under this key.
# So it can be written again as what it was.
_WAS = "rollq_tensor"
_MARKED = {
    name: np.dtype("<f4" if name == "bfloat16" else dtype, metadata={_WAS: name})
    for name, dtype in DTYPES.items()
}
# On their way into a record, integers that carry another type's bits name it under this key.
_BITS_OF = "rollq_bits"
_CARRIERS = {name: np.dtype(DTYPES[name], metadata={_BITS_OF: name}) for name in CARRIED}
DTYPE_NAMES = frozenset(DTYPES)
NARROWED = ("int32", "int64")
_UNSIGNED = {size: np.dtype(f"<u{size}") for size in (1, 2, 4, 8)}
_EACH_BIT = np.array([[1 << bit] for bit in range(8)], "u1")
# Below these numbers of elements, packing costs more time than the bytes do: with numpy, and without.
_WORTH_PACKING = 1024
_WORTH_ONE_RUN = 64


class Spare(np.ndarray[Any, Any]):
    """Memory that large records were read into, and that nothing else will use.

    A tensor that is most of its record stays there, which spares routing data a copy. Wider elements than
    bytes would be misaligned.
    """

    @classmethod
    def of(cls, size: int) -> memoryview:
        return cls(size, np.uint8).data


class Tally:
    """Checks the arrays of one item, and counts their bytes."""

    size = 0

    def check_room(self, size: int) -> None:
        """Measure an array before it is copied: a view can be far larger than the memory behind it."""
        if (size := size + self.size) > MAX_WRITE_BYTES:
            raise TooLarge(
                f"its tensors have at least {size} bytes; the limit is {MAX_WRITE_BYTES}",
                size=size,
                limit=MAX_WRITE_BYTES,
            )

    def take(self, array: Array) -> Array:
        """An array as it is stored. It may have been read from a tensor of a dtype that numpy lacks."""
        if (name := was_tensor(array)) in CARRIED:
            self.check_room(array.size * DTYPES[name].itemsize)
            array = carry(*narrow(array))
        elif array.dtype not in _NAMES:
            if array.dtype.name not in _NATIVE:
                raise InvalidInput(f"has the unsupported dtype {array.dtype}")
            self.check_room(array.nbytes)
            array = array.astype(DTYPES[array.dtype.name])
        return self.count(array)

    def count(self, array: Array) -> Array:
        """Like `take`, for an array whose dtype is known to be fit."""
        if array.ndim > MAX_DIMENSIONS:
            raise InvalidInput(f"has {array.ndim} dimensions; the limit is {MAX_DIMENSIONS}")
        if not (size := array.nbytes):
            check_empty(array.shape)
        self.size += size
        return array


def carry(bits: Array, dtype: str | None) -> Array:
    """Note in an array which dtype its elements have, if numpy lacks that one."""
    return bits.view(_CARRIERS[dtype]) if dtype in _CARRIERS else bits


def dtype_name(array: Array) -> str:
    """Of an array that a `Tally` has taken."""
    dtype = array.dtype
    return (dtype.metadata and dtype.metadata.get(_BITS_OF)) or _NAMES[dtype]


class ArrayWriter:
    """Packs arrays that a `Tally` has taken, and counts the bytes that this saves."""

    saved = 0

    def write(self, array: Array, runs: bool = False) -> Wire:
        flat = array.ravel()
        wire = Wire(dtype_name(array), array.shape, flat.data)
        if runs:
            self.saved += _pack_runs(flat, wire)
        elif flat.size >= _WORTH_PACKING and wire.dtype in NARROWED and (parts := split_bits(flat)):
            wire.data, wire.high = parts[0].data, memoryview(parts[1].tobytes())
            self.saved += flat.nbytes - wire.data.nbytes - wire.high.nbytes
        return wire


def check_empty(shape: tuple[int, ...]) -> None:
    """A tensor without elements takes no room, whatever its shape, but a reader must be able to make it."""
    if max(shape) > MAX_WRITE_BYTES or math.prod(filter(None, shape)) > 2**56:
        raise InvalidInput(f"is empty, but its shape {list(shape)} is too large to be read back")


def _pack_runs(flat: Array, wire: Wire) -> int:
    """Put the runs in `wire`, unless they are too many. Returns the bytes saved."""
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


def split_bits(flat: Array) -> tuple[Array, Array] | None:
    """The low 16 bits of integers, and a row with the bitmap of each further bit. None beyond 24 bits."""
    bits = flat.view(_UNSIGNED[flat.itemsize])
    further = max(int(bits[bits.argmax()]).bit_length() - 16, 0)
    if further > 8:
        return None
    if not further:
        return bits.astype("<u2"), np.empty((0, -(-flat.size // 8)), "u1")
    return bits.astype("<u2"), np.packbits((bits >> 16).astype("u1") & _EACH_BIT[:further], axis=1)


def join_bits(low: Array, bitmaps: Array, dtype: np.dtype[Any]) -> Array:
    """The inverse of `split_bits`."""
    if dtype.kind != "i" or dtype.itemsize < 4 or len(bitmaps) > 8:
        raise ValueError
    if not len(bitmaps):
        return low.astype(dtype)
    planes = np.unpackbits(bitmaps, axis=1)
    top = planes[-1]
    for bit in range(len(planes) - 2, -1, -1):
        top += top
        top += planes[bit]
    flat: Array = top[: low.size].astype(dtype)
    flat <<= 16
    flat |= low
    return flat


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
        self._most = 0.8 * budget

    def read(self, wire: Wire, wrap: Wrap | None = None) -> Any:
        dtype = DTYPES.get(wire.dtype)
        if dtype is None:
            raise InvalidInput(f"has the unknown dtype {brief(wire.dtype)}")
        count = math.prod(wire.shape)
        size = count * dtype.itemsize
        self._budget -= size
        try:
            if wire.runs is None and wire.high is None:
                if len(wire.data) != size:
                    raise ValueError
                stays = size == count >= self._most and isinstance(wire.data.obj, Spare)
                elements: Elements = wire.data if stays else bytearray(wire.data)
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
    if (low := np.frombuffer(data, "<u2")).size != count:
        raise ValueError
    return join_bits(low, np.frombuffer(high or b"", "u1").reshape(-1, -(-count // 8) or 1), dtype)


def as_array(elements: Elements, wire: Wire) -> Array:
    """A `Wrap` that leaves the types that numpy lacks in the integers that carry them."""
    return np.frombuffer(elements, DTYPES[wire.dtype]).reshape(wire.shape)


def as_numpy(elements: Elements, wire: Wire) -> Array:
    """A `Wrap` for callers without torch."""
    array = as_array(elements, wire)
    return mark(widen(array, wire.dtype), wire.dtype) if wire.dtype in CARRIED else array


def wrap_each(wrap: Wrap, column: list[Any], wire: Wire) -> list[Any]:
    """Given a `Wrap`, a `WrapAll`."""
    return [None if one is None else wrap(one, wire) for one in column]


def mark(array: Array, dtype: str) -> Array:
    """Note in an array that it stands for a tensor of `dtype`."""
    return array.view(_MARKED[dtype])


def was_tensor(array: Array) -> str | None:
    """The dtype that `mark` noted."""
    metadata = array.dtype.metadata
    name: str | None = metadata.get(_WAS) if metadata else None
    return name if name is not None and array.dtype == _MARKED[name] else None


def narrow(array: Array) -> tuple[Array, str | None]:
    """The inverse of `as_numpy`, with the name of a dtype that numpy lacks. It never rounds."""
    name = was_tensor(array)
    if name != "bfloat16":
        return array, name
    bits = array.view("<u4")
    if (bits & 0xFFFF).any():
        return array, None
    return np.asarray(bits >> 16).astype("<u2").view(DTYPES[name]), name


def widen(array: Array, dtype: str) -> Array:
    """Give bfloat16 a type that numpy has, exactly. 8-bit floats stay raw bytes."""
    if dtype == "bfloat16":
        widened: Array = np.asarray(array.view("<u2").astype("<u4") << 16)
        return widened.view("<f4")
    return array


def from_list(values: Any, dtype: str | None, integers: str | None = None) -> Array:
    """Convert a list to a field's usual dtype, or to `integers` if it holds such, unless that changes ids.

    Without a usual dtype, floats become float32 and the rest stay as they are.
    """
    try:
        array = np.asarray(values)
    except ValueError:
        raise InvalidInput("is a ragged list") from None
    except (TypeError, RuntimeError):
        raise InvalidInput("is a list of tensors that numpy cannot read; stack them into one") from None
    if array.dtype.kind not in "biuf":
        raise InvalidInput("must hold numbers only")
    if array.nbytes > MAX_WRITE_BYTES or (dtype is None and array.dtype.kind != "f"):
        return array
    dtype = dtype or "float32"
    if integers and array.dtype.kind in "iu":
        dtype = integers
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        if dtype.startswith("int") and not np.array_equal(converted, array):
            return array.astype("float32") if array.dtype.kind == "f" else array
    return converted
