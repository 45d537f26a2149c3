"""torch, for those who have it. It takes seconds to import, so nothing here does that before it must."""

import functools
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput
from rollq.core.limits import MAX_WRITE_BYTES, MIB
from rollq.items.arrays import CARRIED, Array, Elements, Wire, as_array, narrow, wrap_each

if TYPE_CHECKING:
    from torch import Tensor as Tensor
else:
    Tensor = Any

Tensors = Literal["torch", "numpy"]

# A broadcast view over this size stays a view. Smaller ones are copied, so that they can be changed in place.
_WORTH_A_VIEW = 16 * MIB


@functools.cache
def find_torch() -> Any:
    """The torch module, or None if it is not installed."""
    try:
        import torch
    except ImportError:
        return None
    return torch


def need_torch(what: str) -> Any:
    if (torch := find_torch()) is None:
        raise ModuleNotFoundError(f"{what} needs torch: install rollq's extra [torch]", name="torch")
    return torch


def choose(tensors: Tensors | None) -> Tensors:
    """Check the argument `tensors`, and fill in its default. Imports torch unless numpy is asked for."""
    if tensors is None:
        return "numpy" if find_torch() is None else "torch"
    if tensors == "torch":
        need_torch('tensors="torch"')
    elif tensors != "numpy":
        raise InvalidInput(f'tensors must be "torch" or "numpy", not {brief(tensors)}')
    return tensors


@functools.cache
def torch_dtype(name: str) -> Any:
    torch = need_torch(f"the dtype {brief(name)}")
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise InvalidInput(f"names the unknown dtype {brief(name)}")
    return dtype


def as_torch(elements: Elements, wire: Wire) -> Any:
    """A `Wrap`."""
    torch, dtype = find_torch(), torch_dtype(wire.dtype)
    if not len(elements):
        # torch takes no empty buffer, and numpy refuses an impossible shape more politely.
        return torch.empty(as_array(elements, wire).shape, dtype=dtype, device="cpu")
    tensor = torch.frombuffer(elements, dtype=dtype)
    return tensor if len(wire.shape) == 1 else tensor.view(wire.shape)


def all_as_torch(column: list[Any], wire: Wire) -> list[Any]:
    """A `WrapAll`."""
    if len(wire.shape) > 1:
        return wrap_each(as_torch, column, wire)
    frombuffer, dtype = find_torch().frombuffer, torch_dtype(wire.dtype)
    return [None if one is None else frombuffer(one, dtype=dtype) for one in column]


def from_array(array: Array, *, copy: bool = True) -> Any:
    """An array as a tensor. One that is too large to be written stays as it is, for the write to refuse."""
    if array.nbytes > _WORTH_A_VIEW and 0 in array.strides:
        distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        if distinct.size < array.size and distinct.nbytes <= MAX_WRITE_BYTES:
            return from_array(distinct).expand(array.shape)
    if array.nbytes > MAX_WRITE_BYTES:
        return array
    array, carried = narrow(array)
    if copy:
        # This also mends what torch refuses: negative strides, foreign byte order, read-only memory.
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    try:
        tensor = need_torch("making tensors").from_numpy(array)
    except TypeError:
        raise InvalidInput(f"has the unsupported dtype {array.dtype}") from None
    return tensor.view(torch_dtype(carried)) if carried in CARRIED else tensor


def full_mask(length: int, value: bool, torch: Any) -> Any:
    """A tensor, or an array if `torch` is None."""
    if length > _WORTH_A_VIEW:
        view = np.broadcast_to(value, length)
        return from_array(view) if torch else view
    return torch.full((length,), value, device="cpu") if torch else np.full(length, value)
