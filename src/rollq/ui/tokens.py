"""An experience's tokens, spelled out, with their mask and log-probabilities."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollq.core.errors import InvalidInput
from rollq.items.arrays import Array
from rollq.items.records import Document

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# A browser lays this many tokens out at once without a pause.
WINDOW = 2000
# No character has more bytes than this, so none has more tokens.
_LONGEST_CHARACTER = 4


def load_tokenizer(source: str) -> "Tokenizer":
    try:
        from tokenizers import Tokenizer
    except ModuleNotFoundError:
        raise InvalidInput("--tokenizer needs the library `tokenizers`: pip install tokenizers") from None
    path = Path(source).expanduser()
    try:
        if path.is_dir():
            return Tokenizer.from_file(str(path / "tokenizer.json"))
        if path.exists() or path.is_absolute() or path.suffix == ".json" or source.startswith("."):
            return Tokenizer.from_file(str(path))
        return Tokenizer.from_pretrained(source)
    except Exception as error:  # The library raises no narrower class.
        raise InvalidInput(f"cannot load a tokenizer.json from {source!r}: {error}") from None


def sequences(document: Document) -> dict[str, Array]:
    """The token ids of a prompt and its response, or of a prompt and its preference pair."""
    if "tokens" not in document:
        return {}
    tokens = document["tokens"].ravel()
    if "chosen" in document and "rejected" in document:
        return {"prompt": tokens, **{name: document[name].ravel() for name in ("chosen", "rejected")}}
    split = max(document.get("prompt_length", 1), 0)
    return {"prompt": tokens[:split], "response": tokens[split:]}


def _known(tokenizer: "Tokenizer", token: Any) -> bool:
    return type(token) is int and 0 <= token < 2**32 and tokenizer.id_to_token(token) is not None


def decode(tokenizer: "Tokenizer", ids: Array) -> str:
    known = [token for token in ids.tolist() if _known(tokenizer, token)]
    return str(tokenizer.decode(known, skip_special_tokens=False))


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
        if not decode(tokenizer, ids[first : first + _LONGEST_CHARACTER]).startswith("\ufffd"):
            return first
    return start


def window(document: Document, part: str, start: int, tokenizer: "Tokenizer | None") -> dict[str, Any]:
    """Up to `WINDOW` tokens of one of the item's `sequences`."""
    ids = sequences(document).get(part)
    if ids is None:
        raise InvalidInput(f"the item has no {part[:40]!r} tokens")
    span = slice(start, start + WINDOW)
    result: dict[str, Any] = {"total": ids.size, "ids": ids[span], "pieces": None, "misfits": []}
    if tokenizer is not None:
        first = _run_up(tokenizer, ids, start)
        result["pieces"] = list(_spell(tokenizer, ids[first : span.stop].tolist()))[start - first :]
    for name in ("action_mask", "logprobs"):
        values = document.get(name) if part == "response" else None
        fits = values is not None and values.size == ids.size
        result[name] = values.ravel()[span] if values is not None and fits else None
        if values is not None and not fits:
            result["misfits"].append(f"{name} has {values.size:,} values for {ids.size:,} response tokens")
    return result
