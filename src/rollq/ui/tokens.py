"""An experience's tokens, spelled out, with their mask and every field that has a number for each."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from rollq.admin.texts import decode
from rollq.core.errors import InvalidInput
from rollq.items.arrays import Array
from rollq.items.fields import PER_TOKEN
from rollq.items.records import Document

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# A browser lays this many tokens out at once without a pause.
WINDOW = 2000
# No character has more bytes than this, so none has more tokens.
_LONGEST_CHARACTER = 4


def sequences(document: Document) -> dict[str, Array]:
    """The token ids of a prompt and its response, or of a prompt and its preference pair."""
    if "tokens" not in document:
        return {}
    tokens = document["tokens"].ravel()
    if "chosen" in document and "rejected" in document:
        return {"prompt": tokens, **{name: document[name].ravel() for name in ("chosen", "rejected")}}
    split = max(document.get("prompt_length", 1), 0)
    return {"prompt": tokens[:split], "response": tokens[split:]}


def _numbers(value: Any) -> Array | None:
    if isinstance(value, list | tuple) and all(isinstance(one, int | float) for one in value):
        value = np.array(value)
    is_row = isinstance(value, np.ndarray) and value.ndim and value.size == len(value)
    return value.ravel() if is_row and value.dtype.kind in "biuf" else None


def per_token(document: Document) -> dict[str, dict[str, Array]]:
    """The fields with a number for each token of the response or whole sequence, cut as `sequences`."""
    ids = sequences(document)
    if "response" not in ids:
        return {}
    prompt, response = ids["prompt"].size, ids["response"].size
    found = {}
    for name, value in (
        {name: document.get(name) for name in PER_TOKEN} | document.get("fields", {})
    ).items():
        if (values := _numbers(value)) is None or not values.size:
            continue
        if values.size == response:
            found[name] = {"response": values}
        elif values.size == prompt + response and name not in PER_TOKEN:
            found[name] = {"prompt": values[:prompt], "response": values[prompt:]}
    return found


def _known(tokenizer: "Tokenizer", token: Any) -> bool:
    return type(token) is int and 0 <= token < 2**32 and tokenizer.id_to_token(token) is not None


def decode_after(tokenizer: "Tokenizer", before: Array, ids: Array) -> str:
    """Text that goes on from other tokens. On its own, SentencePiece would drop its first space."""
    lead = before[_run_up(tokenizer, before, before.size) :]
    head, whole = decode(tokenizer, lead), decode(tokenizer, np.concatenate([lead, ids]))
    return whole[len(head) :] if whole.startswith(head) else decode(tokenizer, ids)


def _spell(tokenizer: "Tokenizer", ids: list[Any]) -> Iterator[str | None]:
    """Each token's text, or None outside the vocabulary. A character of several tokens goes to the last."""
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(skip_special_tokens=False)
    for token in ids:
        if not _known(tokenizer, token):
            yield None
            continue
        try:
            piece = stream.step(tokenizer, token)
        except Exception:  # Some decoders rewrite earlier text, which a stream refuses.
            stream = DecodeStream(skip_special_tokens=False)
            piece = tokenizer.decode([token], skip_special_tokens=False)
        yield piece or ""


def _run_up(tokenizer: "Tokenizer", ids: Array, start: int) -> int:
    """An earlier token that begins a character. Spelling from there keeps a window's edge from showing."""
    for first in reversed(range(max(start - _LONGEST_CHARACTER, 0), start)):
        # With byte fallback, an incomplete character spoils the bytes before it, so each length is tried.
        texts = (
            decode(tokenizer, ids[first:end]) for end in range(first + 1, first + _LONGEST_CHARACTER + 1)
        )
        if any("\ufffd" not in text for text in texts):
            return first
    return start


def window(document: Document, part: str, start: int, tokenizer: "Tokenizer | None") -> dict[str, Any]:
    """Up to `WINDOW` tokens of one of the item's `sequences`."""
    parts = sequences(document)
    if (ids := parts.get(part)) is None:
        raise InvalidInput(f"the item has no {part[:40]!r} tokens")
    span = slice(start, start + WINDOW)
    fields = {name: values[part][span] for name, values in per_token(document).items() if part in values}
    result: dict[str, Any] = {"total": ids.size, "ids": ids[span], "pieces": None}
    if tokenizer is not None:
        before = np.concatenate([parts["prompt"][: 0 if part == "prompt" else None], ids[:start]])
        whole = np.concatenate([before, ids[span]])
        first = _run_up(tokenizer, whole, before.size)
        result["pieces"] = list(_spell(tokenizer, whole[first:].tolist()))[before.size - first :]
    misfits = [
        f"{name} has {document[name].size:,} values for {ids.size:,} response tokens"
        for name in PER_TOKEN
        if part == "response" and name in document and document[name].size != ids.size
    ]
    result |= {name: fields.pop(name, None) for name in ("action_mask", "logprobs")}
    return result | {"fields": fields, "misfits": misfits}
