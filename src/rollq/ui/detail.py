"""One item, laid out for the page."""

from typing import TYPE_CHECKING, Any

from rollq.admin.reports import ItemInfo
from rollq.items.records import TENSOR_FIELDS, Document
from rollq.ui.contents import as_text, shape_of, split_message
from rollq.ui.tokens import decode, sequences

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_MESSAGES = {"messages": "messages", "chosen_messages": "chosen", "rejected_messages": "rejected"}
_EXTRAS = ("info", "metrics", "tools", "multi_modal_inputs", "custom_fields")
_MAX_BLOCKS = 500
# A token has about this many characters, which bounds how many are worth decoding.
_TOKEN_CHARACTERS = 4


def _blocks(texts: list[tuple[str, str]], room: int) -> dict[str, Any]:
    """Labelled texts, cut to `room` characters in all, and whether anything was cut."""
    blocks, cut = [], len(texts) > _MAX_BLOCKS
    for label, text in texts[:_MAX_BLOCKS]:
        blocks.append({"label": label, "text": text[:room]})
        if (room := room - len(text)) < 0:
            cut = True
            break
    return {"blocks": blocks, "cut": cut}


def describe(
    item: ItemInfo, document: Document | str, tokenizer: "Tokenizer | None", room: int
) -> dict[str, Any]:
    """`room` is the most characters that any one part may have."""
    if isinstance(document, str):
        return vars(item) | {"error": document, "parts": {}, "lengths": {}, "extras": {}}
    ids = sequences(document)
    parts = {}
    if "task" in document:
        parts["task"] = _blocks([(str(k)[:80], as_text(v)) for k, v in document["task"].items()], room)
    for name in ("prompt", "response"):
        if text := document.get(f"{name}_text"):
            parts[name] = _blocks([("", text)], room)
    for field, name in _MESSAGES.items():
        if messages := document.get(field):
            parts[name] = _blocks([split_message(one) for one in messages[: _MAX_BLOCKS + 1]], room)
    if tokenizer is not None and "messages" not in parts:
        most = room // _TOKEN_CHARACTERS
        for name in ids.keys() - parts.keys():
            parts[name] = _blocks([("", decode(tokenizer, ids[name][:most]))], room)
            parts[name]["cut"] |= ids[name].size > most
    extras = {name: as_text(document[name]) for name in _EXTRAS if document.get(name)}
    if tensors := [f"{name}: {shape_of(document[name])}" for name in TENSOR_FIELDS if name in document]:
        extras["tensors"] = "\n".join(tensors)
    eid = document.get("eid", {})
    return vars(item) | {
        "run": eid.get("run"),
        "step": eid.get("step"),
        "truncate_status": document.get("truncate_status", "")[:80],
        "parts": parts,
        "lengths": {name: one.size for name, one in ids.items()},
        "extras": {name: _blocks([("", text)], room) for name, text in extras.items()},
    }
