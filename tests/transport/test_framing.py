"""Messages come out of the byte stream whole, however the socket cuts it."""

import asyncio

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollq.core.packing import pack_around
from rollq.transport.framing import Message, Receiver, frame


class Control(asyncio.Protocol):
    def __init__(self):
        self.lines = []

    def data_received(self, data):
        self.lines.append(data)


def receive(stream, cuts):
    """Feed a stream as a transport does, in reads of the given sizes, over and over."""
    control, messages = Control(), []
    receiver = Receiver(control, lambda listener, message: messages.append((listener, message)))
    turn = start = 0
    while start < len(stream):
        buffer = receiver.get_buffer(-1)
        size = min(len(buffer), cuts[turn % len(cuts)], len(stream) - start)
        assert size > 0
        buffer[:size] = stream[start : start + size]
        receiver.buffer_updated(size)
        turn, start = turn + 1, start + size
    return messages, control.lines


TRICKY = [b"", b"\r\n", b"PING\r\n", b"MSG a 1 3\r\nabc\r\n", b"\r", bytes(40_000)]


@given(
    st.lists(st.one_of(st.none(), st.sampled_from(TRICKY), st.binary()), max_size=8),
    st.lists(st.sampled_from([1, 2, 7, 5000, 10**6]), min_size=1, max_size=4),
)
def test_payloads_are_never_taken_for_commands(payloads, cuts):
    stream = b"".join(
        b"PING\r\n" if data is None else b"MSG to %d back %d\r\n%b\r\n" % (index, len(data), data)
        for index, data in enumerate(payloads)
    )
    messages, lines = receive(stream, cuts)
    assert lines == [b"PING\r\n"] * payloads.count(None)
    assert messages == [
        (index, Message("to", "back", data, {})) for index, data in enumerate(payloads) if data is not None
    ]


@pytest.mark.parametrize("cut", [1, 10**6])
@pytest.mark.parametrize(
    ("stream", "message"),
    [
        (b"MSG to 4 2\r\nhi\r\n", Message("to", "", b"hi", {})),
        (b"HMSG to 4 16 16\r\nNATS/1.0 503\r\n\r\n\r\n", Message("to", "", b"", {}, "503")),
        (
            b"HMSG to 4 back 23 25\r\nNATS/1.0\r\nKey: a: b\r\n\r\nhi\r\n",
            Message("to", "back", b"hi", {"Key": "a: b"}),
        ),
    ],
)
def test_replies_headers_and_statuses_are_optional(stream, message, cut):
    assert receive(stream, [cut]) == ([(4, message)], [])


def test_a_command_may_be_longer_than_one_read():
    info = b'INFO {"connect_urls": "%b"}\r\n' % (b"x" * 100_000)
    messages, lines = receive(info + b"MSG to 1 1\r\n!\r\n", [10**6])
    assert (lines, messages) == ([info], [(1, Message("to", "", b"!", {}))])


def test_a_reply_goes_to_the_bytes_that_asked_for_it():
    [(_, message)], _ = receive(b"MSG to 1 inbox.\xff\xa0 0\r\n\r\n", [10**6])
    command, size = frame(message.reply, "", [b"o", b"", b"k"], None)
    assert (b"".join(command), size) == (b"PUB inbox.\xff\xa0  2\r\nok\r\n", 2)


def test_headers_count_towards_the_size_in_bytes():
    command, size = frame("to", "back", [b"hi"], {"Key": "é"})
    assert b"".join(command) == "HPUB to back 21 23\r\nNATS/1.0\r\nKey: é\r\n\r\nhi\r\n".encode()
    assert size == 23


@pytest.mark.parametrize("copies", [0, 1, 100])
@pytest.mark.parametrize("chunked", [[], [[b"a", memoryview(b"bc")]]])
def test_blobs_packed_around_read_as_plain_msgpack(copies, chunked):
    blobs = [b"", None, bytearray(300), memoryview(b"view")] * copies
    packed = b"".join(pack_around({"id": 1, "blobs": []}, blobs + chunked))
    assert msgpack.unpackb(packed) == {"id": 1, "blobs": blobs + [b"abc"] * len(chunked)}
