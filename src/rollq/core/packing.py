"""msgpack, with errors that name the cause, and a way around copying large values."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from rollq.core.errors import InvalidInput

Bytes = bytes | bytearray | memoryview
# Bytes that are as good as joined.
Chunks = Sequence[Bytes]
Blob = Bytes | list[Bytes] | None

_SIZED = struct.Struct(">BI").pack
_ARRAY, _BINARY, _EMPTY_ARRAY, _NIL = 0xDD, 0xC6, b"\x90", b"\xc0"
_FEW = 48

pack = msgspec.msgpack.Encoder().encode


def pack_around(message: Any, blobs: Sequence[Blob]) -> Chunks:
    """Pack a message that ends in an empty list, as if that held these blobs, each whole or in chunks."""
    head = pack(message)
    assert head.endswith(_EMPTY_ARRAY)
    if len(blobs) > _FEW and list not in map(type, blobs):
        # So many in one message are small, and cheaper to copy than to send one by one.
        return [head[:-1], pack(blobs)]
    chunks: list[Bytes] = [head[:-1] + _SIZED(_ARRAY, len(blobs))]
    for blob in blobs:
        if blob is None:
            chunks.append(_NIL)
        elif isinstance(blob, list):
            chunks += _SIZED(_BINARY, sum(map(len, blob))), *blob
        else:
            chunks += _SIZED(_BINARY, len(blob)), blob
    return chunks


def unpacker(schema: Any, what: str) -> Callable[[Bytes], Any]:
    """A function that unpacks bytes from anywhere and checks them. A `memoryview` in `schema` is no copy."""
    decode = msgspec.msgpack.Decoder(schema).decode

    def unpack(data: Bytes) -> Any:
        try:
            return decode(data)
        except msgspec.ValidationError as error:
            raise InvalidInput(f"invalid {what}: {str(error)[:300]}") from None
        except RecursionError:
            raise InvalidInput("not valid msgpack: it nests too deeply") from None
        # msgspec 0.21 raises TypeError for a map that is used as a key.
        except (msgspec.DecodeError, ValueError, TypeError) as error:
            raise InvalidInput(f"not valid msgpack: {error}") from None

    return unpack


unpack = unpacker(Any, "msgpack")
