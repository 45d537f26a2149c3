"""What it takes to join tensors or arrays."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rollq.items.tensors import find_torch


def has_values(tensor: Any) -> bool:
    """Whether it is a dense tensor with data."""
    special = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return not special and tensor.layout is find_torch().strided


def common_dtype(dtypes: Iterable[object]) -> str:
    """The name of a dtype for values of all these, which are torch's or numpy's.

    torch promotes no unsigned type wider than a byte, and numpy makes floats of large integers.
    """
    names = {str(dtype).removeprefix("torch.") for dtype in dtypes}
    if len(names) == 1:
        return names.pop()
    if inexact := [name for name in names if "float" in name or "complex" in name]:
        return np.result_type("float32", *(name for name in inexact if name in np.sctypeDict)).name
    signed = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}
    return np.result_type(*(signed.get(name, name) for name in names)).name
