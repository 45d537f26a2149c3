"""Reading a prompt's ids straight from an engine's JSON."""

import json
import random

import pytest
from msgspec import Raw

from rollq.gateway.engines.ids import parse_ids
from rollq.gateway.engines.link import Unsuitable


@pytest.mark.parametrize("style", [{"separators": (",", ":")}, {}, {"indent": "\t"}])
def test_ids_of_every_length_are_read_exactly(style):
    draw = random.Random(0)
    edges = [10**digits - less for digits in range(8) for less in (0, 1)] + [99_999_999]
    mixed = [draw.randrange(10 ** draw.randint(1, 8)) for _ in range(5000)]
    for ids in (*([one] for one in edges), edges, mixed):
        assert parse_ids(Raw(json.dumps(ids, **style))).tolist() == ids


@pytest.mark.parametrize(
    "text",
    ["null", "[]", "[ ]", "7", '"[1]"', "[[1]]", "[1,-2]", "[1.5]", "[1e3]", "[1,null]", "[1,100000000]"],
)
def test_what_is_not_a_list_of_ids_is_refused(text):
    with pytest.raises(Unsuitable):
        parse_ids(Raw(text))
