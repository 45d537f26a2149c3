"""Frameworks pickle whatever users attach to a rollout. rollq never does, so it stores plain data instead."""

import contextlib
import dataclasses
import datetime
import enum
import logging
from collections import deque
from collections.abc import Mapping, Set
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

log = logging.getLogger(__name__)

# Well inside rollq's own limits, to leave room for what an adapter wraps around a value.
_MAX_DEPTH = 32
_MAX_DIMENSIONS = 16
_DTYPES = {
    *(torch.bool, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64, torch.complex64, torch.complex128),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float16, torch.float32, torch.float64),
}
_KEYS = (type(None), bool, int, float, str, bytes)


class Converter:
    """Makes any value storable, by the rule in docs/trinity.md, and warns the first time it changes one."""

    def __init__(self) -> None:
        self._warned = False

    def __call__(self, value: Any, path: str, _within: tuple[int, ...] = ()) -> Any:
        if _is_storable_leaf(value):
            return value
        within = (*_within, id(value))
        plain: Any = f"<{type(value).__name__}>"
        if id(value) not in _within and len(within) <= _MAX_DEPTH:
            # Looking into an object runs the user's code, and a detail of `info` is not worth a run.
            with contextlib.suppress(Exception):
                if isinstance(value, Mapping):
                    keyed = {self._key(key, path): one for key, one in value.items()}
                    return {key: self(one, f"{path}[{key!r}]", within) for key, one in keyed.items()}
                if isinstance(value, list | tuple):
                    elements = [self(one, f"{path}[{index}]", within) for index, one in enumerate(value)]
                    return tuple(elements) if isinstance(value, tuple) else elements
                plain = _simplify(value)
        self._warn(path, value, plain)
        return self(plain, path, within)

    def _key(self, key: Any, path: str) -> Any:
        plain = self(key.item() if isinstance(key, np.generic) else key, f"a key of {path}")
        if isinstance(plain, _KEYS):
            return plain
        self._warn(f"a key of {path}", key, "")
        return _text(plain)

    def _warn(self, path: str, value: Any, plain: Any) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "%s is of type %s, which rollq cannot store, so it is stored as %s. "
                "Other such values will be converted without a warning",
                *(path, type(value).__name__, type(plain).__name__),
            )


def _is_storable_leaf(value: Any) -> bool:
    match value:
        case enum.Enum():
            return False
        case None | float() | bytes() | bytearray() | memoryview():
            return True
        case int():
            return -(2**63) <= value < 2**64
        case str():
            return value.isascii() or value == _text(value)
        case np.ndarray() | np.generic():
            numeric = value.dtype.kind in "biufc" and value.dtype.char not in "gG"
            return numeric and value.ndim <= _MAX_DIMENSIONS
        case torch.Tensor():
            dense = value.layout == torch.strided and not (value.is_nested or value.is_meta)
            return dense and value.dtype in _DTYPES and value.ndim <= _MAX_DIMENSIONS
    return False


def _simplify(value: Any) -> Any:
    match value:
        case enum.Enum():
            return value.value
        case Set():
            try:
                return sorted(value)
            except TypeError:
                return sorted(value, key=_text)
        case datetime.date() | datetime.time():
            return value.isoformat()
        case deque():
            return list(value)
        case BaseModel():
            return dict(value)
        case np.ndarray():
            return value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return _text(value)


def _text(value: Any) -> str:
    return str(value).encode(errors="backslashreplace").decode()
