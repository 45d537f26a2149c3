"""One item, laid out for the page."""

import itertools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from rollq.admin.reports import ItemInfo
from rollq.items.arrays import Array
from rollq.items.records import TENSOR_FIELDS, Document
from rollq.ui.chat import Block, message_blocks, text_blocks
from rollq.ui.contents import as_text, is_answered, shape_of
from rollq.ui.experiment import describe_fork, fork_of, marks_of
from rollq.ui.tokens import decode_after, per_token, sequences

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_MESSAGES = {"messages": "messages", "chosen_messages": "chosen", "rejected_messages": "rejected"}
_EXTRAS = ("info", "metrics", "tools", "multi_modal_inputs", "custom_fields")
_MAX_BLOCKS = 500
_FIELD_CHARACTERS = 2000
# A token has about this many characters, which bounds how many are worth decoding.
_TOKEN_CHARACTERS = 4


def _part(blocks: Iterable[Block], room: int, *, continued: bool = False) -> dict[str, Any]:
    """Labelled texts, cut to `room` characters in all, and whether anything was cut."""
    kept: list[dict[str, Any]] = []
    for block in blocks:
        if len(kept) < _MAX_BLOCKS:
            kept.append(block._replace(text=block.text[:room])._asdict())
            room -= len(block.text)
        else:
            room = -1
        if room < 0:
            break
    return {"blocks": kept, "cut": room < 0, "continued": continued}


def _text_parts(document: Document, previous: Document, room: int) -> dict[str, Any]:
    parts = {}
    if "task" in document:
        parts["task"] = _part((Block(str(k)[:80], as_text(v)) for k, v in document["task"].items()), room)
    if prompt := document.get("prompt_text"):
        asked = previous.get("prompt_text", "")
        known = next(
            one for one in (asked + previous.get("response_text", ""), asked, "") if prompt.startswith(one)
        )
        parts["prompt"] = _part([Block("", prompt[len(known) :])], room, continued=bool(known))
    if response := document.get("response_text"):
        parts["response"] = _part(text_blocks(response), room)
    for field, name in _MESSAGES.items():
        if messages := document.get(field):
            pairs = zip(messages, previous.get(field, ()), strict=False)
            seen = len(list(itertools.takewhile(lambda pair: as_text(pair[0]) == as_text(pair[1]), pairs)))
            blocks = itertools.chain.from_iterable(map(message_blocks, messages[seen:]))
            parts[name] = _part(blocks, room, continued=bool(seen))
    return parts


def _decoded(
    name: str, ids: dict[str, Array], history: Array, tokenizer: "Tokenizer", room: int
) -> dict[str, Any]:
    before, own, most = ids["prompt"], ids[name], room // _TOKEN_CHARACTERS
    if name == "prompt":
        seen = history.size if np.array_equal(own[: history.size], history) else 0
        before, own = own[:seen], own[seen:]
    text = decode_after(tokenizer, before, own[:most])
    if name == "prompt":
        part = _part([Block("", text)], room, continued=bool(before.size))
    else:
        part = _part(text_blocks(text), room)
    return part | {"cut": part["cut"] or own.size > most}


def _range(parts: dict[str, Array]) -> dict[str, float]:
    values = np.concatenate(list(parts.values())).astype(float)
    values = values[np.isfinite(values)]
    return {"low": values.min(), "high": values.max()} if values.size else {"low": 0, "high": 0}


def _advantage(numbers: dict[str, dict[str, Array]]) -> float | None:
    """The advantage of the tokens in the loss, if they all have the same."""
    if "advantages" not in numbers:
        return None
    values = numbers["advantages"]["response"]
    values = values[numbers["action_mask"]["response"] != 0] if "action_mask" in numbers else values
    return float(values[0]) if values.size and (values == values[0]).all() else None


def _fields(item: ItemInfo, document: Document) -> list[dict[str, Any]]:
    """The custom fields, and the built-in ones that were set after the write."""
    late = [name for name, _, _ in item.late_fields] + ["reward"] * item.reward_was_late
    values = document.get("fields", {}) | {name: document[name] for name in late if name in document}
    texts = {name: as_text(value, indent=None) for name, value in values.items()}
    return [
        {
            "name": name,
            "text": text[:_FIELD_CHARACTERS],
            "cut": len(text) > _FIELD_CHARACTERS,
            "late": name in late,
        }
        for name, text in texts.items()
    ]


def describe(
    item: ItemInfo,
    document: Document | str,
    tokenizer: "Tokenizer | None",
    room: int,
    earlier: Sequence[Document | str],
) -> dict[str, Any]:
    """`room` is the most characters of any part. What one of its run's `earlier` steps shows is left out."""
    if isinstance(document, str):
        nothing: dict[str, Any] = {"parts": {}, "lengths": {}, "extras": {}, "per_token": {}}
        return vars(item) | nothing | {"fields": [], "only_ids": [], "error": document}
    fork = fork_of(document, earlier)
    previous = fork.parent if fork else earlier[-1] if earlier and isinstance(earlier[-1], dict) else {}
    ids, parts, numbers = sequences(document), _text_parts(document, previous, room), per_token(document)
    unspoken = ids.keys() - parts.keys()
    if "messages" in parts:
        unspoken &= set() if is_answered(document) else {"response"}
    if tokenizer is not None:
        history = previous.get("tokens", np.zeros(0)).ravel()
        parts |= {name: _decoded(name, ids, history, tokenizer, room) for name in unspoken}
    extras = {name: as_text(document[name]) for name in _EXTRAS if document.get(name)}
    if tensors := [f"{name}: {shape_of(document[name])}" for name in TENSOR_FIELDS if name in document]:
        extras["tensors"] = "\n".join(tensors)
    eid = document.get("eid", {})
    return vars(item) | {
        "run": eid.get("run"),
        "step": eid.get("step"),
        "episode": marks_of(document),
        "fork": fork and describe_fork(document, fork, tokenizer),
        "truncate_status": document.get("truncate_status", "")[:80],
        "advantage": _advantage(numbers),
        "parts": parts,
        "only_ids": sorted(unspoken - parts.keys() - {"prompt"}),
        "lengths": {name: one.size for name, one in ids.items()},
        "per_token": {name: _range(values) for name, values in numbers.items() if name != "action_mask"},
        "fields": _fields(item, document),
        "extras": {name: _part([Block("", text)], room) for name, text in extras.items()},
    }
