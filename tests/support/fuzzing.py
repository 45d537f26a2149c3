"""Strategies for messages that are nearly right."""

import copy

import msgpack
from hypothesis import strategies as st

_EDGES = [
    -1,
    0,
    2**31,
    2**63 - 1,
    2**63,
    2**64 - 1,
    -(2**63),
    "",
    "\0",
    "x" * 3000,
    "'; DROP TABLE rollq_items",
]
ANYTHING = st.recursive(
    st.sampled_from([None, True, msgpack.ExtType(1, b""), msgpack.ExtType(2, b""), *_EDGES])
    | st.integers(-5, 5)
    | st.floats()
    | st.text(max_size=5)
    | st.binary(max_size=9),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text(max_size=3) | st.integers(0, 1), inner, max_size=2)
    ),
    max_leaves=5,
)


def _places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from _places(value[key])


@st.composite
def mutations(draw, valid):
    """`valid` as msgpack, with one value replaced or removed, or with its bytes damaged."""
    message = copy.deepcopy(valid)
    places = list(_places(message))
    how = draw(st.sampled_from(["replace"] * 5 + ["remove", "cut", "flip"]))
    if places and how in ("replace", "remove"):
        container, key = places[draw(st.integers(0, len(places) - 1))]
        if how == "remove":
            del container[key]
        else:
            container[key] = draw(ANYTHING)
        return msgpack.packb(message)
    data = bytearray(msgpack.packb(message))
    index = draw(st.integers(0, len(data) - 1))
    data[index] ^= draw(st.integers(1, 255))
    return bytes(data[:index] if how == "cut" else data)
