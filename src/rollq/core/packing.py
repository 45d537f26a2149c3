"""msgpack, made safe for bytes from anywhere."""

from typing import Any

import msgpack

from rollq.core.errors import InvalidInput

_SHORT_ARRAY = 1024


def pack(value: Any, size_hint: int = 0) -> bytes:
    """Serialize. A hint near the result's size saves the packer from growing its buffer."""
    data: bytes = msgpack.packb(value, buf_size=size_hint + 4096)
    return data


def unpack(data: bytes | memoryview) -> Any:
    # Arrays are allocated by their declared length, so a few kilobytes of nested headers could claim
    # gigabytes. Short ones are harmless even at msgpack's greatest depth, and most data has no others.
    try:
        return msgpack.unpackb(data, strict_map_key=False, max_array_len=_SHORT_ARRAY)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException):
        return _unpack_warily(data)


def _unpack_warily(data: bytes | memoryview) -> Any:
    try:
        # A dry run proves that every declared element is really there.
        unpacker = msgpack.Unpacker(max_buffer_size=len(data) or 1, strict_map_key=False)
        unpacker.feed(data)
        unpacker.skip()
        return msgpack.unpackb(data, strict_map_key=False)
    except msgpack.OutOfData:
        raise InvalidInput("not valid msgpack: it is cut short") from None
    except msgpack.StackError:
        raise InvalidInput("not valid msgpack: it nests too deeply") from None
    except UnicodeDecodeError:
        raise InvalidInput("not valid msgpack: a string is not UTF-8") from None
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise InvalidInput(f"not valid msgpack: {type(error).__name__}") from None
