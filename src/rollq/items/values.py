"""Free-form values, such as `info`: whatever msgpack takes, plus tuples, arrays and tensors.

A value that msgpack lacks becomes a list whose first element is an empty extension naming its type.
"""

import sys
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
from msgspec.msgpack import Ext

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput
from rollq.core.limits import MAX_DEPTH, MAX_INT, MIN_INT
from rollq.items.arrays import (
    CARRIED,
    DTYPE_NAMES,
    Array,
    ArrayReader,
    Tally,
    as_array,
    as_wire,
    carry,
    check_empty,
    mark,
    was_tensor,
)

_TUPLE, _TENSOR, _ARRAY, _SCALAR = (Ext(code, b"") for code in (1, 2, 3, 4))
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


class Misfit(InvalidInput):
    """A refused value. Its path grows as the error travels outwards, so success pays nothing for it."""

    def __init__(self, problem: str, path: str = "") -> None:
        super().__init__(f"{path[:200]} {problem}")
        self.problem = problem
        self.path = path

    @classmethod
    def within(cls, step: str, error: InvalidInput) -> "Misfit":
        if isinstance(error, Misfit):
            return cls(error.problem, step + error.path)
        return cls(error.message, step)


def tensor_type() -> Any:
    """For `isinstance`. Whoever holds a tensor has imported torch; nobody else should have to."""
    return getattr(sys.modules.get("torch"), "Tensor", ())


def is_tensor(value: object) -> bool:
    return isinstance(value, tensor_type())


def take_tensor(tensor: Any, arrays: Tally) -> Array:
    """A tensor's elements. They are copied only from a device, and then on this thread's current stream."""
    try:
        array: Array = tensor.numpy()
    except (TypeError, ValueError, RuntimeError):
        # It is on a device, has gradients, or has a dtype that numpy lacks.
        pass
    else:
        if array.ndim != 1:
            return arrays.count(array)
        arrays.size += array.nbytes
        return array
    return arrays.count(_to_host(tensor, arrays))


def _to_host(tensor: Any, arrays: Tally) -> Array:
    """What is wrong with the tensor is found out first, so that a device's own errors pass unchanged."""
    torch, name = sys.modules["torch"], str(tensor.dtype).removeprefix("torch.")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InvalidInput(f"is a {name} tensor that is not dense")
    arrays.check_room(tensor.numel() * tensor.element_size())
    if tensor.is_meta:
        raise InvalidInput("is a meta tensor, which has no data")
    if name not in DTYPE_NAMES:
        raise InvalidInput(f"has the unsupported dtype {name}")
    if not tensor.numel():
        check_empty(tensor.shape)
    if name in CARRIED:
        tensor = tensor.detach().resolve_neg().view(getattr(torch, CARRIED[name]))
    return carry(tensor.numpy(force=True), name)


def flatten(value: Any, arrays: Tally | None, depth: int = 0) -> Any:
    """A copy of a value that is fit for msgpack, but for its arrays. Without a tally, those are refused."""
    kind = type(value)
    if kind in _SCALARS:
        if kind is str and not value.isascii():
            _check_unicode(value)
        elif kind is int and not MIN_INT <= value < 1 << 64:
            raise InvalidInput("is an integer that needs more than 64 bits")
        return value
    if depth >= MAX_DEPTH:
        raise InvalidInput(f"nests deeper than {MAX_DEPTH} levels")
    if kind is dict or isinstance(value, Mapping):
        return flatten_map(value, arrays, depth + 1)
    if isinstance(value, list | tuple):
        flat: list[Any] = [_TUPLE] if isinstance(value, tuple) else []
        for index, element in enumerate(value):
            try:
                flat.append(flatten(element, arrays, depth + 1))
            except InvalidInput as error:
                raise Misfit.within(f"[{index}]", error) from None
        return flat
    return _flatten_leaf(value, arrays)


def flatten_map(value: Mapping[Any, Any], arrays: Tally | None, depth: int) -> dict[Any, Any]:
    flat = {}
    for key, element in value.items():
        try:
            plain = key if type(key) is str and key.isascii() else _flatten_key(key, depth)
            kind = type(element)
            # Most are of these kinds, and spare a call.
            fit = (
                kind is float
                or (kind is int and 0 <= element <= MAX_INT)
                or (kind is str and element.isascii())
            )
            flat[plain] = element if fit else flatten(element, arrays, depth)
        except InvalidInput as error:
            raise Misfit.within(f"[{brief(key)}]", error) from None
    return flat


def _flatten_key(key: Any, depth: int) -> Any:
    plain = flatten(key.item() if isinstance(key, np.generic) else key, None, depth)
    if type(plain) not in _SCALARS:
        raise InvalidInput(f"is a key of type {type(key).__name__}; use text or integers")
    return plain


def _flatten_leaf(value: Any, arrays: Tally | None) -> Any:
    if isinstance(value, str):
        return flatten(str.__str__(value), None)
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, np.number | np.bool_):
        return [_SCALAR, arrays.take(np.asarray(value))] if arrays else flatten(value.item(), None)
    if isinstance(value, int | float):
        return flatten(int(value) if isinstance(value, int) else float(value), None)
    if arrays and isinstance(value, np.ndarray):
        return [_TENSOR if was_tensor(value) else _ARRAY, arrays.take(np.asarray(value))]
    if arrays and is_tensor(value):
        return [_TENSOR, take_tensor(value, arrays)]
    raise InvalidInput(f"is of type {type(value).__name__}, which rollq cannot store")


def is_number(flat: Any) -> bool:
    """Whether a flattened value is one number or boolean."""
    return type(flat) in (bool, int, float) or (type(flat) is list and flat[:1] == [_SCALAR])


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidInput(f"contains a lone surrogate at character {error.start}") from None


def all_plain_maps(values: list[Any]) -> bool:
    """Whether these are all maps from scalars to scalars, which `restore` would leave as they are."""
    if set(map(type, values)) != {dict}:
        return False
    return _SCALARS.issuperset(map(type, chain(*values, *map(dict.values, values))))


def restore(value: Any, arrays: ArrayReader, depth: int = 0) -> Any:
    """The inverse of `flatten`, for input that may come from anywhere."""
    kind = type(value)
    if kind in _SCALARS:
        return value
    if depth >= MAX_DEPTH:
        raise InvalidInput(f"nests deeper than {MAX_DEPTH} levels")
    if kind is dict:
        if not _SCALARS.issuperset(map(type, value)):
            raise InvalidInput("has a key that is not a scalar")
        if _SCALARS.issuperset(map(type, value.values())):
            return value
        return {key: restore(element, arrays, depth + 1) for key, element in value.items()}
    if kind is not list:
        raise InvalidInput("holds an unknown extension type")
    if not value or type(value[0]) is not Ext:
        return [restore(element, arrays, depth + 1) for element in value]
    tag, *rest = value
    if tag == _TUPLE:
        return tuple(restore(element, arrays, depth + 1) for element in rest)
    if tag not in (_TENSOR, _ARRAY, _SCALAR) or len(rest) != 1:
        raise InvalidInput("holds an unknown extension type")
    wire = as_wire(rest[0])
    if tag != _TENSOR:
        array = arrays.read(wire, as_array)
        return array[()] if tag == _SCALAR else array
    tensor = arrays.read(wire)
    return mark(tensor, wire.dtype) if type(tensor) is np.ndarray else tensor
