"""Turning reports and stored values into what strict JSON can hold."""

import base64
import dataclasses
import json
import math
from typing import Any

import numpy as np
from pydantic import BaseModel


def plain(value: Any) -> Any:
    """NaN and the infinities become the strings that Python's `float` and JavaScript's `Number` read back."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(value)
    if isinstance(value, dict):
        return {_key(key): plain(element) for key, element in value.items()}
    if isinstance(value, list | tuple):
        return [plain(element) for element in value]
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if value.dtype.kind in "biu" else plain(value.tolist())
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        return plain(vars(value))
    return str(value)


def _key(key: Any) -> str:
    return text if isinstance(text := plain(key), str) else json.dumps(text)


def to_json(value: Any, *, indent: int | None = None, ascii_only: bool = True) -> str:
    return json.dumps(plain(value), indent=indent, ensure_ascii=ascii_only, allow_nan=False)
