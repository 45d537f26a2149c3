import collections
import dataclasses
import datetime
import decimal
import enum
import pathlib

import numpy as np
import pydantic
import pytest
import torch

from rollq import Experience
from rollq.integrations.storable import Converter
from rollq.items.codec import decode, encode


class Level(enum.IntEnum):
    HIGH = 3


@dataclasses.dataclass
class Point:
    tags: frozenset


class Reply(pydantic.BaseModel):
    at: datetime.time


class Unprintable:
    def __str__(self):
        raise RuntimeError

    __repr__ = __str__


class Unreadable(collections.UserDict):
    def items(self):
        raise RuntimeError


def loop():
    value = {}
    value["a"] = value["b"] = value
    return value


def nested(depth, inside):
    return [nested(depth - 1, inside)] if depth else inside


def stored(value):
    encoded = encode(Experience(tokens=[1, 2], info=Converter()({"value": value}, "info")))
    return decode(encoded.record, encoded.row.size).info["value"]


CASES = [
    (Level.HIGH, 3),
    ({10, 9}, [9, 10]),
    ({"b", 1}, [1, "b"]),
    (Point(frozenset("ba")), {"tags": ["a", "b"]}),
    (Reply(at=datetime.time(1, 2)), {"at": "01:02:00"}),
    (datetime.datetime(2020, 1, 2, 3), "2020-01-02T03:00:00"),
    (np.array(["a", "b"]), ["a", "b"]),
    (np.array([{1}, None], dtype=object), [[1], None]),
    (np.datetime64("2020-01-02"), "2020-01-02"),
    ({(1, 2): 3, Level.HIGH: 4, np.int8(5): 6}, {"(1, 2)": 3, 3: 4, 5: 6}),
    ({Unprintable(): 1}, {"<Unprintable>": 1}),
    (decimal.Decimal("1.10"), "1.10"),
    (pathlib.PurePosixPath("/a"), "/a"),
    (2**64, "18446744073709551616"),
    ("a\ud800", "a\\ud800"),
    (Unprintable(), "<Unprintable>"),
    (Unreadable(), "<Unreadable>"),
    (collections.deque([{1}]), [[1]]),
    (torch.zeros(2, dtype=torch.bits8), "<Tensor>"),
    (loop(), {"a": "<dict>", "b": "<dict>"}),
    (nested(100, 0), nested(31, "<list>")),
]


@pytest.mark.parametrize(("value", "expected"), CASES, ids=range(len(CASES)))
def test_any_value_is_stored_by_the_rule_with_one_warning(value, expected, caplog):
    assert repr(stored(value)) == repr(expected)
    assert len(caplog.records) == 1


def test_what_rollq_can_store_is_left_alone(caplog):
    value = [
        None,
        True,
        -1,
        0.5,
        "é",
        b"\0",
        (1, [2]),
        {1: np.float32(2)},
        np.arange(2),
        torch.ones(2).bfloat16(),
    ]
    assert repr(stored(value)) == repr(value)
    assert not caplog.records


@pytest.mark.parametrize(
    "tensor", [torch.eye(2).to_sparse(), torch.empty(2, device="meta")], ids=["sparse", "meta"]
)
def test_tensors_without_dense_data_become_text(tensor):
    assert stored(tensor) == str(tensor)
