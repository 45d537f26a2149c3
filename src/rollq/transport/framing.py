"""NATS messages to and from a socket, without copying their payloads.

nats-py copies a payload six times on its way in and twice on its way out, which for rollouts costs more
than the kernel's work does.
"""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from rollq.core.limits import KIB
from rollq.core.packing import Chunks

_EOL = b"\r\n"
_VERSION = "NATS/1.0"
# Small, because whatever part of a payload arrives here has to be copied out.
_READ_BYTES = 16 * KIB


@dataclass(slots=True)
class Message:
    subject: str
    reply: str
    data: bytearray
    headers: Mapping[str, str]
    status: str = ""
    """The code of a report from the server itself, such as "503" for no responders."""


def _text(raw: bytes | bytearray) -> str:
    # A subject may hold any bytes, and a reply must go to the same ones.
    return raw.decode(errors="surrogateescape")


def frame(subject: str, reply: str, chunks: Chunks, headers: Mapping[str, str] | None) -> tuple[Chunks, int]:
    """The command that publishes a message, and the size that the server holds against its limit."""
    size, block = sum(map(len, chunks)), ""
    if headers:
        block = "\r\n".join([_VERSION, *(f"{key}: {value}" for key, value in headers.items()), "", ""])
        block_size = len(block.encode())
        size += block_size
        line = f"HPUB {subject} {reply} {block_size} {size}"
    else:
        line = f"PUB {subject} {reply} {size}"
    return [f"{line}\r\n{block}".encode(errors="surrogateescape"), *filter(None, chunks), _EOL], size


def _parse(words: list[bytearray], body: bytearray) -> Message:
    """`words` are those of a MSG line, or of an HMSG line, which has the headers' size before the total."""
    has_headers = words[0] == b"HMSG"
    message = Message(_text(words[1]), _text(words[3]) if len(words) > 4 + has_headers else "", body, {})
    if has_headers:
        size = int(words[-2])
        first, *lines = _text(body[:size]).split("\r\n")
        pairs = (line.partition(":") for line in lines if line)
        message.headers = {key: value.strip() for key, _, value in pairs}
        message.status = first.removeprefix(_VERSION).strip()[:3]
        message.data = body[size:]
    return message


class Receiver(asyncio.BufferedProtocol):
    """Reads each payload into a buffer of its own, and passes all that is not a message to `control`."""

    def __init__(self, control: asyncio.Protocol, deliver: Callable[[int, Message], None]) -> None:
        self.writable = asyncio.Event()
        """Clear while the transport holds more unsent bytes than its limit."""
        self.writable.set()
        self._control = control
        self._deliver = deliver
        self._lines = bytearray(_READ_BYTES)
        self._filled = 0
        # The message that is arriving: its line's words, its payload, and how much of that is still to come.
        self._words: list[bytearray] = []
        self._body = bytearray()
        self._missing = 0

    def get_buffer(self, sizehint: int) -> memoryview:
        if self._missing:
            return memoryview(self._body)[-self._missing :]
        if self._filled == len(self._lines):
            self._lines = self._lines + bytes(self._filled)
        return memoryview(self._lines)[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        if self._missing:
            self._received(nbytes)
            return
        lines, start, end = self._lines, 0, self._filled + nbytes
        while (stop := lines.find(_EOL, start, end)) >= 0:
            line, start = lines[start:stop], stop + len(_EOL)
            if line.startswith((b"MSG ", b"HMSG ")):
                self._words = line.split()
                self._missing = int(self._words[-1])
                self._body, here = bytearray(self._missing), min(self._missing, end - start)
                self._body[:here] = memoryview(lines)[start : start + here]
                start += here
                self._received(here)
            elif line:  # The empty one ends a payload.
                self._control.data_received(bytes(line + _EOL))
        self._filled = end - start
        lines[: self._filled] = lines[start:end]

    def _received(self, count: int) -> None:
        self._missing -= count
        if not self._missing:
            body, self._body = self._body, bytearray()
            self._deliver(int(self._words[2]), _parse(self._words, body))

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def eof_received(self) -> None:
        self._control.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self.writable.set()
        self._control.connection_lost(exc)
