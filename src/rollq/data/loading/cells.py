"""Finding a value in a row, and reading the lists and objects that a table could only hold as text."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput
from rollq.data.common import find_column

ABSENT: Any = object()

# pandas and `datasets` write lists to CSV as numpy prints them: without commas, or as array(..., dtype=...).
_PRINTED = re.compile(
    r"""(?P<item>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[})])(?P<gap>\s+(?=['"{al]))?"""
    r"""|\b(?:array|list)(?=\()|,\s*dtype=(?:\w+|'[^']*')"""
)


def is_blank(value: Any) -> bool:
    """Formats differ in how they say that a row lacks a value. NaN is pandas' way."""
    if isinstance(value, str | list | np.ndarray):
        return not len(value)
    return value is None or value is ABSENT or (isinstance(value, float) and value != value)


def parsed(value: Any, what: str) -> Any:
    """Reads text as JSON, or as Python prints its lists and dicts. Anything else is returned as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        refusal = InvalidInput(f"{what} holds {brief(value)}, which is not valid JSON: {error}")
    source = _PRINTED.sub(lambda found: (found["item"] or "") + ("," if found["gap"] else ""), value.strip())
    try:
        with warnings.catch_warnings(action="error"):
            literal = ast.literal_eval(source)
        # Python also has sets, tuples and bytes, and reads text that it would never have printed.
        if "'" in value and json.loads(json.dumps(literal)) == literal:
            return literal
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        pass
    raise refusal


def structure(value: Any) -> Any:
    """The list or object that a text spells, or else the value itself."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return parsed(value, "")
        except InvalidInput:
            pass
    return value


def reach(values: Mapping[Any, Any], path: str) -> Any:
    """A column's value, or one inside it by a path such as `extra_info.index`, or else `ABSENT`."""
    if (column := find_column(values, path)) is not None:
        return values[column]
    head, dot, rest = path.partition(".")
    inner = structure(reach(values, head)) if dot else None
    if isinstance(inner, list):
        inner = {str(index): element for index, element in enumerate(inner)}
    return reach(inner, rest) if isinstance(inner, Mapping) else ABSENT
