"""A row's images: where each belongs in the conversation, and its pixels. Nothing is fetched from a URL."""

import base64
import io
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from rollq.core.checks import brief
from rollq.core.errors import InvalidInput
from rollq.data.common import need, option
from rollq.data.loading.chat.messages import Message, Messages, image_parts

TAG = "<image>"
_URL = re.compile(r"\w[\w+.-]+://")


def text_alone() -> str:
    return f"To load the text alone, say {option('columns', {'images': ''})}"


def place_images(messages: Messages, listed: list[Any]) -> tuple[Messages, list[Any]]:
    """The messages with `{"type": "image"}` where each image stands, and the images in that order.

    `listed` fills the tags and the parts that name no image. Those left over open the user's first turn.
    """
    if not listed and not any(map(image_parts, messages)):
        return messages, []
    messages = [_with_tags_as_parts(message) for message in messages]
    sources = [part["source"] for message in messages for part in image_parts(message)]
    places = sum(source is None for source in sources)
    # Beside parts that hold their own images, the rest of a list is more likely a copy than further ones.
    if places > len(listed) or places < min(len(listed), len(sources)):
        raise InvalidInput(
            f"the row lists {len(listed)} images, and its {TAG} tags and image parts ask for {places}"
        )
    if spare := listed[places:]:
        first = next((at for at, message in enumerate(messages) if message["role"] == "user"), None)
        if first is None:
            raise InvalidInput("the row has images, and no turn of the user to put them in")
        opening = [{"type": "image", "source": source} for source in spare]
        messages[first] = messages[first] | {"content": opening + _parts(messages[first])}
    waiting, images = iter(listed), []
    for number, message in enumerate(messages):
        if parts := image_parts(message):
            if message["role"] == "assistant":
                raise InvalidInput(f"message {number + 1} is the assistant's, which cannot write an image")
            images += [next(waiting) if part["source"] is None else part["source"] for part in parts]
            bare = [{"type": "image"} if "source" in part else part for part in message["content"]]
            messages[number] = message | {"content": bare}
    return messages, images


def _parts(message: Message) -> list[dict[str, Any]]:
    content = message["content"]
    return content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []


def _with_tags_as_parts(message: Message) -> Message:
    if not (image_parts(message) or (isinstance(message["content"], str) and TAG in message["content"])):
        return message
    parts = []
    for part in _parts(message):
        if part["type"] == "image":
            parts.append(part)
        for text in filter(None, re.split(f"({TAG})", part.get("text", ""))):
            parts.append({"type": "image", "source": None} if text == TAG else {"type": "text", "text": text})
    return message | {"content": parts}


def open_image(source: Any, folders: Sequence[Path]) -> Any:
    """Takes a path, bytes, a `data:` URI, a PIL image, or the `bytes` and `path` that `datasets` stores."""
    pil, operations = need("PIL.Image", "an image"), need("PIL.ImageOps", "an image")
    if isinstance(source, dict):
        source = source.get("bytes") or source.get("path") or source.get("url") or source
    try:
        image = source if isinstance(source, pil.Image) else pil.open(io.BytesIO(_bytes(source, folders)))
        upright = operations.exif_transpose(image)
        # What shows through a transparent image is for the processor to say.
        return upright if upright.has_transparency_data else upright.convert("RGB")
    except InvalidInput:
        raise
    except Exception as error:  # Each format's decoder has errors of its own.
        cause = "its format is unknown" if isinstance(error, pil.UnidentifiedImageError) else error
        raise InvalidInput(f"cannot read the image {brief(source)}: {cause}") from None


def _bytes(source: Any, folders: Sequence[Path]) -> bytes:
    if isinstance(source, bytes | bytearray):
        return bytes(source)
    if not isinstance(source, str | os.PathLike):
        raise InvalidInput(f"an image is a path, bytes or a PIL image, not {brief(source)}")
    name = str(os.fspath(source)).strip()
    if name.startswith("data:"):
        return base64.b64decode(name.partition(",")[2])
    if name.startswith("file://"):
        name = unquote(name.removeprefix("file://"))
    if _URL.match(name):
        raise InvalidInput(f"the image {brief(name)} is a URL, and none is fetched; download it first")
    tried = dict.fromkeys((folder / Path(name).expanduser()).resolve() for folder in (*folders, Path()))
    found = [path for path in tried if path.is_file()]
    if not found:
        raise InvalidInput(f"there is no image at {' or '.join(map(str, tried))}. {text_alone()}")
    if len(contents := {path.read_bytes() for path in found}) > 1:
        raise InvalidInput(f"the image could be {' or '.join(map(str, found))}; give its whole path")
    return contents.pop()
