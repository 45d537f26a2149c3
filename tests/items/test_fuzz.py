"""Bytes from anywhere get a typed error, in bounded memory."""

import contextlib
import struct
import tracemalloc

import msgpack
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from rollq import Experience, InvalidInput, RollqError
from rollq.client.upload import split
from rollq.core.packing import unpack
from rollq.items import codec
from rollq.items.records import open_record, seal_plain
from rollq.transport import protocol
from rollq.worker.ingest.parsing import parse_part
from tests.support.fuzzing import ANYTHING, mutations

ENCODED = codec.encode(
    Experience(
        tokens=torch.arange(70_000, 71_100), prompt_length=2, info={"a": (1, torch.ones(2))}, reward=1.0
    )
)
DOCUMENT = msgpack.unpackb(ENCODED.record[9:])
PART = msgpack.unpackb(
    b"".join(next(split({"write_id": "w", "kind": "experience"}, [ENCODED], 10**6)).message())
)


def sealed(body):
    """A record whose checksum is right, so that the fault in it has to be found some other way."""
    body = body if isinstance(body, bytes) else msgpack.packb(body)
    return struct.pack("<BQ", 1, xxh3_64_intdigest(body)) + body


@contextlib.contextmanager
def memory_cap(limit=20_000_000):
    tracemalloc.start()
    try:
        yield
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < limit


def tokens(**wire):
    return sealed({"tokens": {"dtype": "int32", "shape": [2], "data": bytes(8), **wire}})


def messages(packed):
    return sealed(b"\x82\xa6tokens" + msgpack.packb(DOCUMENT["tokens"]) + b"\xa8messages" + packed)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (b"", "cut short"),
        (ENCODED.record[:-1], "checksum does not match"),
        (b"\x02" + ENCODED.record[1:], "format version 2"),
        (sealed(bytes(ENCODED.record[9:-5])), "truncated"),
        (sealed(b"\xc1"), "not valid msgpack"),
        (sealed([1]), "Expected `object`, got `array`"),
        (tokens(shape=[3]), "disagrees with its bytes"),
        (tokens(shape=[-2]), r">= 0 .*tokens\.shape"),
        (tokens(shape=[2**40]), r"<= 4294967296 .*tokens\.shape"),
        (tokens(shape=[2**32] * 8 + [0], data=b""), "disagrees with its bytes"),
        (tokens(dtype="object"), "unknown dtype 'object'"),
        (tokens(data=2**33), r"Expected `bytes`.*tokens\.data"),
        (tokens(shape=[2**32 - 1], data=bytes(4), runs=b"\xff" * 4), "unpacks to more than"),
        (tokens(data=bytes(4), runs=b"\xff" * 4), "disagrees with its bytes"),
        (tokens(data=bytes(4), high=bytes(9)), "disagrees with its bytes"),
        (tokens(shape=[9], data=bytes(18), high=bytes(3)), "disagrees with its bytes"),
        (messages(b"\xdc\x04\x00" * 5000), "nests too deeply"),
        (messages(b"\x91" * 5000 + b"\0"), "nests too deeply"),
        (messages(b"\xdd\x00\x0f\x00\x00" * 50 + bytes(1_000_000)), "truncated"),
        # These headers claim gigabytes. Which fault is met first depends on Python's recursion limit.
        (messages(b"\xdd\x00\x0f\x00\x00" * 1000 + bytes(1_000_000)), "nests too deeply|truncated"),
        (messages(b"\x91\xa3\xed\xa0\x80"), "(?i)UTF-8"),
        (messages(b"\x91\xd6\xff" + bytes(4)), "unknown extension type"),
        (messages(b"\x91\x81\x91\x01\x01"), "key that is not a scalar"),
    ],
    ids=range(23),
)
def test_each_kind_of_bad_record(record, message):
    with memory_cap(), pytest.raises(InvalidInput, match=message):
        codec.decode(record, 100_000)


@given(st.integers(0, len(ENCODED.record) - 1), st.integers(1, 255))
def test_any_changed_byte_is_noticed(index, flip):
    record = bytearray(ENCODED.record)
    record[index] ^= flip
    with pytest.raises(InvalidInput):
        codec.decode(bytes(record), ENCODED.row.size)


@settings(max_examples=400)
@given(mutations(DOCUMENT) | st.binary())
def test_a_record_decodes_or_is_refused(body):
    with memory_cap(), contextlib.suppress(InvalidInput):
        assert isinstance(codec.decode(sealed(body), ENCODED.row.size), Experience)


@settings(max_examples=300)
@given(mutations({"tokens": [1, 2], "eid": {"task": 1}, "info": {"model_version": 1}, "reward": 1}))
def test_a_plain_item_that_is_accepted_can_be_read(body):
    try:
        _, (row, record) = seal_plain(unpack(body))
    except InvalidInput:
        return
    assert open_record(record, row.size).keys() & {"tokens", "task"}


@settings(max_examples=300)
@given(mutations(PART) | st.binary())
def test_a_write_parses_or_is_refused(message):
    with memory_cap(), contextlib.suppress(RollqError):
        assert parse_part(message).pieces


@given(
    ANYTHING.map(msgpack.packb)
    | mutations({"error": {"code": "x", "message": "", "details": {}, "retry": 0}})
)
def test_a_reply_that_is_no_result_is_a_typed_error(reply):
    with pytest.raises(RollqError):
        protocol.unpack_reply(reply)
